"""The one protocol of all adapters."""

import abc
import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, SupportsInt, TypeVar

from oarlock._dtypes import Array
from oarlock._engine.shards import Shard
from oarlock.tensor._tensor import Settings

if TYPE_CHECKING:
    from oarlock._engine.executor import Executor

Function = TypeVar("Function", bound=Callable[..., object])
#: The sorted indices of some parameters, or None for all.
Chosen = list[int] | None


def framework_of(value: object) -> str | None:
    """Return ``"torch"`` or ``"paddle"`` for one of their tensors. Neither is ever imported."""
    for name in ("torch", "paddle"):
        if name in sys.modules and isinstance(value, getattr(sys.modules[name], "Tensor", ())):
            return name
    return None


class Adapter(abc.ABC):
    """A list of parameters of one kind. Each method makes one quick pass over the chosen ones."""

    framework: ClassVar[str | None] = None

    @property
    def holds_gradients(self) -> bool:
        """Whether the parameters hold their own gradients, as bare arrays do not."""
        return True

    @abc.abstractmethod
    def extend(self, parameters: Sequence[object]) -> None:
        """Add parameters at the end, or refuse them all."""

    @abc.abstractmethod
    def replace(self, index: int, parameter: object) -> None:
        """Put another parameter in the place of one."""

    @abc.abstractmethod
    def arrays(self, chosen: Chosen = None) -> list[Array]:
        """Return the array that each parameter has now."""

    @abc.abstractmethod
    def settings(self, chosen: Chosen = None) -> list[Settings]:
        """Return each parameter's own need_clip, regularizer and rate factor."""

    @abc.abstractmethod
    def gradients(self) -> list[object]:
        """Return the gradient that each parameter holds, or None if it has none or is frozen."""

    @abc.abstractmethod
    def unfrozen(self, chosen: Chosen, gradients: Sequence[object]) -> list[object]:
        """Return gradients that a caller gave, with None for each frozen parameter."""

    @abc.abstractmethod
    def clear(self, set_to_zero: bool) -> None:
        """Forget every gradient."""

    @abc.abstractmethod
    def watch(self, index: int, array: Array) -> None:
        """Note the array that later writes to a parameter go to."""

    @abc.abstractmethod
    def written(self, chosen: Chosen = None) -> None:
        """Tell autograd that parameters which are being watched have changed."""

    def shard_of(self, index: int) -> Shard | None:
        """Return where a parameter's array lies in the whole, if other ranks hold the rest."""
        return None

    def step(
        self,
        executor: "Executor",
        chosen: Chosen,
        arrays: list[Array],
        gradients: list[object],
        rate: float,
        unscale: float | None,
    ) -> SupportsInt:
        """Have an executor take a step, in the way that the framework needs."""
        return executor.step(chosen, arrays, gradients, rate, unscale)

    def ignore_freezing(self) -> None:
        """Step each present parameter that has a gradient, though it no longer takes one."""
        raise NotImplementedError

    def untraced(self, function: Function) -> Function:
        """Return a function that the framework's compiler leaves alone."""
        return function

    def in_order(self) -> contextlib.AbstractContextManager[object]:
        """Return a context whose GPU work is in order with that of the parameters' framework."""
        return contextlib.nullcontext()
