"""The plan for parameters on a GPU whose state is on the host, where the CPU updates them.

Parameters and gradients pass through three windows of pinned memory. While the CPU works on one,
the next is being filled and the last is being copied back.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from oarlock._engine import cpu_kernels, element
from oarlock._engine.cuda import CudaPlan, Sources, Stage, norm_stage, sweeps
from oarlock._engine.cuda_threads import TABLE
from oarlock._engine.description import Entry, Variant
from oarlock._engine.element import row_at
from oarlock._engine.table import ROW_BYTES
from oarlock._engine.transforms import Transforms
from oarlock._runtime import devices, memory, pool, transfers
from oarlock._runtime.compiler import native
from oarlock._runtime.memory import call, load

#: The bytes in a window, and the elements that a thread takes at a time.
WINDOW, PIECE = 2**25, 2**15
_WINDOWS, _ALIGNMENT = 3, 64

#: ``param`` and ``grad`` are where position 0 would be. A lazy row numbers only its listed
#: elements, and has its indices at ``rows``.
_FIELDS = "row kernel param grad rows start stop first_norm second_norm"
_PIECE = np.dtype([(name, np.float64 if "norm" in name else np.int64) for name in _FIELDS.split()])
_PIECE_BYTES = _PIECE.itemsize
_piece_at = memory.records(_PIECE)


def _run_piece(pieces: int, number: int) -> None:
    piece, norms = _piece_at(pieces, number), pieces + (number + 1) * _PIECE_BYTES - 16
    row, position = row_at(piece.row, 0), piece.start
    while position < piece.stop:
        index, count = position, piece.stop - position
        if piece.rows:
            listed = position // row.width
            index += (load(piece.rows, listed, np.int64) - listed) * row.width
            count = min(count, (listed + 1) * row.width - position)
        param = piece.param + (position - index) * row.param_bytes
        grad = piece.grad + (position - index) * row.grad_bytes
        call(piece.kernel, (piece.row, param, grad, index, index + count, norms))
        position += count


run_piece = native(_run_piece)


@dataclasses.dataclass
class _Load:
    """What passes through a window at one time. A copy is (window, GPU, bytes)."""

    params: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)
    grads: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)
    pieces: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)


class OffloadPlan(CudaPlan):
    """The GPU measures the gradients and decides on the step. A step ends before it returns."""

    def __init__(self, entries: list[Entry]) -> None:
        super().__init__(entries)
        self._state_place = "cpu"
        needed = sum(e.array.nbytes + 8 * e.array.size + 4 * _ALIGNMENT for e in entries)
        self._window_bytes = min(WINDOW, needed)
        with devices.using(self._place):
            self._windows = [transfers.pinned(self._window_bytes) for _ in range(_WINDOWS)]
            self._channels = [transfers.channel() for _ in range(_WINDOWS)]

    def _kernel(self, stage: Stage, variant: Variant) -> Any:
        if stage is norm_stage:
            return super()._kernel(stage, variant)
        return cpu_kernels.chunk_kernel(stage(variant))

    def _update(
        self, job: Any, sources: dict[int, Sources], transforms: Transforms | None, rate: float
    ) -> None:
        if job is not None:
            decided = devices.move(job, "cpu")
            if decided[:TABLE].any():
                return
            self._job[:] = decided
        lazy = {index: source for index, source in sources.items() if source.rows is not None}
        listed = {
            index: Sources(source.param[source.rows], source.grad, devices.move(source.rows, "cpu"))
            for index, source in lazy.items()
        }
        devices.fence()()
        sweep = functools.partial(self._stream, listed)
        if any(rule.reduces for rule in self._rules):
            self._adapt(sweep(element.direction_pass), rate)
        if transforms:
            transforms.compute(functools.partial(sweep, element.direction_pass))
        sweep(element.update_pass)
        if transforms:
            transforms.apply(functools.partial(sweep, element.update_pass))
        if self.table["held"].any():
            self._fetch_counts()
        self.uncount_held()
        for index, source in lazy.items():
            source.param[source.rows] = listed[index].param

    def _adapt(self, pieces: Any, rate: float) -> None:
        """Give each row the norms of its direction pass."""
        table, start = self.table, self.table.ctypes.data
        table["param_norm"] = table["direction_norm"] = 0
        for address, first, second in pieces[["row", "first_norm", "second_norm"]].tolist():
            row = table[(address - start) // ROW_BYTES]
            row["param_norm"] = math.hypot(row["param_norm"], first)
            row["direction_norm"] = math.hypot(row["direction_norm"], second)
        self._settle_on_host(len(table), rate, counts=False)

    def _loads(
        self, listed: dict[int, Sources], stage: Stage, batch: list[int] | None
    ) -> list[_Load]:
        """Cut the rows into what fills one window after another."""
        table, variants, loads, used = self.table, list(self._variants), [_Load()], 0
        fields = table[["work", "param", "grad", "param_bytes", "grad_bytes"]]
        kernel_of = functools.cache(lambda kind: self._kernel(stage, variants[kind]).address)
        first_row, bases = table.ctypes.data, [window.ctypes.data for window in self._windows]
        joining = (i for i, entry in enumerate(self.entries) if sweeps(stage, entry.rule))
        for index in batch or joining:
            work, param, grad, param_bytes, grad_bytes = fields[index].item()
            rows = start = 0
            if index in listed:
                param, rows = map(devices.address, (listed[index].param, listed[index].rows))
            while start < work:
                room = (self._window_bytes - used - 2 * _ALIGNMENT) // (param_bytes + grad_bytes)
                if room <= 0:
                    loads.append(_Load())
                    used = 0
                    continue
                stop, base, current = (
                    min(work, start + room),
                    (len(loads) - 1) % _WINDOWS,
                    loads[-1],
                )
                piece = [first_row + index * ROW_BYTES, kernel_of(int(self._kinds[index]))]
                streams = (current.params, param, param_bytes), (current.grads, grad, grad_bytes)
                for copies, source, size in streams:
                    copies.append(
                        (bases[base] + used, source + start * size, (stop - start) * size)
                    )
                    piece.append(bases[base] + used - start * size)
                    used += -(-(stop - start) * size // _ALIGNMENT) * _ALIGNMENT
                current.pieces += [
                    (*piece, rows, at, min(at + PIECE, stop), 0.0, 0.0)
                    for at in range(start, stop, PIECE)
                ]
                start = stop
        return loads

    def _stream(
        self, listed: dict[int, Sources], stage: Stage, batch: list[int] | None = None
    ) -> Any:
        """Run one pass on the CPU, and return its pieces."""
        loads, channels, done = self._loads(listed, stage, batch), self._channels, []

        def fill(number: int) -> None:
            # A window's channel runs this after the copies out of its last load.
            for load_ in loads[number : number + 1]:
                for window, device, size in load_.grads + load_.params:
                    channels[number % _WINDOWS].copy(window, device, size)

        for number in range(_WINDOWS):
            fill(number)
        for number, current in enumerate(loads):
            channel, pieces = channels[number % _WINDOWS], np.array(current.pieces, _PIECE)
            channel.wait()
            pool.board().run(run_piece.address, pieces.ctypes.data, len(pieces))
            if stage is element.update_pass:
                for window, device, size in current.params:
                    channel.copy(device, window, size)
            fill(number + _WINDOWS)
            done.append(pieces)
        for channel in channels:
            channel.wait()
        return np.concatenate(done)
