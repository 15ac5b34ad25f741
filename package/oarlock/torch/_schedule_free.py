"""Schedule-free AdamW, with the interface of the ``schedulefree`` package."""

import contextlib
import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import ClassVar

import torch

from oarlock import _checks, optimizer
from oarlock._adapters.torch import plain
from oarlock._dtypes import Array
from oarlock._engine.record import Arguments, Record, picked
from oarlock._kernels.maths import ONE, Real
from oarlock._runtime import devices, signals
from oarlock.nn.clip import Clip
from oarlock.optimizer._base.average import NewValues
from oarlock.optimizer._machinery.checks import Check, non_negative
from oarlock.optimizer._schedule_free import Coefficients, average, averages_of, coefficients_with
from oarlock.torch._front import Front, Params, Scalar
from oarlock.torch._groups import BETAS, ParamGroup, rate_of
from oarlock.torch._state import like_parameter, tensor_over

_Rule = optimizer.ScheduleFreeAdamW
#: The key in ``state`` of the weights being trained, while the parameter holds the average.
_TRAINED = "y"


# The package keeps the step count and the weights of the average in each group, so they are
# settings here, and advance for a parameter that has no gradient too.
class Core(optimizer.Optimizer):
    slots = tuple(slot for slot in _Rule.slots if slot.per == "element")
    rule = staticmethod(_Rule.rule)
    _setting_checks: ClassVar[dict[str, Check]] = _Rule._setting_checks | {
        "k": functools.partial(_checks.integer, at_least=0),
        "lr_max": _checks.real,
        "weight_sum": non_negative,
        "train_mode": _checks.flag,
    }

    @staticmethod
    def coefficients(
        rate: float,
        step: float,
        beta1: float,
        beta2: float,
        epsilon: float,
        weight_decay: float,
        warmup_steps: float,
        r: float,
        weight_lr_power: float,
        lr_max: float,
        weight_sum: float,
        k: float,
    ) -> Coefficients:
        adam = beta1, beta2, epsilon, weight_decay
        averaging = warmup_steps, r, weight_lr_power, lr_max, weight_sum
        return coefficients_with(rate, k + 1, *(adam + averaging))

    @staticmethod
    def average_of(weights: Array, state: Mapping[str, Array], settings: Arguments) -> Array:
        return _Rule.average_of(weights, state, settings) if settings["train_mode"] else weights

    def _own_average(self, index: int) -> NewValues:
        record = self._stepper.records[index]
        if record.arguments["train_mode"]:
            return averages_of(record)
        return super()._own_average(index)


def _trained(beta1: Real, mean: Real, z: Real) -> Real:
    return mean + (ONE - beta1) * (z - mean)


def _resumed(beta1: Real, mean: Real, kept: Real, z: Real) -> Real:
    """Return the kept weight, unless its average has been overwritten."""
    return kept if average(beta1, kept, z) == mean else _trained(beta1, mean, z)


def _resume_narrow(record: Record, kept: Array) -> None:
    """Do as `_resumed` for 16-bit weights, whose average has their low bits and is then rounded."""
    array = record.array
    mean = NewValues([kept]).put_in(array, keep=True).kept
    assert mean is not None
    expected = array.copy("K")
    averages_of(record).put_in(expected)
    is_changed = expected != mean
    if is_changed.any():
        NewValues([record.state.arrays["z"]], _trained, record.arguments["beta1"]).put_in(mean)
        array[is_changed] = mean[is_changed]


