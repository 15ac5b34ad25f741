"""The executor for parameters on a GPU. A step queues work on the current stream and returns."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import SupportsInt

import numpy as np

from oarlock._dtypes import Array
from oarlock._engine import cpu_driver, cuda_gradients, cuda_scalars, passes
from oarlock._engine.binding import Binding, Operands
from oarlock._engine.cuda_gradients import GradientWatch
from oarlock._engine.cuda_image import Image, Launch
from oarlock._engine.descriptor import Job, Variant
from oarlock._engine.executor import Converter, Executor
from oarlock._engine.record import Record, picked
from oarlock._engine.schedule import (
    EVERY_RULE,
    FOLD,
    NORM_PASS,
    TRANSFORM,
    USES_COEFFICIENTS,
    Schedule,
    ScheduleEntry,
)
from oarlock._engine.transforms import Batch
from oarlock._kernels.passes import cuda
from oarlock._kernels.passes.description import Pass
from oarlock._runtime import cuda_launch, devices, overlap, transfers, uploads
from oarlock._runtime.exchange import DeviceWindow
from oarlock._runtime.structs import WORD, word_of

#: The records whose step counts and reports share a block of pinned memory.
_BLOCK = 1024
_SKIPPED = WORD * word_of(Job, "skipped")


@dataclasses.dataclass(frozen=True)
class Skipped:
    """Whether a step was skipped. Reading it waits for the step."""

    flag: Array
    wait: Callable[[], object]

    def __int__(self) -> int:
        self.wait()
        return int(devices.move(self.flag, "cpu").any())

    def __bool__(self) -> bool:
        return bool(int(self))


def _writes_constants(entry: ScheduleEntry) -> bool:
    return entry.operation in USES_COEFFICIENTS


class CudaExecutor(Executor):
    """Each step sends the GPU an `Image`, and the host may run several steps ahead.

    Step counts, skips and reports are in pinned memory, which both sides reach. While the GPU
    executes the entries that write them, the host reads them only after `synchronize`.
    """

    batch_bytes = 2**28

    def __init__(
        self, records: list[Record], extents: overlap.Extents, convert: Converter, place: str
    ) -> None:
        self._watch = GradientWatch(type(records[0].array))
        #: The array that each record was last bound with.
        self._arrays: list[Array | None] = []
        #: Blocks of step counts, and of words that report a result that was not finite.
        self._counters: list[Array] = []
        self._reports: list[Array] = []
        with devices.using(place):
            #: Of steps without and with a scaler.
            self._skips = transfers.pinned(2 * WORD).view(np.int64)
        self._uploads = uploads.Uploads(place)
        self._upload: uploads.Upload
        #: Whether a step that the GPU counts may be under way.
        self._counting = False
        self._image: Image
        #: What the image was made for, or None if a binding has changed since.
        self._image_key: Hashable = None
        self._launches: dict[Hashable, list[Launch]] = {}
        super().__init__(records, extents, convert, place)

    def forget(self, index: int) -> None:
        self._wait_for_counts()
        self._arrays += [None] * (index + 1 - len(self._arrays))
        self._watch.trust(index, None)
        self._image_key = None
        super().forget(index)

    def synchronize(self) -> tuple[int, int]:
        self._uploads.wait()
        self._counting = False
        self._read_reports()
        without_scaler, with_scaler = self._skips.tolist()
        self._skips[:] = 0
        return without_scaler, with_scaler

    def step(
        self,
        chosen: list[int] | None,
        arrays: list[Array],
        gradients: list[object],
        rate: float,
        unscale: float | None,
    ) -> SupportsInt:
        with devices.using(self.place):
            devices.refuse_capture()
            schedule = self._prepare_job(len(arrays), rate, unscale)
            self._job.skips = devices.address(self._skips) + WORD * (unscale is not None)
            addresses = self._watch.addresses(chosen, gradients)
            known = picked(self._arrays, chosen)
            if not all(map(operator.is_, arrays, known)):
                addresses *= list(map(operator.is_, arrays, known))
            listed = 0 if chosen is None else id(chosen)
            operands = {}
            if not cuda_gradients.accept_all(self._job_address, listed, devices.address(addresses)):
                operands = self._bind_rest(chosen, arrays, gradients)
            return self._finish(schedule, chosen, operands, asks=unscale is not None)

    def run_bound(self, binding: Binding, rate: float) -> None:
        with devices.using(self.place):
            devices.refuse_capture()
            self._image_key = None
            self._finish(self._prepare_job(1, rate, None), None, {}, asks=False)

    def _finish(
        self,
        schedule: Schedule,
        chosen: list[int] | None,
        operands: dict[int, Operands],
        *,
        asks: bool,
    ) -> SupportsInt:
        """Execute the schedule. Only a scaler ``asks`` whether the step was skipped."""
        self._read_reports()  # of earlier steps
        try:
            self._execute(schedule, chosen, operands)
            if not asks:
                return 0
            flag = self._upload.device[_SKIPPED : _SKIPPED + WORD].copy()
            return Skipped(flag, devices.fence())
        finally:
            self._uploads.finish()

    def _wait_for_counts(self) -> None:
        if self._counting:
            self._uploads.wait()
            self._counting = False

    def _read_reports(self) -> None:
        for block, reports in enumerate(self._reports):
            (indices,) = reports.nonzero()
            if len(indices):
                reports[indices] = 0
                self.rejected.update((block * _BLOCK + indices).tolist())

    def _bind(self, position: int, index: int, given: object) -> Operands:
        old = self._bindings[index]
        before = old and self._descriptors[index] and (old.variant, old.descriptor.length)
        self._watch.trust(index, None)
        image_key = self._image_key
        self._image_key = None
        gradient = given.array() if type(given) is DeviceWindow else given
        operands = super()._bind(position, index, gradient)
        (binding,) = self._bound([index])
        if before == (binding.variant, binding.descriptor.length):
            self._image_key = image_key
        return operands

    def _new_binding(self, index: int) -> Binding:
        block, offset = divmod(index, _BLOCK)
        while len(self._counters) <= block:
            memory = transfers.pinned(2 * WORD * _BLOCK)
            self._counters.append(memory[: WORD * _BLOCK].view(np.float64))
            self._reports.append(memory[WORD * _BLOCK :].view(np.int64))
        state = self._records[index].state
        counter = self._counters[block][offset, ...]
        counter[...] = state.counter
        state.counter = counter
        binding = super()._new_binding(index)
        binding.descriptor.report = devices.address(self._reports[block]) + WORD * offset
        return binding

    def _device_passes(self, variant: Variant) -> dict[int, Pass[passes.Constants]]:
        """Return the passes that the GPU runs, by their numbers, but for the gradient's norm."""
        return passes.passes_of(variant, cuda.COLUMNS)

    def _choose_kernels(self, index: int, binding: Binding, operands: Operands) -> None:
        variant = binding.variant
        for work in self._device_passes(variant).values():
            cuda_launch.prepare(cuda.kernel_of(work))
        if self._measures:
            cuda_launch.prepare(cuda.kernel_of(passes.norm_pass(variant.grad, variant.listed_grad)))
        self._arrays[index] = binding.record.array
        if operands.rows is None and operands.param is binding.record.array:
            self._watch.trust(index, operands.grad)

    def _host_entries(self, schedule: Schedule) -> int:
        """Return how many of the first entries the host executes, which saves their launches."""
        return len(schedule.rules) if schedule.is_plain else 0

    def _compile(self, schedule: Schedule) -> None:
        if on_host := self._host_entries(schedule):
            cpu_driver.install(schedule, schedule.entries[:on_host])
        else:
            for rule in schedule.rules:
                cuda_launch.prepare(cuda_scalars.kernel_of(rule))

    def _passes(
        self, entry: ScheduleEntry, bindings: list[Binding], positions: range | tuple[int, ...]
    ) -> Iterator[tuple[int, Pass[passes.Constants]]]:
        """Yield the position of each task that an entry is for, and its form of the pass."""
        for position in positions:
            binding = bindings[position]
            variant = binding.variant
            if entry.number == NORM_PASS:
                yield position, passes.norm_pass(variant.grad, variant.listed_grad)  # type: ignore[misc]
            elif entry.rule in (EVERY_RULE, binding.descriptor.rule):
                work = self._device_passes(variant).get(entry.number)
                if work is not None:
                    yield position, work

    def _arrange(self, schedule: Schedule, bindings: list[Binding], batches: list[Batch]) -> None:
        """Make the image and the launches of a step, unless those of the last will do."""
        members = tuple((batch.rule, batch.number, batch.positions) for batch in batches)
        key = schedule, self._tasks[: len(bindings)].tobytes(), members
        if key == self._image_key:
            return
        self._image_key = None
        self._image = image = Image(schedule, list(bindings))
        self._launches = {}
        for position, entry in enumerate(schedule.entries):
            if entry.operation < TRANSFORM:
                every = range(len(bindings))
                self._launches[position] = image.launches(self._passes(entry, bindings, every))
            elif entry.operation == TRANSFORM:
                for rule, number, positions in members:
                    if (rule, number) == (entry.rule, entry.number):
                        launches = image.launches(self._passes(entry, bindings, positions))
                        self._launches[position, positions] = launches
        self._image_key = key

    def _start(self, schedule: Schedule, bindings: list[Binding], batches: list[Batch]) -> None:
        self._arrange(schedule, bindings, batches)
        self._upload = self._uploads.next(self._image.size, self._image.device_size)
        if on_host := self._host_entries(schedule):
            self._wait_for_counts()
            self._run_on_host(schedule, 0, on_host)
        else:
            self._counting = True
        self._send()

    def _send(self) -> None:
        self._image.write(self._job_address, self._upload)
        self._upload.send(self._image.size)

    def _fetch_image(self) -> Array:
        """Wait for the GPU, and return a copy of its image. Note if it has skipped the step."""
        image = devices.move(self._upload.device[: self._image.size], "cpu")
        self._job.skipped = Job.from_buffer(image.data).skipped
        return image

    @contextlib.contextmanager
    def _descriptor_words(
        self, schedule: Schedule, position: int, bindings: list[Binding]
    ) -> Iterator[list[Array]]:
        image = self._fetch_image()
        words = image.view(np.int64)
        starts = [self._image.descriptor_offset(at) // WORD for at in range(len(bindings))]
        pairs = zip(starts, bindings, strict=True)
        yield [words[start : start + binding.layout.size] for start, binding in pairs]
        self._upload.device[: len(image)] = devices.move(image, self.place)

    def _launch(self, launches: list[Launch]) -> None:
        job = devices.address(self._upload.device)
        for kernel, blocks, listing, count in launches:
            cuda_launch.launch(kernel, blocks, (cuda.THREADS,), job, job + listing, count)

    def _launch_scalars(
        self, schedule: Schedule, combining: int | None, constants: int | None
    ) -> None:
        """Launch the entries at one or two positions: one that combines, one for coefficients."""
        job = devices.address(self._upload.device)
        addresses = [
            0 if at is None else job + self._image.entry_offset(at) for at in (combining, constants)
        ]
        folds = combining is not None and schedule.entries[combining].operation == FOLD
        rule = schedule.rules[0 if constants is None else schedule.entries[constants].rule]
        blocks = self._job.count if folds else 1
        cuda_launch.launch(cuda_scalars.kernel_of(rule), blocks, (cuda.THREADS,), job, *addresses)

    def _run(self, schedule: Schedule, first: int, end: int) -> None:
        position = max(first, self._host_entries(schedule))
        while position < end:
            entry = schedule.entries[position]
            if entry.operation < TRANSFORM:
                self._launch(self._launches[position])
            elif _writes_constants(entry):
                self._launch_scalars(schedule, None, position)
            elif position + 1 < end and _writes_constants(schedule.entries[position + 1]):
                self._launch_scalars(schedule, position, position + 1)
                position += 1
            else:
                self._launch_scalars(schedule, position, None)
            position += 1

    def _write_inputs(self, schedule: Schedule, position: int, batch: Batch) -> None:
        self._launch(self._launches[position, batch.positions])
