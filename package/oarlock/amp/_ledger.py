"""Which optimizers hold gradients that have been scaled, and by how much."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from oarlock.amp import _gradients
from oarlock.autograd._apply import apply, is_symbolic
from oarlock.autograd._primitive import Emit, Primitive, like
from oarlock.autograd._walk import trace
from oarlock.optimizer import _stepper
from oarlock.optimizer._frameworks import framework_of
from oarlock.optimizer._stepper import Stepper
from oarlock.tensor import Tensor


def _notify(emit: Emit, i: int, g: Any, result: Any, x: Any, callback: Callable[[], None]) -> Any:
    callback()
    return g


#: The identity, which calls a function when a backward pass goes through it.
WITNESS = Primitive(
    "witness", like(0), lambda xp, x, callback: x, _notify, settings=("callback",), takes="raw"
)


class Ledger:
    """Numbers the scaled backward passes, and notes the last that each optimizer has used.

    An optimizer is known by its stepper's claim, which outlives the adding of parameters.
    """

    def __init__(self) -> None:
        #: The scale of all the gradients that have not been used yet.
        self.scale: float | None = None
        self._passes = 0
        #: The last pass that may have reached any parameter; another framework does not say which.
        self._blind_pass = 0
        #: The last pass that reached each of Oarlock's leaves, by its id.
        self._reached: dict[int, int] = {}
        self._used: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        #: Those not seen yet that held gradients when the scale changed, with the scale before.
        self._strangers: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, ()  # no copy of a parameter takes its gradient along

    def watched(self, scaled: Any) -> Any:
        """Return a scaled value, arranged to count as a pass when backward goes through it."""
        if isinstance(scaled, Tensor) and not scaled.stop_gradient and not is_symbolic(scaled):
            leaves = [id(tensor) for tensor in trace(scaled, ()) if not tensor._op._serial]
            return apply(WITNESS, scaled, callback=functools.partial(self._count, leaves))
        if framework_of(scaled) and scaled.requires_grad:
            scaled.register_hook(lambda gradient: self._count(None))
        else:  # a gradient, or a loss for the caller to differentiate
            self._count(None)
        return scaled

    def _count(self, leaves: list[int] | None) -> None:
        self._passes += 1
        if leaves is None:
            self._blind_pass = self._passes
        for leaf in leaves or ():
            self._reached[leaf] = self._passes

    def has_scaled(self, stepper: Stepper) -> bool:
        """Say whether a scaled pass has reached any of these parameters since they were used."""
        used = self._used.get(stepper.claim, 0)
        if self._blind_pass > used:
            return True
        return any(self._reached.get(id(member.given), 0) > used for member in stepper.members)

    def use(self, stepper: Stepper) -> None:
        """Note that the gradients now held have been unscaled."""
        self._used[stepper.claim] = self._passes

    def check_unmixed(self, stepper: Stepper) -> None:
        """Refuse, once, the gradients of an optimizer that `change_scale` had to pass over."""
        if (before := self._strangers.pop(stepper.claim, None)) is not None:
            self.use(stepper)
            raise RuntimeError(
                f"this optimizer's gradients were gathered while the scale went from {before:g} "
                f"to {self.scale:g}; call update() only once all optimizers have stepped"
            )

    def change_scale(self, scale: float) -> None:
        """Bring the gradients that are waiting to a new scale, before a pass adds to them."""
        before, self.scale = self.scale, scale
        if before is None or before == scale:
            return
        for stepper in _stepper.alive():
            if not self.has_scaled(stepper) or not stepper.holder.holds_gradients:
                continue
            if stepper.claim in self._used:
                _gradients.multiply(stepper, scale / before)
            elif _gradients.any_nonzero(stepper):  # it may belong to another scaler
                self._strangers.setdefault(stepper.claim, before)
