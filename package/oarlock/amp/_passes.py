"""Which optimizers hold gradients that have been scaled, and by how much."""

import functools
import weakref
from typing import Any

from oarlock._adapters import framework_of
from oarlock.amp import _gradients
from oarlock.autograd._apply import apply, is_symbolic
from oarlock.autograd._witness import WITNESS
from oarlock.optimizer._machinery.stepper import Stepper, alive
from oarlock.tensor import Tensor


class ScaledPasses:
    """Counts the scaled backward passes, and notes the last that each optimizer has used."""

    def __init__(self) -> None:
        #: The scale of all the gradients that have not been used yet.
        self.scale = 1.0
        self._count = 0
        self._used: weakref.WeakKeyDictionary[Stepper, int] = weakref.WeakKeyDictionary()
        #: Those not seen yet that held gradients when the scale changed, with the scale before.
        self._unseen: weakref.WeakKeyDictionary[Stepper, float] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ScaledPasses, ()  # no copy of a parameter takes its gradient along

    def watched(self, scaled: Any, scale: float) -> Any:
        """Return a scaled value, arranged to count as a pass when backward goes through it."""
        begin = functools.partial(self._begin_pass, scale)
        if isinstance(scaled, Tensor) and not scaled.stop_gradient and not is_symbolic(scaled):
            return apply(WITNESS, scaled, callback=begin)
        if framework_of(scaled) and scaled.requires_grad:
            scaled.register_hook(lambda gradient: begin())
        else:  # a gradient, or a loss for the caller to differentiate
            begin()
        return scaled

    def _begin_pass(self, scale: float) -> None:
        """Bring the gradients that are waiting to the scale of a pass, before it adds to them."""
        if scale != self.scale or self._unseen:
            for stepper in alive():
                if self.has_scaled(stepper) and stepper.adapter.holds_gradients:
                    self._catch_up(stepper, scale)
        self.scale = scale
        self._count += 1

    def _catch_up(self, stepper: Stepper, scale: float) -> None:
        changed = scale != self.scale
        if stepper in self._used:
            if changed:
                _gradients.multiply(stepper, scale / self.scale)
        elif changed or stepper in self._unseen:  # it may belong to another scaler
            if _gradients.any_nonzero(stepper):
                self._unseen.setdefault(stepper, self.scale)
            else:
                self._unseen.pop(stepper, None)

    def has_scaled(self, stepper: Stepper) -> bool:
        """Say whether there has been a scaled pass since these gradients were last used."""
        return self._count > self._used.get(stepper, 0)

    def use(self, stepper: Stepper) -> None:
        """Note that the gradients now held have been unscaled."""
        self._used[stepper] = self._count

    def check_unmixed(self, stepper: Stepper) -> None:
        """Refuse, once, gradients that were not brought to a new scale."""
        if self._unseen and (before := self._unseen.pop(stepper, None)):
            self.use(stepper)
            raise RuntimeError(
                f"this optimizer's gradients were gathered while the scale went from {before:g} "
                f"to {self.scale:g}; call update() only once all optimizers have stepped"
            )
