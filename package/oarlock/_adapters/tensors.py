"""The adapter of Oarlock's tensors and of bare arrays."""

from collections.abc import Sequence

from numpy import asarray, ndarray

from oarlock import _writes
from oarlock._adapters import jax
from oarlock._adapters.base import Adapter, Chosen, framework_of
from oarlock._adapters.complex import gradient_for
from oarlock._dtypes import Array
from oarlock._engine.record import picked
from oarlock._runtime import devices
from oarlock.tensor import Parameter, Tensor
from oarlock.tensor._convert import COMPLEX, as_reals, contents
from oarlock.tensor._tensor import Settings, wrap


def _as_tensor(parameter: object) -> Tensor:
    if framework := framework_of(parameter):
        raise TypeError(
            f"parameters mixes {framework} tensors with arrays or Oarlock's tensors; give each "
            "kind its own optimizer"
        )
    if not isinstance(parameter, Tensor):
        jax.refuse_parameter(parameter)
        array = devices.adopt(parameter)
        tensor = wrap(as_reals(array) if array.dtype in COMPLEX else array)
        tensor._stop_flags[tensor._index] = False
        return tensor
    contents(parameter)
    if parameter.stop_gradient and not isinstance(parameter, Parameter):
        raise ValueError(
            "a Tensor among the parameters has stop_gradient=True, so it would never be updated; "
            "make it with stop_gradient=False, or as a Parameter"
        )
    return parameter


class TensorAdapter(Adapter):
    """A bare array is wrapped in a tensor that nobody else has, as pairs if it is complex."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._bare: set[int] = set()
        self._complex: set[int] = set()
        self._stamps: list[_writes.Stamp] = []
        #: The class of JAX's arrays, once one has been a gradient. Nothing else is as quick to ask.
        self._jax_type: type | None = None

    @property
    def holds_gradients(self) -> bool:
        return not self._bare

    def extend(self, parameters: Sequence[object]) -> None:
        tensors = list(map(_as_tensor, parameters))
        for parameter, tensor in zip(parameters, tensors, strict=True):
            self._tensors.append(tensor)
            self._classify(len(self._tensors) - 1, parameter)
            self._stamps.append(_writes.Stamp())

    def replace(self, index: int, parameter: object) -> None:
        self._tensors[index] = _as_tensor(parameter)
        self._classify(index, parameter)

    def _classify(self, index: int, parameter: object) -> None:
        self._bare.discard(index)
        self._complex.discard(index)
        if self._tensors[index] is not parameter:
            self._bare.add(index)
            if devices.adopt(parameter).dtype in COMPLEX:
                self._complex.add(index)

    def arrays(self, chosen: Chosen = None) -> list[Array]:
        return [tensor._data for tensor in picked(self._tensors, chosen)]

    def settings(self, chosen: Chosen = None) -> list[Settings]:
        return [tensor._settings for tensor in picked(self._tensors, chosen)]

    def gradients(self) -> list[object]:
        if self._bare:
            raise RuntimeError(
                "bare arrays hold no gradient; call apply_gradients(gradients), or wrap them in "
                "oarlock.Parameter"
            )
        return [
            None if (gradient := t._grad) is None or t._stop_flags[t._index] else gradient
            for t in self._tensors
        ]

    def unfrozen(self, chosen: Chosen, gradients: Sequence[object]) -> list[object]:
        tensors = picked(self._tensors, chosen)
        given = [
            None
            if t._stop_flags[t._index]
            else g
            if type(g) is type(t._data)
            else g._data
            if type(g) is Tensor
            else self._plain(t, g)
            for t, g in zip(tensors, gradients)  # noqa: B905 (a keyword doubles the cost of zip)
        ]
        if self._complex:
            for position, index in enumerate(range(len(tensors)) if chosen is None else chosen):
                if index in self._complex:
                    given[position] = gradient_for(tensors[position]._data, given[position])
        return given

    def _plain(self, tensor: Tensor, gradient: object) -> object:
        """Return a JAX gradient of a host array as a NumPy array, which native code can bind."""
        if type(tensor._data) is not ndarray:
            return gradient
        if type(gradient) is not self._jax_type:
            if not jax.is_jax(gradient):
                return gradient
            jax.refuse_tracer(gradient)
            self._jax_type = type(gradient)
        return asarray(gradient)  # it shares the memory, if that is the host's

    def clear(self, set_to_zero: bool) -> None:
        for tensor in self._tensors:
            if set_to_zero:
                tensor.clear_grad(True)
            else:
                tensor._grad = None

    def watch(self, index: int, array: Array) -> None:
        self._stamps[index] = _writes.stamp_of(array)

    def written(self, chosen: Chosen = None) -> None:
        _writes.record(picked(self._stamps, chosen))
