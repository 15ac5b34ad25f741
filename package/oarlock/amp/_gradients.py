"""Reading and rescaling the gradients that an optimizer's parameters hold, outside a step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from oarlock._adapters import framework_of
from oarlock._adapters.gradients import converted_for
from oarlock._dtypes import Array
from oarlock._engine.shards import true_on_all_ranks
from oarlock._runtime import devices
from oarlock.optimizer._machinery.stepper import Stepper
from oarlock.tensor import SparseRows, Tensor
from oarlock.tensor._convert import widen


class Held(NamedTuple):
    """A parameter, and its gradient as the engine takes it."""

    parameter: Any
    gradient: Array | SparseRows

    @property
    def values(self) -> Array:
        """The gradient's array."""
        return self.gradient.values if isinstance(self.gradient, SparseRows) else self.gradient


def held_by(stepper: Stepper) -> list[Held]:
    """Return the gradients, having checked them all."""
    adapter = stepper.adapter
    arrays = adapter.arrays()
    rows = zip(stepper.records, adapter.gradients(), arrays, strict=True)
    return [
        Held(r.parameter, converted_for(r.key, g, array)) for r, g, array in rows if g is not None
    ]


def _each(stepper: Stepper) -> Iterator[Held]:
    """Yield each gradient, with its device current and in order with its framework's work."""
    gradients = held_by(stepper)
    with stepper.adapter.in_order():
        for held in gradients:
            with devices.using(devices.place_of(held.values)):
                yield held


def _is_finite(values: Array) -> bool:
    return bool(devices.namespace(values).isfinite(widen(values)).all())


def all_finite(stepper: Stepper) -> bool:
    """Say whether no gradient holds NaN or an infinity."""
    return not sum(not _is_finite(held.values) for held in _each(stepper))


def any_nonzero(stepper: Stepper) -> bool:
    """Say whether the parameters hold more than cleared gradients."""
    return sum(bool(widen(held.values).any()) for held in _each(stepper)) > 0


@np.errstate(all="ignore")
def multiply(stepper: Stepper, factor: float) -> bool:
    """Multiply every gradient, and say whether all are then finite. Ours widen to float32."""
    finite = True
    for held in _each(stepper):
        result = devices.mark(widen(held.values) * factor, devices.place_of(held.values))
        finite &= _is_finite(result)
        if isinstance(held.parameter, Tensor):
            old = held.gradient
            held.parameter.grad = (
                SparseRows(old.rows, result) if type(old) is SparseRows else result
            )
        elif framework_of(held.parameter) == "torch" and held.parameter.grad is not None:
            held.parameter.grad.mul_(factor)  # its sparse forms may have been copied
        else:
            held.values[...] = result
    return true_on_all_ranks(finite, (record.shard for record in stepper.records))


def any_from(stepper: Stepper, source: str) -> bool:
    """Say whether one of Oarlock's tensors holds a gradient from this kind of backward pass."""
    tensors = (
        record.parameter for record in stepper.records if isinstance(record.parameter, Tensor)
    )
    return any(each._grad is not None and each._grad_source == source for each in tensors)
