"""The plan for parameters on a GPU. A step queues its work on the current stream and returns."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsInt

import numpy as np

from oarlock._dtypes import float64
from oarlock._engine import cuda_gradients, cuda_kernels, element
from oarlock._engine.cuda_gradients import GradientWatch, signature_of
from oarlock._engine.cuda_threads import TABLE
from oarlock._engine.description import Entry, Rule, Variant
from oarlock._engine.element import Pass
from oarlock._engine.plan import Cleaner, Outdated, Plan
from oarlock._engine.state import allocate, order_of
from oarlock._engine.table import ROW
from oarlock._engine.transforms import Transforms, batch_key, direction_bytes
from oarlock._kernels import cuda_rows
from oarlock._runtime import cuda_launch, devices, signals, transfers
from oarlock._runtime.exchange import DeviceWindow

Stage = Callable[[Variant], Pass]
#: The most bytes of directions that are transformed in one call, unless a single one is larger.
BATCH_BYTES = 2**28
_EMPTY = 16  # stands for the address of an empty gradient, which may be 0


def norm_stage(variant: Variant) -> Pass:
    """Return the pass that measures the gradient of a variant."""
    return element.norm_pass(variant.grad)


_STAGES: tuple[Stage, ...] = norm_stage, element.direction_pass, element.update_pass


def sweeps(stage: Stage, rule: Rule) -> bool:
    """Say whether a rule's rows join a pass over all rows. Transformed ones go in batches."""
    plain = rule.direction is None and stage is element.update_pass
    return stage is norm_stage or plain or rule.reduces


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether a step was skipped. Reading it waits for the step."""

    flag: Any
    wait: Callable[[], object]

    def __int__(self) -> int:
        self.wait()
        return int(devices.move(self.flag, "cpu").any())

    def __bool__(self) -> bool:
        return bool(int(self))


class Sources(NamedTuple):
    """The dense arrays that stand for a row during one step, with its rows if it is lazy."""

    param: Any
    grad: Any
    rows: Any


@dataclasses.dataclass
class Launch:
    """A kernel, and the range of chunks that it runs on."""

    kernel: Any
    first: int
    end: int


def _is_usable(array: Any) -> bool:
    return array.flags.c_contiguous and not devices.address(array) % array.itemsize


class CudaPlan(Plan):
    """Each step uploads the table, and the host may run several steps ahead of the GPU.

    While a step may be skipped, or a tensor held back, only the GPU knows how many steps were
    taken, until `settle`.
    """

    def __init__(self, entries: list[Entry]) -> None:
        super().__init__(entries)
        count = len(entries)
        self._rules = list(dict.fromkeys(entry.rule for entry in entries))
        self.table["settle"] = [self._rules.index(entry.rule) for entry in entries]
        self._place = self._state_place = devices.place_of(entries[0].array)
        self._job = np.zeros(TABLE + self.table.nbytes + 16 * count, np.uint8)
        with devices.using(self._place):
            self._uploads = transfers.Mirror(self._job, self._place)
            # Kernels write their reports to the host, which can then read them with no wait.
            self.report_to(transfers.pinned(8 * count).view(np.int64))
        table = self._job[TABLE : TABLE + self.table.nbytes].view(ROW)
        table[:] = self.table
        self.table = table
        self._table_address = devices.address(table)
        self._extents_span = devices.address(self.extents), len(self.extents)
        self._listing = self._job[TABLE + table.nbytes :].view(np.int64).reshape(count, 2)
        self._orders = [order_of(entry) for entry in entries]
        self._arrays = [entry.array for entry in entries]
        self._signatures = [(signature_of(array), array.data.ptr) for array in self._arrays]
        self._watch = GradientWatch(type(self._arrays[0]), count)
        self._variants: dict[Variant, int] = {}
        self._kinds = np.zeros(count, np.int64)
        self._sizes = np.zeros(count, np.int64)
        keys: dict[Any, int] = {}
        self._batch_keys = np.array([keys.setdefault(batch_key(e), len(keys)) for e in entries])
        self._batches: list[list[int]] = []
        self._arrangement: Any = None
        self._may_rearrange = True
        self._launches: dict[Stage, list[Launch]] = {}
        self._whole_tensor = any(rule.direction for rule in self._rules)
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
            devices.refuse_capture()
            self._check_parameters(arrays)
            sources = self._bind(gradients, clean)
            self._arrange(guarded)
            with signals.deferred():
                self.read_reports()  # of earlier steps
                job = self._run(sources, rate, guarded, unscale)
                for index, source in sources.items():
                    target = self._arrays[index].transpose(self._orders[index])
                    if devices.address(source.param) != devices.address(target):
                        target[...] = source.param
                # Only a scaler asks, and by then the next step may have overwritten the job.
                skipped = None if unscale is None else job[:TABLE].copy()
                self._wait = devices.fence()
        return 0 if skipped is None else Verdict(skipped, self._wait)

    def _run(
        self, sources: dict[int, Sources], rate: float, guarded: bool, unscale: float | None
    ) -> Any:
        """Count the step and update, or raise with nothing changed. Return the job on the GPU."""
        if not (guarded or self._whole_tensor):
            self._fetch_counts()
            self._settle_on_host(len(self.entries), rate, counts=True)
            self._update(None, sources, None, rate)
            return None
        if self._counts is None:
            self._counts = devices.move(np.append(self.table["step"], (0, 0)), self._place)
            self.table["counter"] = devices.address(self._counts) + 8 * np.arange(len(self.table))
        transforms = before = None
        if self._batches:
            transforms = Transforms(self.entries, self.table, self._batches, self._state_place)
            before = self._counts.copy()
        job = self._decide(rate, guarded, unscale)
        try:
            self._update(job, sources, transforms, rate)
        except BaseException:
            if before is not None:
                self._counts[...] = before
            raise
        return job

    def _settle_on_host(self, count: int, rate: float, *, counts: bool) -> None:
        for number, rule in enumerate(self._rules):
            cuda_kernels.host_settler(rule)(self._table_address, number, count, rate, counts)

    def _fetch_counts(self) -> None:
        if self._counts is not None:
            self._wait()
            counts, self._counts = devices.move(self._counts, "cpu"), None
            self.table["step"] = counts[:-2]
            self._skips += counts[-2:]

    def settle(self) -> None:
        self._wait()
        self._fetch_counts()
        self.read_reports()
        super().settle()

    def take_skips(self) -> tuple[int, int]:
        (unexpected, expected), self._skips[:] = self._skips.tolist(), 0
        return unexpected, expected

    def _check_parameters(self, arrays: list[Any]) -> None:
        """Take any new array that is a view of the same memory; raise `Outdated` for any other."""
        if all(map(operator.is_, arrays, self._arrays)):
            return
        kind = type(self._arrays[0])
        for index, (array, known) in enumerate(zip(arrays, self._signatures, strict=True)):
            if type(array) is not kind or (signature_of(array), array.data.ptr) != known:
                raise Outdated
            self._arrays[index] = self.entries[index].array = array

    def _bind(self, gradients: list[Any], clean: Cleaner) -> dict[int, Sources]:
        """Check the gradients and point the rows at them. The result keeps any copies alive."""
        addresses = self._watch.addresses(gradients)
        found = cuda_gradients.point_rows(
            self._table_address, len(addresses), devices.address(addresses), *self._extents_span
        )
        if not found:
            return {}
        self._may_rearrange = True
        sources = {}
        for index in np.flatnonzero(addresses == cuda_gradients.STALE).tolist():
            given = gradients[index]
            gradient = given.array() if type(given) is DeviceWindow else given
            sources[index] = self._bind_row(index, clean(index, gradient))
        return sources

    def _bind_row(self, index: int, gradient: Any) -> Sources:
        entry, row, order = self.entries[index], self.table[index], self._orders[index]
        self._watch.trust(index, None)
        if not row["grad_bytes"]:
            self.attach_state(index, self._state_place)
        rows, direct = None, hasattr(gradient, "strides")
        if not direct:
            rows, gradient = cuda_rows.coalesce(gradient.rows, gradient.values)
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
            self._watch.trust(index, gradient)
        return Sources(param, grad, rows)

    def _arrange(self, guarded: bool) -> None:
        """Number the chunks, variant by variant, and compile all that the step will run."""
        if not self._may_rearrange and self._arrangement and self._arrangement[0] == guarded:
            return
        self._may_rearrange = False
        table = self.table
        work = np.where(table["grad"] != 0, self._sizes, 0)
        arrangement = guarded, work.tobytes(), self._kinds.tobytes()
        if arrangement == self._arrangement:
            return
        self._arrangement = None
        chunks = -(-work // cuda_kernels.GEOMETRY.chunk)
        order = np.lexsort((self._batch_keys, self._kinds))
        self._listing[:, 0], self._listing[:, 1] = chunks[order].cumsum(), order
        table["work"], table["end_chunk"][order] = work, self._listing[:, 0]
        table["first_chunk"] = table["end_chunk"] - chunks
        self._batches = self._batched(order[work[order] > 0].tolist())
        totals = [int(chunks[self._kinds == kind].sum()) for kind in self._variants.values()]
        spans = zip(self._variants, totals, itertools.accumulate(totals), strict=True)
        self._launches = {stage: [] for stage in _STAGES}
        for (variant, total, end), stage in itertools.product(spans, _STAGES):
            wanted = {norm_stage: guarded, element.direction_pass: variant.rule.direction}
            if total and wanted.get(stage, True):
                kernel, launches = self._kernel(stage, variant), self._launches[stage]
                if launches and launches[-1].kernel is kernel and launches[-1].end == end - total:
                    launches[-1].end = end
                elif sweeps(stage, variant.rule):
                    launches.append(Launch(kernel, end - total, end))
        self._settle_on_host(0, 0.0, counts=False)
        for rule in self._rules:
            if guarded or self._whole_tensor:
                cuda_launch.prepare(cuda_kernels.clip_kernel(rule))
            if rule.reduces and self._state_place != "cpu":
                cuda_launch.prepare(cuda_kernels.adapt_kernel(rule))
        self._arrangement = arrangement

    def _batched(self, rows: list[int]) -> list[list[int]]:
        """Cut the transformed rows, in the order of their chunks, into batches of like ones."""
        batches = []
        rows = [index for index in rows if self.entries[index].transform]
        for _, alike in itertools.groupby(rows, lambda i: (self._kinds[i], self._batch_keys[i])):
            run = list(alike)
            most = max(1, BATCH_BYTES // direction_bytes(self.entries[run[0]]))
            batches += [run[start : start + most] for start in range(0, len(run), most)]
        return batches

    def _kernel(self, stage: Stage, variant: Variant) -> Any:
        if stage is norm_stage:
            kernel = cuda_kernels.norm_kernel(variant.grad)
        else:
            kernel = cuda_kernels.pass_kernel(stage(variant))
        cuda_launch.prepare(kernel)
        return kernel

    def _launch(self, kernel: Any, blocks: int, job: Any, *arguments: Any) -> None:
        threads = (cuda_kernels.GEOMETRY.threads,)
        cuda_launch.launch(kernel, blocks, threads, devices.address(job), *arguments)

    def _sweep(self, stage: Stage, job: Any, batch: list[int] | None = None) -> None:
        """Run one pass on the GPU, over all rows or one batch."""
        count, partials = len(self.entries), devices.address(self._partials)
        launches = self._launches[stage]
        if batch is not None:
            kernel = self._kernel(stage, list(self._variants)[self._kinds[batch[0]]])
            first, end = self.table["first_chunk"][batch[0]], self.table["end_chunk"][batch[-1]]
            launches = [Launch(kernel, int(first), int(end))]
        for each in launches:
            self._launch(each.kernel, each.end - each.first, job, count, each.first, partials)

    def _decide(self, rate: float, guarded: bool, unscale: float | None) -> Any:
        """Upload the job, and let the GPU decide on the step, count it and write its constants."""
        job, count, steps = (
            self._uploads.refreshed(),
            len(self.entries),
            devices.address(self._counts),
        )
        self._sweep(norm_stage, job)
        chunks = int(self._listing[-1, 0]) if guarded else 0
        tally = steps + 8 * (count + (unscale is not None))
        for number, rule in enumerate(self._rules):
            self._launch(
                cuda_kernels.clip_kernel(rule),
                self._clip_blocks,
                *(job, number, count, chunks, devices.address(self._partials), steps, tally),
                *(rate, 1.0 if unscale is None else unscale),
            )
        return job

    def _update(
        self, job: Any, sources: dict[int, Sources], transforms: Transforms | None, rate: float
    ) -> None:
        """Apply the rules. ``job`` is None if the constants are in the host's table."""
        job, partials = (
            self._uploads.refreshed() if job is None else job,
            devices.address(self._partials),
        )
        self._sweep(element.direction_pass, job)
        for number, rule in enumerate(self._rules):
            if rule.reduces:
                adapt = cuda_kernels.adapt_kernel(rule)
                self._launch(adapt, len(self.entries), job, number, partials, rate)
        if transforms:
            transforms.compute(lambda batch: self._sweep(element.direction_pass, job, batch))
        self._sweep(element.update_pass, job)
        if transforms:
            transforms.apply(lambda batch: self._sweep(element.update_pass, job, batch))
