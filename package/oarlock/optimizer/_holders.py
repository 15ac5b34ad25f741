"""How an optimizer reaches the arrays and gradients of the objects that it was given."""

import contextlib
import itertools
from collections.abc import Hashable
from typing import Any

from oarlock import _engine as engine
from oarlock import _writes
from oarlock._dtypes import COMPUTE, float64
from oarlock._runtime import devices
from oarlock.optimizer._frameworks import HOLDERS, PaddleHolder, TorchHolder, framework_of, unpacked
from oarlock.tensor import Parameter, SparseRows, Tensor
from oarlock.tensor._convert import as_array, check_range, contents, convert
from oarlock.tensor._tensor import Settings, wrap


def identity_of(parameter: Any) -> Hashable:
    """Return what two mentions of one parameter share: for bare arrays, their memory."""
    if isinstance(parameter, Tensor) or framework_of(parameter):
        return id(parameter)
    array = devices.adopt(parameter)
    if not array.size:
        return id(parameter)
    return devices.address(array), array.shape, array.strides, array.dtype


def own_name(parameter: Any) -> tuple[Any, bool]:
    """Return the name that a parameter carries, and whether every run would give it that name."""
    if isinstance(parameter, Tensor):
        return parameter.name, True
    return parameter.name if framework_of(parameter) == "paddle" else None, False


def _as_tensor(parameter: Any) -> Tensor:
    if not isinstance(parameter, Tensor):
        tensor = wrap(devices.adopt(parameter))
        tensor._stop_flags[tensor._index] = False
        return tensor
    contents(parameter)
    if parameter.stop_gradient and not isinstance(parameter, Parameter):
        raise ValueError(
            "a Tensor among the parameters has stop_gradient=True, so it would never be updated; "
            "make it with stop_gradient=False, or as a Parameter"
        )
    return parameter


def dense_gradient(label: str, gradient: Any, array: Any) -> Any:
    """Return a gradient as a float array. One with no place of its own goes beside ``array``."""
    values = as_array(label, gradient, float64)
    if values.dtype not in COMPUTE:
        values = convert(values, COMPUTE.get(array.dtype, float64))
    return values if devices.is_array(gradient) else devices.move(values, devices.place_of(array))


def cleaned(name: str, gradient: Any, array: Any) -> Any:
    """Return a gradient as the engine takes it, having checked it against its parameter."""
    label, place = f"the gradient of parameter {name}", devices.place_of(array)
    gradient = unpacked(gradient)
    if isinstance(gradient, SparseRows):
        gradient = SparseRows(gradient.rows, gradient.values)  # its fields may have been changed
        values = gradient.values
        fits = array.ndim > 0 and values.shape[1:] == array.shape[1:]
    else:
        gradient = values = dense_gradient(label, gradient, array)
        fits = values.shape == array.shape
    if not fits:
        raise ValueError(
            f"{label} has shape {list(values.shape)}, which does not fit {list(array.shape)}"
        )
    if devices.place_of(values) != place:
        raise ValueError(
            f"{label} is on {devices.place_of(values)} but the parameter is on {place}; move it"
        )
    if isinstance(gradient, SparseRows):
        check_range(f"the rows of {label}", gradient.rows, len(array))
    return gradient


class Holder:
    """Oarlock's tensors and bare arrays. Each method makes one quick pass over all of them."""

    #: If a framework's compiler may trace a step, what wraps the step to keep it out.
    shield: Any = None

    def __init__(self, parameters: list[Any]) -> None:
        self._tensors = [_as_tensor(parameter) for parameter in parameters]
        #: Bare arrays do not.
        self.holds_gradients = all(isinstance(parameter, Tensor) for parameter in parameters)
        self._stamps: list[_writes.Stamp] = []

    def arrays(self) -> list[Any]:
        """Return the array that each parameter has now."""
        return [tensor._data for tensor in self._tensors]

    def settings(self) -> list[Settings]:
        """Return each parameter's own need_clip, regularizer and rate factor."""
        return [tensor._settings for tensor in self._tensors]

    def gradients(self) -> list[Any]:
        """Return the gradient that each parameter holds, or None if it has none or is frozen."""
        if not self.holds_gradients:
            raise RuntimeError(
                "bare arrays hold no gradient; call apply_gradients([(array, gradient), ...]), "
                "or wrap them in oarlock.Parameter"
            )
        return [None if t._stop_flags[t._index] else t._grad for t in self._tensors]

    def unfrozen(self, gradients: list[Any]) -> list[Any]:
        """Return the given gradients, with None for each frozen parameter."""
        pairs = zip(self._tensors, gradients, strict=False)
        return [None if t._stop_flags[t._index] else gradient for t, gradient in pairs]

    def clear(self, set_to_zero: bool) -> None:
        """Forget every gradient."""
        for tensor in self._tensors:
            if set_to_zero:
                tensor.clear_grad(True)
            else:
                tensor._grad = None

    def watch(self, arrays: list[Any]) -> None:
        """Note the arrays that later steps will write."""
        self._stamps = [_writes.stamp_of(array) for array in arrays]

    def run(
        self,
        plan: engine.Plan,
        arrays: list[Any],
        gradients: list[Any],
        clean: engine.Cleaner,
        rate: float,
        unscale: float | None,
    ) -> Any:
        """Take a plan's step."""
        return plan.step(arrays, gradients, clean, rate, unscale)

    def in_order(self) -> Any:
        """Return a context whose GPU work is in order with that of the parameters' framework."""
        return contextlib.nullcontext()

    def written(self, gradients: list[Any]) -> None:
        """Tell autograd that each parameter with a gradient has changed."""
        updated = [gradient is not None for gradient in gradients]
        _writes.record(itertools.compress(self._stamps, updated))


def hold(parameters: list[Any]) -> Holder | TorchHolder | PaddleHolder:
    """Return the holder for these parameters."""
    framework = next(filter(None, map(framework_of, parameters)), None)
    return HOLDERS[framework](parameters) if framework else Holder(parameters)