class ScheduleFreeAdamW(Front):
    r"""Schedule-free AdamW, as ``schedulefree.AdamWScheduleFree``: it needs no scheduler.

    Its rule is that of :class:`oarlock.optimizer.ScheduleFreeAdamW`. Call ``train()`` before
    stepping, and ``eval()`` before evaluating or exporting the model. A checkpoint of the model and
    the optimizer, saved together in either mode, resumes bit for bit. Each group counts its steps
    as ``"k"``, and shows its rate after the warm-up as ``"scheduled_lr"``.

    Parameters
    ----------
    betas : tuple of float, default (0.9, 0.999)
        The momentum :math:`\beta_1`, in (0, 1], and the exponential decay rate :math:`\beta_2` of
        the second moment, in [0, 1).
    eps : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    weight_decay : float, default 0
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off.
    warmup_steps : int, default 0
        The number of steps :math:`T` over which the learning rate rises linearly; 0 turns the
        warm-up off.
    r : float, default 0.0
        The power :math:`r` of the step count in each step's weight in the average. Above 0, later
        steps count for more.
    weight_lr_power : float, default 2.0
        The power :math:`q`, at least 0, of the largest learning rate so far in each step's weight
        in the average. Above 0, the warm-up counts for less.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.
    RuntimeError
        If it is stepped before ``train()``, or after ``eval()``.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.zeros(1, requires_grad=True)
    >>> opt = oarlock.torch.ScheduleFreeAdamW([w], lr=1.0, betas=(0.5, 0.999))
    >>> opt.train()
    >>> for _ in range(3):  # z goes to 1, 2 and 3
    ...     w.grad = torch.tensor([-1.0])
    ...     opt.step()
    >>> opt.eval()
    >>> round(w.item(), 4)
    2.0
    >>> opt.train()
    >>> round(w.item(), 4)
    2.5
    """

    _core_type = Core
    _renames = MappingProxyType({**BETAS, "eps": ("epsilon",)})
    _state_keys = MappingProxyType({"moment2": "exp_avg_sq"})
    _counts_steps = False
    _steps_apart = False
    _group_state = MappingProxyType(
        {"k": 0, "train_mode": False, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0}
    )

    def __init__(
        self,
        params: Params,
        lr: Scalar = 0.0025,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        maximize: bool = False,
        grad_clip: Clip | None = None,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        param_group["train_mode"] = self.param_groups[0]["train_mode"]

    def _step_core(self) -> None:
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError(
                "the optimizer is in eval mode, as it is at first; call its train() before "
                "stepping, and its eval() before evaluating"
            )
        skipped = self._core.skipped_steps if self._may_skip() else None
        with signals.deferred():
            super()._step_core()
            if skipped is None or skipped == self._core.skipped_steps:
                self._count_step()

    def _may_skip(self) -> bool:
        """Say whether a step may be skipped. Finding out whether it was waits for a GPU."""
        clips = [self._own["grad_clip"], *(each.get("grad_clip") for each in self.param_groups)]
        return any(clips) or hasattr(self, "found_inf")

    def _count_step(self) -> None:
        numbers = self._core._declared.numbers
        for group in self.param_groups:
            settings = self._groups.translation.arguments(group)
            taken = Core.coefficients(rate_of(group), 0, *map(settings.__getitem__, numbers))
            group["k"] = settings["k"] + 1
            group.update(scheduled_lr=taken.rate, lr_max=taken.lr_max, weight_sum=taken.weight_sum)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def train(self) -> None:
        """Put the weights being trained in the parameters, so that steps can be taken."""
        if not all(group["train_mode"] for group in self.param_groups):
            self._unwrapped()._switch(train_mode=True)

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def eval(self) -> None:
        """Put the averaged weights in the parameters, to evaluate or export the model."""
        if any(group["train_mode"] for group in self.param_groups):
            self._unwrapped()._switch(train_mode=False)

    def _switch(self, *, train_mode: bool) -> None:
        with self._core._stepper.lock, signals.deferred():
            self._core._stepper.check_not_averaging("train()" if train_mode else "eval()")
            self._follow()
            stepper = self._core._stepper
            stepper.synchronize()
            stepper.refresh(self._core._describe)
            chosen = [
                index
                for index, record in enumerate(stepper.records)
                if record.arguments["train_mode"] != train_mode and record.state.step
            ]
            with stepper.adapter.in_order(), contextlib.ExitStack() as undoing:
                for record in picked(stepper.records, chosen):
                    if train_mode:
                        self._resume(record)
                        undoing.callback(self._pause, record)
                    else:
                        self._pause(record)
                        undoing.callback(self._resume, record)
                undoing.pop_all()
            if chosen:
                stepper.adapter.written(chosen)
            for group in self.param_groups:
                group["train_mode"] = train_mode

    def _pause(self, record: Record) -> None:
        """Put a parameter's average in it, and keep its weights in ``state``."""
        weights = averages_of(record).lend_to(record).kept
        assert weights is not None
        trained = like_parameter(tensor_over(weights), record.parameter, None)
        self.state[record.parameter][_TRAINED] = trained

    def _resume(self, record: Record) -> None:
        """Undo `_pause`. Weights that were not kept, or do not fit, follow from the average."""
        record.fit_state()
        beta1, z = record.arguments["beta1"], record.state.arrays["z"]
        kept = self.state[record.parameter].pop(_TRAINED, None)
        if kept is None or plain(kept).shape != record.array.shape:
            NewValues([z], _trained, beta1).put_in(record.array)
        elif record.array.itemsize > 2:
            NewValues([devices.read(plain(kept)), z], _resumed, beta1).put_in(record.array)
        else:
            with devices.using(devices.place_of(record.array)):
                _resume_narrow(record, devices.read(plain(kept)))
