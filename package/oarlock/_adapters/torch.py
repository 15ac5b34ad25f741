"""The adapter of PyTorch's tensors."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from oarlock._adapters import dtensors
from oarlock._adapters.base import Chosen, Function
from oarlock._adapters.frameworks import Foreign, FrameworkAdapter, clear_main_grad, main_grad
from oarlock._dtypes import Array
from oarlock._engine.record import picked
from oarlock._engine.shards import Shard
from oarlock._runtime import devices, lazy, pool
from oarlock.tensor import SparseRows

#: Below this many elements a step uses one thread, so asking for torch's would waste time.
_LARGE = 2**16


def _call(function: Callable[..., object], *arguments: object) -> object:
    return function(*arguments)


def plain(tensor: Foreign) -> Foreign:
    """Return the real tensor on this rank that stands for a tensor now.

    That is a DTensor's local shard, and a complex tensor's pairs of reals. It shares the tensor's
    memory, unless that is a conjugate view or has a compressed sparse layout.
    """
    if dtensors.is_distributed(tensor):
        tensor = dtensors.local_part(tensor)
    if not tensor.is_complex():
        return tensor
    torch = sys.modules["torch"]
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.detach().resolve_conj().resolve_neg())


def _plain_gradient(parameter: Foreign, gradient: Foreign) -> object:
    """Return what stands for the gradient of a complex or distributed parameter."""
    if not dtensors.is_distributed(parameter):
        return gradient if dtensors.is_distributed(gradient) else _plain_if_tensor(gradient)
    if dtensors.is_distributed(gradient):
        gradient = dtensors.placed_like(parameter, gradient)
    local = _plain_if_tensor(gradient)
    if isinstance(local, SparseRows) or getattr(local, "is_sparse", False):
        raise ValueError("a DTensor parameter cannot take a sparse gradient; make it dense")
    return local


def _plain_if_tensor(gradient: object) -> object:
    torch = sys.modules["torch"]
    if isinstance(gradient, np.ndarray) and np.iscomplexobj(gradient):
        gradient = torch.from_numpy(gradient.copy())
    return plain(gradient).resolve_neg() if isinstance(gradient, torch.Tensor) else gradient


def unpacked(gradient: Foreign) -> object:
    """Return a sparse gradient as `SparseRows` where it can be, and any other as a dense tensor."""
    if dtensors.is_distributed(gradient):
        raise TypeError("a gradient is a DTensor but its parameter is not; pass its full_tensor()")
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        return SparseRows(gradient._indices()[0], gradient._values())
    return gradient.to_dense().resolve_conj().resolve_neg()


class TorchAdapter(FrameworkAdapter):
    """DLPack drops the flag with which torch negates a view, as in ``z.conj().imag``."""

    framework = "torch"

    def __init__(self) -> None:
        super().__init__()
        self._openmp = lazy.module("_runtime.openmp")
        self._call_untraced = self._library._disable_dynamo(_call)
        self._sizes: dict[int, int] = {}
        self._elements = 0
        self._team_address = 0
        self._team_situation: tuple[int, int | None, int] | None = None
        #: The indices of the parameters that are complex or distributed.
        self._special: set[int] = set()

    def _member(self, parameter: Foreign) -> tuple[Foreign, bool]:
        member = super()._member(parameter)
        if dtensors.is_distributed(parameter):
            dtensors.check_parameter(parameter)
        if parameter.is_conj():
            raise ValueError("a parameter is a conjugate view; pass its resolve_conj()")
        return member

    def _classify(self, index: int) -> None:
        tensor = self._tensors[index]
        self._special.discard(index)
        if tensor.is_complex() or dtensors.is_distributed(tensor):
            self._special.add(index)

    def extend(self, parameters: Sequence[object]) -> None:
        first = len(self._tensors)
        super().extend(parameters)
        for index in range(first, len(self._tensors)):
            self._classify(index)

    def replace(self, index: int, parameter: object) -> None:
        super().replace(index, parameter)
        self._classify(index)

    def _special_among(self, chosen: Chosen) -> list[tuple[int, Foreign]]:
        """Return each special parameter with its position, in an order that all ranks share."""
        indices = enumerate(range(len(self._tensors)) if chosen is None else chosen)
        return [(at, self._tensors[index]) for at, index in indices if index in self._special]

    def arrays(self, chosen: Chosen = None) -> list[Array]:
        tensors = picked(self._tensors, chosen)
        if self._special:
            tensors = tensors.copy()
            for position, parameter in self._special_among(chosen):
                tensors[position] = plain(parameter)
        return self._views.of(chosen, tensors)

    def shard_of(self, index: int) -> Shard | None:
        tensor = self._tensors[index]
        return dtensors.shard_of(tensor) if dtensors.is_distributed(tensor) else None

    def _made_plain(self, chosen: Chosen, gradients: list[object]) -> list[object]:
        """Replace, in the list, the gradient of each special parameter."""
        for position, parameter in self._special_among(chosen):
            gradients[position] = _plain_gradient(parameter, gradients[position])
        return gradients

    def _is_parameter(self, tensor: Foreign) -> bool:
        return isinstance(tensor, self._library.nn.Parameter)

    def _team(self) -> int:
        if self._elements < _LARGE:
            return 0
        threads = self._library.get_num_threads()
        situation = threads, pool.chosen_threads(), os.getpid()
        if situation != self._team_situation:  # counting the usable cores takes system calls
            fits = 1 < threads <= pool.get_num_threads()
            self._team_address = self._openmp.team_of(self._library._C.__file__) if fits else 0
            self._team_situation = situation
        return self._team_address

    @staticmethod
    @contextlib.contextmanager
    def gpu_context(place: str) -> Iterator[None]:
        torch = sys.modules["torch"]
        device = devices.index_of(place)
        exchange = lazy.module("_runtime.exchange")
        # Memory comes from torch too, which can then count it, and reuse what a step lets go.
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
        gradients: list[object] = [
            (main_grad(p) if (g := p.grad) is None else g.resolve_neg() if g.is_neg() else g)
            if bare or p.requires_grad
            else None
            for p, bare in self._members
        ]
        return self._made_plain(None, gradients) if self._special else gradients

    def unfrozen(self, chosen: Chosen, gradients: Sequence[object]) -> list[object]:
        kind = self._library.Tensor
        given: list[Foreign] = super().unfrozen(chosen, gradients)
        given = [g.resolve_neg() if type(g) is kind and g.is_neg() else g for g in given]
        return self._made_plain(chosen, given) if self._special else given

    def clear(self, set_to_zero: bool) -> None:
        for tensor in self._tensors:
            clear_main_grad(tensor)
            if not set_to_zero:
                tensor.grad = None
            elif tensor.grad is not None:  # zeroed in place: it may be a view of a DDP bucket
                gradient = tensor.grad
                (gradient.detach_() if gradient.grad_fn else gradient).requires_grad_(False).zero_()
