"""The adapter of PyTorch's tensors."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from oarlock._adapters.base import Chosen, Function
from oarlock._adapters.frameworks import Foreign, FrameworkAdapter, clear_main_grad, main_grad
from oarlock._dtypes import Array
from oarlock._runtime import lazy, pool
from oarlock.tensor import SparseRows

#: Below this many elements a step uses one thread, so asking for torch's would waste time.
_LARGE = 2**16


def _call(function: Callable[..., object], *arguments: object) -> object:
    return function(*arguments)


def unpacked(gradient: Foreign) -> object:
    """Return a sparse gradient as `SparseRows` where it can be, and any other as a dense tensor."""
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        return SparseRows(gradient._indices()[0], gradient._values())
    return gradient.to_dense().resolve_neg()


class TorchAdapter(FrameworkAdapter):
    """DLPack drops the flag with which torch negates a view, as in ``z.conj().imag``."""

    framework = "torch"

    def __init__(self) -> None:
        super().__init__()
        self._openmp = lazy.module("_runtime.openmp")
        self._call_untraced = self._library._disable_dynamo(_call)
        self._sizes: dict[int, int] = {}
        self._elements = 0

    def _is_parameter(self, tensor: Foreign) -> bool:
        return isinstance(tensor, self._library.nn.Parameter)

    def _team(self) -> int:
        if self._elements < _LARGE:
            return 0
        if not 1 < self._library.get_num_threads() <= pool.get_num_threads():
            return 0
        return int(self._openmp.team_of(self._library._C.__file__))

    @staticmethod
    @contextlib.contextmanager
    def gpu_context(place: str) -> Iterator[None]:
        # Memory comes from torch too, which can then count it, and reuse what a step lets go.
        torch, device = sys.modules["torch"], int(place[4:])
        exchange = lazy.module("_runtime.exchange")
        allocate = functools.partial(torch.empty, dtype=torch.uint8, device=device)
        stream = torch.cuda.current_stream(device).cuda_stream
        with exchange.in_order(stream, place), exchange.allocating(allocate):
            yield

    @staticmethod
    def mark_written(tensors: list[Foreign]) -> None:
        sys.modules["torch"].autograd.graph.increment_version(tensors)

    def untraced(self, function: Function) -> Function:
        # torch.compile would rewrite our NumPy calls. Keeping it out imports it, which is slow.
        if "torch._dynamo" not in sys.modules:
            return function
        return cast(Function, functools.partial(self._call_untraced, function))

    def watch(self, index: int, array: Array) -> None:
        super().watch(index, array)
        self._elements += array.size - self._sizes.get(index, 0)
        self._sizes[index] = array.size

    def gradients(self) -> list[object]:
        return [
            (main_grad(p) if (g := p.grad) is None else g.resolve_neg() if g.is_neg() else g)
            if p.requires_grad or bare
            else None
            for p, bare in self._members
        ]

    def unfrozen(self, chosen: Chosen, gradients: Sequence[object]) -> list[object]:
        kind = self._library.Tensor
        given: list[Foreign] = super().unfrozen(chosen, gradients)
        return [g.resolve_neg() if type(g) is kind and g.is_neg() else g for g in given]

    def clear(self, set_to_zero: bool) -> None:
        for tensor in self._tensors:
            clear_main_grad(tensor)
            if not set_to_zero:
                tensor.grad = None
            elif tensor.grad is not None:  # zeroed in place: it may be a view of a DDP bucket
                gradient = tensor.grad
                (gradient.detach_() if gradient.grad_fn else gradient).requires_grad_(False).zero_()
