"""The plan for parameters in host memory."""

from typing import Any

import numpy as np

from oarlock._dtypes import Array
from oarlock._engine import cpu_driver, cpu_kernels, cpu_scan
from oarlock._engine.cpu_driver import CHUNK, PARALLEL, SKIPPED, SPOILED
from oarlock._engine.description import Entry
from oarlock._engine.plan import Cleaner, Outdated, Plan, check_writable
from oarlock._engine.state import order_of
from oarlock._engine.table import APPLY, JOB, MAP, UPDATE
from oarlock._engine.transforms import Transforms
from oarlock._runtime import devices, layout, lazy, pool, signals

_NONE = id(None)


def _routes() -> Any:
    """Import the code for strided and sparse input, which compiles it, only when there is any."""
    return lazy.module("_engine.cpu_routes")


def _address(array: Array | None) -> int:
    return 0 if array is None else devices.address(array)


class CpuPlan(Plan):
    """Rows are bound to their arrays in Python once, and from then on checked in native code."""

    def __init__(self, entries: list[Entry]) -> None:
        super().__init__(entries)
        lengths = self.table["length"]
        self._parallel = int(lengths.sum()) >= PARALLEL
        self._transformed = [index for index, entry in enumerate(entries) if entry.transform]
        self._partials = np.empty((int((-(-lengths // CHUNK)).sum()), 2))
        self._orders = [order_of(entry) for entry in entries]
        self._looks = [cpu_scan.look_of(entry.array) for entry in entries]
        self._held: dict[tuple[int, str], Any] = {}
        self._guarding = self.guarded
        self._job = job = np.zeros(1, JOB)
        self._job_address = job.ctypes.data
        job["table"], job["count"] = self.table.ctypes.data, len(entries)
        job["extents"], job["extent_count"] = self.extents.ctypes.data, len(self.extents)
        job["task"], job["sweep"] = cpu_driver.task.address, cpu_driver.sweep.address
        job["partials"], job["guarded"] = self._partials.ctypes.data, self.guarded
        job["reduces"] = any(entry.rule.reduces for entry in entries)
        job["transforms"] = bool(self._transformed)

    def step(
        self,
        arrays: list[Any],
        gradients: list[Any],
        clean: Cleaner,
        rate: float,
        unscale: float | None,
    ) -> int:
        if self._guarding != (self.guarded or unscale is not None):
            self.table["grad_look"] = 0  # every row needs other kernels
            self._job["guarded"] = self._guarding = not self._guarding
        if unscale is None:
            unscale = 1.0
        if not self._transformed:
            return self._step(arrays, gradients, clean, rate, unscale)
        with signals.deferred():
            counts = self.table["step"].copy()
            skipped = self._step(arrays, gradients, clean, rate, unscale)
            if not skipped:
                self._finish(counts)
        return skipped

    def _step(
        self, arrays: list[Any], gradients: list[Any], clean: Cleaner, rate: float, unscale: float
    ) -> int:
        job = self._job_address
        board = (self.team or pool.board().address) if self._parallel else 0
        result: int = cpu_driver.step(job, board, id(arrays), id(gradients), _NONE, rate, unscale)
        if result == cpu_scan.PARAMETER_CHANGED:
            raise Outdated
        if result == cpu_scan.GRADIENT_CHANGED:
            stale = np.flatnonzero(self.table["stale"]).tolist()
            for index in stale:  # first, since after Outdated the caller uses the list again
                self._bind_parameter(index, arrays[index])
            for index in stale:
                # The list keeps a converted gradient alive for this step, and no longer.
                gradients[index] = self._bind_gradient(index, clean(index, gradients[index]))
            result = cpu_driver.step(job, board, 0, 0, _NONE, rate, unscale)
        if result == SPOILED:
            self.read_reports()
        return int(result == SKIPPED)

    def _bind_parameter(self, index: int, array: Any) -> None:
        entry, row, look = self.entries[index], self.table[index], self._looks[index]
        if row["param_look"]:
            return
        if not (
            type(array) is np.ndarray
            and array.ctypes.data == row["param"]
            and np.array_equal(cpu_scan.look_of(array), look)
        ):
            raise Outdated
        entry.array = array
        check_writable(entry)
        self.attach_state(index, "cpu")
        self._held[index, "param"] = walk, _ = layout.walk(array, self._orders[index]), array.dtype
        row["settle"] = cpu_kernels.settle_kernel(entry.rule).address
        row["param_walk"], row["param_look"] = _address(walk), look.ctypes.data

    def _bind_gradient(self, index: int, gradient: Any) -> Any:
        entry, row, order = self.entries[index], self.table[index], self._orders[index]
        row["grad_look"] = 0
        rows = walk = look = None
        if not isinstance(gradient, np.ndarray):
            height = len(entry.array)
            rows, gradient = _routes().coalesce(gradient.rows, gradient.values, height)
            row["listed"], row["width"] = gradient.shape
            if list(order) != sorted(order):  # the rows are not ranges of this parameter's order
                dense = np.zeros((height, gradient.shape[1]), gradient.dtype)
                dense[rows] = gradient
                rows, gradient = None, dense.reshape(entry.array.shape)
        if rows is None:
            if self.touches_parameters(gradient):
                gradient = gradient.copy("K")
            walk, look = layout.walk(gradient, order), cpu_scan.look_of(gradient)
        self._held[index, "grad"] = walk, look, gradient.dtype
        row["kernels"] = cpu_kernels.kernels(self.variant(index, gradient.dtype), self._guarding)
        routed = rows is not None or walk is not None or row["param_walk"]
        row["route"] = _routes().route.address if routed else 0
        row["buffers"] = _routes().BUFFERS if routed else 0
        row["rows"], row["lazy"] = _address(rows), rows is not None and entry.lazy
        row["grad"], row["grad_bytes"] = _address(gradient), gradient.itemsize
        row["grad_walk"], row["grad_look"] = _address(walk), _address(look)
        return gradient, rows

    def _finish(self, counts: Array) -> None:
        """Transform the directions and update, or go back to these counts of steps and raise."""
        table = self.table
        batches = [[index] for index in self._transformed if table["grad"][index]]
        try:
            transforms = Transforms(self.entries, table, batches, "cpu")
            transforms.compute(lambda rows: self._sweep(MAP, rows[0], rows[0] + 1))
        except BaseException:
            table["step"] = counts
            raise
        self._sweep(UPDATE, 0, len(table))
        transforms.apply(lambda rows: self._sweep(APPLY, rows[0], rows[0] + 1))
        self.uncount_held()

    def _sweep(self, phase: int, first: int, end: int) -> None:
        cpu_driver.sweep.ctypes(self._job_address, phase, first, end)
