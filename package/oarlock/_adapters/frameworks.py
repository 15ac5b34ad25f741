"""What the adapters of other frameworks' tensors share."""

import abc
import contextlib
import reprlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, SupportsInt, TypeAlias

from oarlock._adapters.base import Adapter, Chosen, framework_of
from oarlock._dtypes import Array
from oarlock._engine.record import picked
from oarlock._runtime import devices, lazy
from oarlock.tensor._tensor import DEFAULT_SETTINGS, Settings

if TYPE_CHECKING:
    import paddle
    import torch

    from oarlock._engine.executor import Executor
    from oarlock._runtime.exchange import BorrowedViews, Views

Foreign: TypeAlias = "torch.Tensor | paddle.Tensor"
_NO_ATTRIBUTES: dict[str, object] = {}


def main_grad(parameter: Foreign) -> "Foreign | None":
    """Return the float32 buffer in which mixed-precision trainers gather a gradient, if any."""
    return getattr(parameter, "__dict__", _NO_ATTRIBUTES).get("main_grad")


def clear_main_grad(parameter: Foreign) -> None:
    """Zero that buffer, which its trainer keeps adding to."""
    if (buffer := main_grad(parameter)) is not None:
        buffer.zero_()


class FrameworkAdapter(Adapter):
    """Tensors are reached through DLPack."""

    framework: ClassVar[str]

    def __init__(self) -> None:
        self._library = sys.modules[self.framework]
        self._tensors: list[Foreign] = []
        #: Each tensor, and whether it is like a bare array, which cannot be frozen: a plain tensor
        #: that took no gradients when it was given.
        self._members: list[tuple[Foreign, bool]] = []
        exchange = lazy.module("_runtime.exchange")
        self._views: Views = exchange.Views(self._library.Tensor)
        self._windows: BorrowedViews = exchange.BorrowedViews(self._library.Tensor)
        self._settings: list[Settings] = []
        self._place = "cpu"

    @abc.abstractmethod
    def _is_parameter(self, tensor: Foreign) -> bool:
        """Say whether a tensor is of the framework's class for parameters."""

    @staticmethod
    @abc.abstractmethod
    def gpu_context(place: str) -> contextlib.AbstractContextManager[object]:
        """Return a context whose work on a GPU is in order with that of the framework."""

    @staticmethod
    @abc.abstractmethod
    def mark_written(tensors: list[Foreign]) -> None:
        """Tell the framework's autograd that these tensors have changed."""

    def _team(self) -> int:
        """Return the address of a work queue that the framework's own threads serve, or 0."""
        return 0

    def _member(self, parameter: Any) -> tuple[Foreign, bool]:
        if framework_of(parameter) != self.framework:
            raise TypeError(
                f"parameters mixes {self.framework} tensors with {reprlib.repr(parameter)}; "
                "give each kind its own optimizer"
            )
        if not parameter.is_leaf:
            raise ValueError(
                "a tensor among the parameters was computed from others, so it gets no "
                "gradient; pass the model's own parameters, or detach it"
            )
        return parameter, not (parameter.requires_grad or self._is_parameter(parameter))

    def extend(self, parameters: Sequence[object]) -> None:
        self._members += [self._member(parameter) for parameter in parameters]
        self._tensors += parameters
        self._settings += [DEFAULT_SETTINGS] * len(parameters)
        self._views.reserve(len(self._tensors))
        self._windows.reserve(len(self._tensors))

    def replace(self, index: int, parameter: object) -> None:
        self._members[index] = self._member(parameter)
        self._tensors[index] = parameter

    def ignore_freezing(self) -> None:
        self._members = [(tensor, True) for tensor in self._tensors]

    def arrays(self, chosen: Chosen = None) -> list[Array]:
        return self._views.of(chosen, picked(self._tensors, chosen))

    def settings(self, chosen: Chosen = None) -> list[Settings]:
        return picked(self._settings, chosen)

    def unfrozen(self, chosen: Chosen, gradients: Sequence[object]) -> list[object]:
        pairs = zip(picked(self._members, chosen), gradients, strict=True)
        return [gradient if p.requires_grad or bare else None for (p, bare), gradient in pairs]

    def watch(self, index: int, array: Array) -> None:
        self._place = devices.place_of(array)

    def written(self, chosen: Chosen = None) -> None:
        self.mark_written(picked(self._tensors, chosen))

    def step(
        self,
        executor: "Executor",
        chosen: Chosen,
        arrays: list[Array],
        gradients: list[object],
        rate: float,
        unscale: float | None,
    ) -> SupportsInt:
        if executor.place == "cpu":
            executor.team = self._team()
            return executor.step(chosen, arrays, self._windows.of(chosen, gradients), rate, unscale)
        with self.gpu_context(executor.place):
            return executor.step(chosen, arrays, self._windows.of(chosen, gradients), rate, unscale)

    def in_order(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._place == "cpu" else self.gpu_context(self._place)
