"""The adapter of Oarlock's tensors and of bare arrays."""

from collections.abc import Sequence

from oarlock import _writes
from oarlock._adapters.base import Adapter, Chosen, framework_of
from oarlock._dtypes import Array
from oarlock._engine.record import picked
from oarlock._runtime import devices
from oarlock.tensor import Parameter, Tensor
from oarlock.tensor._convert import contents
from oarlock.tensor._tensor import Settings, wrap


def _as_tensor(parameter: object) -> Tensor:
    if framework := framework_of(parameter):
        raise TypeError(
            f"parameters mixes {framework} tensors with arrays or Oarlock's tensors; give each "
            "kind its own optimizer"
        )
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


class TensorAdapter(Adapter):
    """A bare array is wrapped in a tensor that nobody else has."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._bare: set[int] = set()
        self._stamps: list[_writes.Stamp] = []

    @property
    def holds_gradients(self) -> bool:
        return not self._bare

    def extend(self, parameters: Sequence[object]) -> None:
        tensors = list(map(_as_tensor, parameters))
        for parameter, tensor in zip(parameters, tensors, strict=True):
            if tensor is not parameter:
                self._bare.add(len(self._tensors))
            self._tensors.append(tensor)
            self._stamps.append(_writes.Stamp())

    def replace(self, index: int, parameter: object) -> None:
        tensor = self._tensors[index] = _as_tensor(parameter)
        self._bare.discard(index)
        if tensor is not parameter:
            self._bare.add(index)

    def arrays(self, chosen: Chosen = None) -> list[Array]:
        return [tensor._data for tensor in picked(self._tensors, chosen)]

    def settings(self, chosen: Chosen = None) -> list[Settings]:
        return [tensor._settings for tensor in picked(self._tensors, chosen)]

    def gradients(self) -> list[object]:
        if self._bare:
            raise RuntimeError(
                "bare arrays hold no gradient; call apply_gradients([(array, gradient), ...]), "
                "or wrap them in oarlock.Parameter"
            )
        return [
            None if (gradient := t._grad) is None or t._stop_flags[t._index] else gradient
            for t in self._tensors
        ]

    def unfrozen(self, chosen: Chosen, gradients: Sequence[object]) -> list[object]:
        return [
            None if t._stop_flags[t._index] else g._data if type(g) is Tensor else g
            for t, g in zip(picked(self._tensors, chosen), gradients, strict=False)
        ]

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
