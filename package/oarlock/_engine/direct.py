"""One update of one parameter whose state the caller holds, with nothing kept between calls."""

import functools
import zlib
from typing import Any

import numpy as np

from oarlock._engine import cpu_kernels, cuda_kernels, element
from oarlock._engine.cpu_driver import CHUNK, PARALLEL
from oarlock._engine.cuda_threads import TABLE
from oarlock._engine.description import Rule, Variant
from oarlock._engine.element import begin, row_at
from oarlock._engine.streams import write_tuple
from oarlock._engine.table import KERNELS, ROW_BYTES, SETTINGS
from oarlock._runtime import cuda_launch, devices, layout, pool, signals, transfers
from oarlock._runtime.compiler import kernel, native
from oarlock._runtime.memory import call, load, store
from oarlock._runtime.workers import RUN

_SEED = zlib.crc32(b"0")  # that of an optimizer's first parameter, if it has no name
_JOB_WORDS = (TABLE + ROW_BYTES) // 8 + 2


def _chunk(address: int, number: int) -> None:
    row, start = row_at(address, 0), number * CHUNK
    work = load(address + KERNELS, 0, np.int64)
    call(work, (address, row.param, row.grad, start, min(start + CHUNK, row.work), 0))


_task = native(_chunk)


@functools.cache
def _starter(rule: Rule) -> Any:
    """Return the function that fills in a row and then, given a CPU kernel, runs it."""
    settle = element.settler(rule)

    def start(
        address: int, where: Any, size: int, step: int, rate: float, l2: float, settings: Any,
        report: int, work: int, task: int, board: int,
    ) -> None:  # fmt: skip
        row = row_at(address, 0)
        write_tuple(address, where, np.int64)  # a row starts with its streams
        write_tuple(address + SETTINGS, settings, np.float64)
        row.work, row.step, row.seed, row.l2 = size, step - 1, _SEED, l2
        row.report = report
        row.rate_factor = row.gain = 1.0
        row.low, row.high, row.clip_norm = -np.inf, np.inf, np.inf
        begin(row, 0.0, 1.0)
        settle(address, rate)
        store(address + KERNELS, 0, work)
        if board:
            call(load(board, RUN, np.int64), (board, task, address, (size + CHUNK - 1) // CHUNK))
        elif work:
            call(work, (address, row.param, row.grad, 0, size, 0))

    return kernel(start, _nrt=False)


def _spans(arrays: list[Any]) -> list[int] | None:
    """Return each array's address, or None unless all are dense, aligned and apart."""
    where, spans = [], []
    for array in arrays:
        start = 0
        if array is not None:
            start = devices.address(array)
            if start % array.itemsize or not array.flags.c_contiguous:
                return None
            spans.append((start, array.nbytes))
        where.append(start)
    end = 0
    for start, size in sorted(spans):
        if start < end:
            return None
        end = start + size
    return where


class Update:
    """The compiled update of one variant on one place."""

    def __init__(self, variant: Variant, place: str) -> None:
        self._place, self._start = place, _starter(variant.rule)
        work = element.update_pass(variant)
        if place == "cpu":
            self._work = cpu_kernels.chunk_kernel(work).address
            self._report = np.zeros(1, np.int64)
        else:
            self._work = cuda_kernels.pass_kernel(work)
            with devices.using(place):
                cuda_launch.prepare(self._work)
                self._report = transfers.pinned(8).view(np.int64)
        self._report_address = devices.address(self._report)

    def take_report(self) -> bool:
        """Say whether an element has been left alone since the last call, without waiting."""
        if not self._report[0]:
            return False
        self._report[0] = 0
        return True

    def try_dense(self, arrays: list[Any], *numbers: Any) -> bool:
        """Update in place, unless the arrays need a closer look and `through_copies`.

        ``arrays`` holds one or None for each stream, from the gradient on, all of one shape and
        not empty. ``numbers`` are the step, the rate, the L2 penalty and the tuple of settings.
        """
        where = _spans(arrays)
        if where is None:
            return False
        size, job = arrays[1].size, np.zeros(_JOB_WORDS, np.int64)
        given = devices.address(job) + TABLE, tuple(where), size, *numbers, self._report_address
        if self._place == "cpu":
            board = pool.board().address if size >= PARALLEL else 0
            self._start(*given, self._work, _task.address, board)
            return True
        self._start(*given, 0, 0, 0)
        threads, chunk = cuda_kernels.GEOMETRY
        job[-2] = blocks = -(-size // chunk)  # the listing
        with devices.using(self._place):
            devices.refuse_capture()
            job = devices.move(job, self._place)
            cuda_launch.launch(self._work, blocks, (threads,), devices.address(job), 1, 0, 0)
        return True

    def through_copies(self, arrays: list[Any], *numbers: Any) -> None:
        """Update arrays of any layout, of which only the gradient may overlap another."""
        written = [array for array in arrays[1:] if array is not None]
        # Rounding noise goes by logical position; otherwise memory order saves the copies.
        noisy = any(array.itemsize == 2 for array in written)
        order = tuple(range(written[0].ndim)) if noisy else layout.memory_order(written[0])
        views = [None if array is None else array.transpose(order) for array in arrays]
        with devices.using(self._place):
            dense = [view if _spans([view]) else view.copy() for view in views]  # type: ignore[union-attr]
            if not _spans(dense):
                dense[0] = arrays[0].transpose(order).copy()
            with signals.deferred():
                self.try_dense(dense, *numbers)
                for view, copy in zip(views[1:], dense[1:], strict=True):
                    if view is not None and view is not copy:
                        view[...] = copy
