"""The private attributes that ``paddle.Model`` and its helpers expect of an optimizer."""

from typing import NoReturn

from oarlock.optimizer._machinery.checks import non_negative
from oarlock.optimizer._machinery.stepper import Stepper
from oarlock.optimizer.lr import LRScheduler


class _Lacking:
    """An attribute whose absence names the cure."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: object, owner: type) -> NoReturn:
        raise AttributeError(
            f"{owner.__name__} has no {self._name}, as it is not one of Paddle's optimizers; "
            "take the class from oarlock.paddle"
        )


class PaddleNames:
    _rate: float | LRScheduler
    _stepper: Stepper

    _name: str | None = None
    _accumulators = _Lacking()
    _grad_clip = _Lacking()
    _master_weights = _Lacking()
    _param_groups = _Lacking()
    _parameter_list = _Lacking()

    @property
    def _learning_rate(self) -> float | LRScheduler:
        # Paddle's callbacks would take an AttributeError for a constant rate, and say nothing.
        if isinstance(self._rate, LRScheduler) and self._stepper.adapter.framework == "paddle":
            raise TypeError(
                "paddle.Model steps only Paddle's own schedulers; take the optimizer from "
                "oarlock.paddle, and the scheduler from paddle.optimizer.lr"
            )
        return self._rate

    @_learning_rate.setter
    def _learning_rate(self, rate: float | LRScheduler) -> None:
        self._rate = rate if isinstance(rate, LRScheduler) else non_negative("the rate", rate)
