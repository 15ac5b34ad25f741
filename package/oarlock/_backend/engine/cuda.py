"""The plan for parameters on a GPU. A step queues its work on the current stream and returns."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsInt

import numpy as np

from oarlock._backend import devices
from oarlock._backend.engine import cuda_kernels, element, interrupts, layout
from oarlock._backend.engine.cuda_threads import TABLE
from oarlock._backend.engine.description import Entry, Rule, Variant
from oarlock._backend.engine.element import Pass
from oarlock._backend.engine.plan import Cleaner, Outdated, Plan
from oarlock._backend.engine.state import allocate, order_of
from oarlock._backend.engine.table import ROW
from oarlock._dtypes import COMPUTE, float64

Stage = Callable[[Variant], Pass]
_EMPTY = 16  # stands for the address of an empty gradient, which may be 0


def norm_stage(variant: Variant) -> Pass:
    """Return the pass that measures the gradient of a variant."""
    return element.norm_pass(variant.grad)


_STAGES: tuple[Stage, ...] = norm_stage, element.direction_pass, element.update_pass


def sweeps(stage: Stage, rule: Rule) -> bool:
    """Say whether a rule's rows join a pass over all rows. Transformed ones go one at a time."""
    plain = rule.direction is None and stage is element.update_pass
    return stage is norm_stage or plain or rule.reduces


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether a step was skipped. Reading it waits for the step."""

    job: Any
    wait: Callable[[], object]

    def __int__(self) -> int:
        self.wait()
        return int(devices.move(self.job[:TABLE], "cpu").any())

    def __bool__(self) -> bool:
        return bool(int(self))


class Sources(NamedTuple):
    """The dense arrays that stand for a row during one step, with its rows if it is lazy."""

    param: Any
    grad: Any
    rows: Any


def _look(array: Any) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype, array.device


def _is_usable(array: Any) -> bool:
    return array.flags.c_contiguous and not devices.address(array) % array.itemsize


def coalesce(rows: Any, values: Any) -> tuple[Any, Any]:
    """Return the distinct rows in order, and the sum of each one's values in the order given."""
    xp, place, real = devices.namespace(values), devices.place_of(values), COMPUTE[values.dtype]
    values = values.astype(real, order="C")
    order = xp.argsort(rows, kind="stable")
    unique, starts = xp.unique(rows[order], return_index=True) if len(rows) else (rows, rows)
    bounds = xp.concatenate([starts, xp.full(1, len(rows), np.int64)])
    sums = devices.empty((len(unique), *values.shape[1:]), real, place)
    if sums.size:
        threads, width = cuda_kernels.GEOMETRY.threads, sums.size // len(sums)
        sources = map(devices.address, (values, order, bounds))
        arguments = devices.address(sums), sums.size, width, *sources
        devices.launch(cuda_kernels.sum_kernel(real), -(-sums.size // threads), threads, *arguments)
    return unique, sums


class CudaPlan(Plan):
    """Each step uploads a copy of the table, so the host never waits for an earlier one.

    While steps may be skipped, only the GPU knows how many were taken, until `settle`.
    """

    def __init__(self, entries: list[Entry]) -> None:
        super().__init__(entries)
        count, self._rules = len(entries), list(dict.fromkeys(entry.rule for entry in entries))
        self.table["settle"] = [self._rules.index(entry.rule) for entry in entries]
        self._transformed = [index for index, entry in enumerate(entries) if entry.transform]
        self._place = self._state_place = devices.place_of(entries[0].array)
        self._job = np.zeros(TABLE + self.table.nbytes + 16 * count, np.uint8)
        table = self._job[TABLE : TABLE + self.table.nbytes].view(ROW)
        table[:], self.table = self.table, table
        self._listing = self._job[TABLE + table.nbytes :].view(np.int64).reshape(count, 2)
        self._orders = [order_of(entry) for entry in entries]
        self._arrays = [entry.array for entry in entries]
        self._param_looks = [(_look(array), devices.address(array)) for array in self._arrays]
        #: What a gradient must look like to be used as the last one was, with no more checks.
        self._grad_looks: list[Any] = [None] * count
        self._variants: dict[Variant, int] = {}
        self._kinds, self._sizes = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._arrangement: Any = None
        self._launches: dict[Stage, list[list[Any]]] = {}
        alone = any(entry.limits.norm < math.inf and not entry.limits.joint for entry in entries)
        self._clip_blocks = 1 + count * alone
        chunks = int((-(-table["length"] // cuda_kernels.GEOMETRY.chunk)).sum())
        self._partials = devices.empty((chunks, 2), float64, self._place)
        #: On the GPU, the step of each row, then the skips without and with a scaler.
        self._counts: Any = None
        self._wait: Callable[[], object] = lambda: None
        self._skips = np.zeros(2, np.int64)

    def step(
        self,
        arrays: list[Any],
        gradients: list[Any],
        clean: Cleaner,
        rate: float,
        unscale: float | None,
    ) -> SupportsInt:
        guarded = self.guarded or unscale is not None
        with devices.using(self._place):
            sources = self._bind(arrays, gradients, clean)
            self._arrange(guarded)
            scratch = self._scratch()
            with interrupts.deferred():
                if not guarded:
                    self._fetch_counts()
                    self._settle_on_host(len(self.entries), rate, counts=True)
                job = self._guard(rate, unscale) if guarded else None
                self._update(job, sources, scratch, rate)
                for index, source in sources.items():
                    target = self._arrays[index].transpose(self._orders[index])
                    if devices.address(source.param) != devices.address(target):
                        target[...] = source.param
                if not guarded:
                    return 0
                self._wait = devices.fence()
                return Verdict(job, self._wait)

    def _settle_on_host(self, count: int, rate: float, *, counts: bool) -> None:
        for number, rule in enumerate(self._rules):
            cuda_kernels.host_settler(rule)(self.table.ctypes.data, number, count, rate, counts)

    def _fetch_counts(self) -> None:
        if self._counts is not None:
            self._wait()
            counts, self._counts = devices.move(self._counts, "cpu"), None
            self.table["step"] = counts[:-2]
            self._skips += counts[-2:]

    def settle(self) -> None:
        self._fetch_counts()
        super().settle()

    def take_skips(self) -> tuple[int, int]:
        (unexpected, expected), self._skips[:] = self._skips.tolist(), 0
        return unexpected, expected

    def _bind(self, arrays: list[Any], gradients: list[Any], clean: Cleaner) -> dict[int, Sources]:
        """Check everything and point the rows at it. The result keeps any copies alive."""
        kind, address_of = type(self._arrays[0]), devices.address
        found, stale = [0] * len(gradients), []
        rows = zip(gradients, arrays, self._arrays, self._grad_looks, strict=True)
        for index, (gradient, array, known, look) in enumerate(rows):
            if gradient is None:
                continue
            if array is not known:
                same = type(array) is kind and (_look(array), address_of(array))
                if same != self._param_looks[index]:
                    raise Outdated
                self._arrays[index] = self.entries[index].array = array
            if type(gradient) is kind and _look(gradient) == look:
                found[index] = address_of(gradient)
            else:
                stale.append(index)
        table, starts = self.table, np.array(found, np.int64)
        if not np.array_equal(starts, table["grad"]):
            stale += self._suspects(starts)
            starts[stale] = 0
            table["grad"] = starts
        return {index: self._bind_row(index, clean(index, gradients[index])) for index in stale}

    def _suspects(self, starts: Any) -> list[int]:
        """Return the rows whose dense gradient is misaligned or may lie in a parameter."""
        live = np.flatnonzero(starts)
        low, size = starts[live], self.table["grad_bytes"][live]
        before = self.extents[:, 0].searchsorted(low + self._sizes[live] * size)
        touching = (before > 0) & (self.extents[before - 1, 1] > low)
        suspects: list[int] = live[touching | (low % size > 0)].tolist()
        return suspects

    def _bind_row(self, index: int, gradient: Any) -> Sources:
        entry, row, order = self.entries[index], self.table[index], self._orders[index]
        self._grad_looks[index] = rows = None
        if not row["grad_bytes"]:
            self.attach_state(index, self._state_place)
        direct = hasattr(gradient, "strides")
        if not direct:
            rows, gradient = coalesce(gradient.rows, gradient.values)
        if not direct and not entry.lazy:
            dense = allocate(entry.array.shape, gradient.dtype, order, self._place)
            dense[rows] = gradient
            rows, gradient = None, dense
        param, grad = entry.array.transpose(order), gradient.transpose(order)
        if not _is_usable(param):
            param, direct = param.copy(), False
        if not _is_usable(grad) or self.touches_parameters(grad):
            grad, direct = grad.copy(), False
        variant = self.variant(index, grad.dtype)
        self._kinds[index] = self._variants.setdefault(variant, len(self._variants))
        self._sizes[index] = grad.size
        row["param"], row["grad"] = devices.address(param), devices.address(grad) or _EMPTY
        row["grad_bytes"], row["rows"], row["width"] = grad.itemsize, 0, 0
        if rows is not None:
            row["rows"], row["width"] = devices.address(rows), math.prod(grad.shape[1:])
        if direct and grad.size:
            self._grad_looks[index] = _look(gradient)
        return Sources(param, grad, rows)

    def _arrange(self, guarded: bool) -> None:
        """Number the chunks, variant by variant, and compile all that the step will run."""
        table = self.table
        work = np.where(table["grad"] != 0, self._sizes, 0)
        arrangement = guarded, work.tobytes(), self._kinds.tobytes()
        if arrangement == self._arrangement:
            return
        self._arrangement = None
        chunks, order = -(-work // cuda_kernels.GEOMETRY.chunk), self._kinds.argsort(kind="stable")
        self._listing[:, 0], self._listing[:, 1] = chunks[order].cumsum(), order
        table["work"], table["end_chunk"][order] = work, self._listing[:, 0]
        table["first_chunk"] = table["end_chunk"] - chunks
        totals = [int(chunks[self._kinds == kind].sum()) for kind in self._variants.values()]
        spans = zip(self._variants, totals, itertools.accumulate(totals), strict=True)
        self._launches = {stage: [] for stage in _STAGES}
        for (variant, total, end), stage in itertools.product(spans, _STAGES):
            wanted = {norm_stage: guarded, element.direction_pass: variant.rule.direction}
            if total and wanted.get(stage, True):
                kernel, launches = self._kernel(stage, variant), self._launches[stage]
                if launches and launches[-1][0] is kernel and launches[-1][2] == end - total:
                    launches[-1][2] = end
                elif sweeps(stage, variant.rule):
                    launches.append([kernel, end - total, end])
        self._settle_on_host(0, 0.0, counts=False)
        for rule in self._rules if guarded else ():
            cuda_kernels.clip_kernel(rule)
        self._arrangement = arrangement

    def _kernel(self, stage: Stage, variant: Variant) -> Any:
        if stage is norm_stage:
            return cuda_kernels.norm_kernel(variant.grad)
        return cuda_kernels.pass_kernel(stage(variant))

    def _scratch(self) -> Any:
        """Return the memory in which the directions are transformed, one after another."""
        if not self._transformed:
            return None
        arrays = [self._arrays[index] for index in self._transformed]
        size = max(array.size * COMPUTE[array.dtype].itemsize for array in arrays)
        scratch = allocate([size], np.dtype(np.uint8), [0], self._state_place)
        self.table["direction"] = devices.address(scratch)
        return scratch

    def _upload(self) -> Any:
        # CuPy stages this through pinned memory of its own, and does not wait.
        return devices.move(self._job, self._place)

    def _launch(self, kernel: Any, blocks: int, job: Any, *arguments: Any) -> None:
        threads = cuda_kernels.GEOMETRY.threads
        devices.launch(kernel, blocks, threads, devices.address(job), *arguments)

    def _sweep(self, stage: Stage, job: Any, only: int | None = None) -> None:
        """Run one pass on the GPU, over all rows or only one."""
        count, partials = len(self.entries), devices.address(self._partials)
        launches = self._launches[stage]
        if only is not None:
            kernel = self._kernel(stage, list(self._variants)[self._kinds[only]])
            launches = [[kernel, *self.table[["first_chunk", "end_chunk"]][only].item()]]
        for kernel, first, end in launches:
            self._launch(kernel, end - first, job, count, first, partials)

    def _guard(self, rate: float, unscale: float | None) -> Any:
        """Upload the job, and let the GPU decide on the step and write its constants."""
        if self._counts is None:
            self._counts = devices.move(np.append(self.table["step"], (0, 0)), self._place)
        job, count, steps = self._upload(), len(self.entries), devices.address(self._counts)
        self._sweep(norm_stage, job)
        chunks, tally = int(self._listing[-1, 0]), steps + 8 * (count + (unscale is not None))
        for number, rule in enumerate(self._rules):
            self._launch(
                cuda_kernels.clip_kernel(rule),
                self._clip_blocks,
                *(job, number, count, chunks, devices.address(self._partials), steps, tally),
                *(rate, 1.0 if unscale is None else unscale),
            )
        return job

    def _update(self, job: Any, sources: dict[int, Sources], scratch: Any, rate: float) -> None:
        """Apply the rules. ``job`` is None if the constants are in the host's table."""
        job, partials = self._upload() if job is None else job, devices.address(self._partials)
        self._sweep(element.direction_pass, job)
        for number, rule in enumerate(self._rules):
            if rule.reduces:
                adapt = cuda_kernels.adapt_kernel(rule)
                self._launch(adapt, len(self.entries), job, number, partials, rate)
        self._sweep(element.update_pass, job)
        self._transform(scratch, lambda stage, index: self._sweep(stage, job, index))

    def _transform(self, scratch: Any, sweep: Callable[[Stage, int], object]) -> None:
        """Update the rows whose direction is transformed whole, one at a time."""
        for index in filter(self.table["work"].__getitem__, self._transformed):
            entry, order = self.entries[index], self._orders[index]
            assert entry.transform is not None
            real, stored = COMPUTE[entry.array.dtype], entry.array.transpose(order).shape
            direction = scratch[: entry.array.size * real.itemsize].view(real).reshape(stored)
            direction = direction.transpose(layout.inverse(order))
            sweep(element.direction_pass, index)
            result = entry.transform(devices.move(direction, self._place).copy())
            direction[...] = devices.move(result, self._state_place)
            sweep(element.update_pass, index)
