"""Running one of the CPU's passes over parameters and gradients that are on a GPU.

They pass through three windows of pinned memory. While the CPU works on one, the next is being
filled and the last is being copied back.
"""

import ctypes
import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oarlock._dtypes import BLOCK, Array
from oarlock._engine import cpu
from oarlock._engine.binding import Binding
from oarlock._engine.descriptor import GRAD, PARAM
from oarlock._engine.schedule import EACH, MAP, ScheduleEntry, reads_operands
from oarlock._kernels.passes.blocks import between_blocks
from oarlock._runtime import devices, memory, pool, structs, transfers
from oarlock._runtime.compiler import native
from oarlock._runtime.memory import call
from oarlock._runtime.structs import WORD

#: The bytes in a window.
WINDOW = 2**25
#: The elements that a thread takes at a time.
PIECE = 2**15
_WINDOWS = 3
_ALIGNMENT = 64


@structs.struct
class Piece(ctypes.Structure):
    """One call of a kernel. ``grad`` and ``param`` are where position 0 would be."""

    function: int
    descriptor: int
    grad: int
    param: int
    start: int
    stop: int
    partials: int


_PIECE_TYPE = structs.dtype_of(Piece)
_piece_at: Callable[[int, int], Piece] = memory.records(_PIECE_TYPE)


def _run_piece(pieces: int, number: int) -> None:
    piece = _piece_at(pieces, number)
    arguments = piece.descriptor, piece.grad, piece.param, piece.start, piece.stop, piece.partials
    call(piece.function, arguments)


_compiled = native(_run_piece)


class _Copy(NamedTuple):
    #: From the start of the window.
    offset: int
    device: int
    size: int


@dataclasses.dataclass
class _Load:
    """What passes through a window at one time. The pieces' addresses are within the window."""

    grads: list[_Copy] = dataclasses.field(default_factory=list)
    params: list[_Copy] = dataclasses.field(default_factory=list)
    pieces: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    used: int = 0

    def take(self, copies: list[_Copy], array: int, itemsize: int, start: int, stop: int) -> int:
        """Make room for a range of an array on the GPU, and return where position 0 would be."""
        offset, size = self.used, (stop - start) * itemsize
        copies.append(_Copy(offset, array + start * itemsize, size))
        self.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return offset - start * itemsize


def _loads(entry: ScheduleEntry, bindings: list[Binding]) -> tuple[list[_Load], int]:
    """Cut a pass into what fills one window after another. Also count the pieces.

    Each descriptor gets the range of its pieces as its chunks. A pass over items may read any
    element, so there a parameter is not cut, and its window may be larger.
    """
    loads = [_Load()]
    count = 0
    for binding in bindings:
        descriptor = binding.descriptor
        variant = binding.variant
        function = int(cpu.kernels_of(variant, False)[entry.number])
        grad_bytes, param_bytes = variant.grad.itemsize, variant.param.itemsize
        length = descriptor.length if function else 0
        start = 0
        descriptor.first_chunk = count
        while start < length:
            room = (WINDOW - loads[-1].used - 2 * _ALIGNMENT) // (grad_bytes + param_bytes)
            least = length if entry.operation == EACH else BLOCK if descriptor.span else 1
            if loads[-1].used and room < least:
                loads.append(_Load())
                continue
            load = loads[-1]
            stop = int(between_blocks(descriptor, min(length, start + max(room, least))))
            grad = param = 0
            if reads_operands(entry):
                grad = load.take(load.grads, binding.addresses[GRAD], grad_bytes, start, stop)
                param = load.take(load.params, binding.addresses[PARAM], param_bytes, start, stop)
            first = start
            end = stop
            size = PIECE
            if entry.operation == EACH:
                end = int(binding.items[entry.number])
                size = max(1, end * PIECE // length)
            cuts = [*range(first, end, size), end]
            if entry.operation == MAP and descriptor.span:
                cuts = [int(between_blocks(descriptor, cut)) for cut in cuts]
            for low, high in itertools.pairwise(cuts):
                partials = WORD * count * entry.count
                load.pieces.append((function, binding.address, grad, param, low, high, partials))
                count += 1
            start = stop
        descriptor.end_chunk = count
    return loads, count


class Windows:
    """The pinned memory, which grows to what a pass needs, and a channel for each window."""

    def __init__(self, place: str) -> None:
        self._memory: list[Array] = [np.empty(0, np.uint8)] * _WINDOWS
        with devices.using(place):
            self._channels = [transfers.channel() for _ in range(_WINDOWS)]

    def run(self, entry: ScheduleEntry, bindings: list[Binding]) -> Array:
        """Run an entry's pass, and return its partial results."""
        loads, count = _loads(entry, bindings)
        partials = np.empty(count * entry.count)
        for number, load in enumerate(loads):
            if self._memory[number % _WINDOWS].size < load.used:
                self._memory[number % _WINDOWS] = transfers.pinned(load.used)
        for number in range(min(_WINDOWS, len(loads))):
            self._fill(number, loads[number])
        for number, load in enumerate(loads):
            window = devices.address(self._memory[number % _WINDOWS])
            channel = self._channels[number % _WINDOWS]
            pieces = np.array(load.pieces, _PIECE_TYPE)
            pieces["grad"] += window
            pieces["param"] += window
            pieces["partials"] += devices.address(partials)
            channel.wait()
            pool.work_queue().run(_compiled.address, devices.address(pieces), len(pieces))
            if entry.operation == MAP:
                for offset, device, size in load.params:
                    channel.copy(device, window + offset, size)
            if number + _WINDOWS < len(loads):  # its channel runs this after the copies back
                self._fill(number + _WINDOWS, loads[number + _WINDOWS])
        for channel in self._channels:
            channel.wait()
        return partials

    def _fill(self, number: int, load: _Load) -> None:
        window = devices.address(self._memory[number % _WINDOWS])
        for offset, device, size in load.grads + load.params:
            self._channels[number % _WINDOWS].copy(window + offset, device, size)
