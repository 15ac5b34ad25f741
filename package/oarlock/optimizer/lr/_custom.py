"""Schedulers that take their shape from the user's function."""

from collections.abc import Callable

from oarlock import _checks
from oarlock.optimizer.lr import _arguments
from oarlock.optimizer.lr._base import LRScheduler


class LambdaDecay(LRScheduler):
    r"""Custom schedule: multiply the base learning rate by your own function of the epoch.

    .. math:: \eta_t = \eta f(t)

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`, at least 0.
    lr_lambda : callable
        The function :math:`f` from an epoch to a multiplier, at least 0. It is not saved in the
        state dict.
    last_epoch : int, default -1
        The index of the last finished epoch, for resuming. The schedule starts at the next one, so
        -1 starts it at epoch 0.
    verbose : bool, default False
        True prints the learning rate at each ``step()``; False prints nothing.

    Raises
    ------
    ValueError
        If an argument is out of range, or ``lr_lambda`` returns a number that is negative or not
        finite.

    Examples
    --------
    >>> import oarlock as ol
    >>> scheduler = ol.optimizer.lr.LambdaDecay(0.6, lambda epoch: 1 / (epoch + 1))
    >>> for epoch in range(3):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.6
    1 0.3
    2 0.2
    """

    def __init__(
        self,
        learning_rate: float,
        lr_lambda: Callable[[int], float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.lr_lambda = _arguments.function("lr_lambda", lr_lambda)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * _factor(self.lr_lambda, self.last_epoch)


class MultiplicativeDecay(LRScheduler):
    r"""Multiplicative decay: multiply the last learning rate by your own function of the epoch.

    .. math:: \eta_t = \eta \prod_{i=1}^{t} f(i)

    Parameters
    ----------
    learning_rate : float
        The base learning rate :math:`\eta`, at least 0.
    lr_lambda : callable
        The function :math:`f` from an epoch to a multiplier, at least 0. It is not saved in the
        state dict.
    last_epoch : int, default -1
        The index of the last finished epoch, for resuming. The schedule starts at the next one, so
        -1 starts it at epoch 0.
    verbose : bool, default False
        True prints the learning rate at each ``step()``; False prints nothing.

    Raises
    ------
    ValueError
        If an argument is out of range, or ``lr_lambda`` returns a number that is negative or not
        finite.

    Examples
    --------
    >>> import oarlock as ol
    >>> scheduler = ol.optimizer.lr.MultiplicativeDecay(0.6, lambda epoch: 1 / (epoch + 1))
    >>> for epoch in range(4):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.6
    1 0.3
    2 0.1
    3 0.025
    """

    def __init__(
        self,
        learning_rate: float,
        lr_lambda: Callable[[int], float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.lr_lambda = _arguments.function("lr_lambda", lr_lambda)
        # The product up to some epoch, so that a step costs one call and not one per past epoch.
        self._known = (0, 1.0)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        epoch, product = self._known if self._known[0] <= self.last_epoch else (0, 1.0)
        while epoch + 1 <= self.last_epoch:
            epoch += 1
            product *= _factor(self.lr_lambda, epoch)
        self._known = (epoch, product)
        return self.base_lr * product


def _factor(lr_lambda: Callable[..., float], epoch: float) -> float:
    """Call the user's function and widen its result, lest a float32 narrow the rate."""
    factor = lr_lambda(epoch)
    if type(factor) is float and factor >= 0:
        return factor
    return _checks.real(f"lr_lambda({epoch})", factor, at_least=0)
