"""How an optimizer reaches the arrays and gradients of each kind of tensor that it may be given."""

from collections.abc import Hashable, Sequence

from oarlock._adapters.base import Adapter as Adapter
from oarlock._adapters.base import framework_of as framework_of
from oarlock._adapters.frameworks import FrameworkAdapter
from oarlock._adapters.jax import is_jax
from oarlock._adapters.paddle import PaddleAdapter
from oarlock._adapters.tensors import TensorAdapter
from oarlock._adapters.torch import TorchAdapter
from oarlock._runtime import devices
from oarlock.tensor import Tensor

FRAMEWORKS: dict[str, type[FrameworkAdapter]] = {"torch": TorchAdapter, "paddle": PaddleAdapter}


def adapter_for(parameters: Sequence[object]) -> Adapter:
    """Return an adapter that has these parameters."""
    framework = next(filter(None, map(framework_of, parameters)), None)
    adapter = FRAMEWORKS[framework]() if framework else TensorAdapter()
    adapter.extend(parameters)
    return adapter


def identity_of(parameter: object) -> Hashable:
    """Return what two mentions of one parameter share: for bare arrays, their memory."""
    if isinstance(parameter, Tensor) or framework_of(parameter) or is_jax(parameter):
        return id(parameter)
    array = devices.adopt(parameter)
    if not array.size:
        return id(parameter)
    return devices.address(array), array.shape, array.strides, array.dtype


def own_name(parameter: object) -> tuple[str | None, bool]:
    """Return the name that a parameter carries, and whether every run would give it that name."""
    if isinstance(parameter, Tensor):
        return parameter.name, True
    return getattr(parameter, "name", None) if framework_of(parameter) == "paddle" else None, False
