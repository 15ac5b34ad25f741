"""The executor for parameters on a GPU whose state is on the host, where the CPU updates them."""

import contextlib
from collections.abc import Iterator

from oarlock._dtypes import Array
from oarlock._engine import cpu, cpu_driver, cuda_scalars, passes
from oarlock._engine.binding import Binding, Operands
from oarlock._engine.cuda import CudaExecutor
from oarlock._engine.descriptor import Descriptor, Job, Variant
from oarlock._engine.executor import Converter, Executor
from oarlock._engine.offload_windows import Windows
from oarlock._engine.record import Record
from oarlock._engine.schedule import EVERY_RULE, GUARD, TRANSFORM, Schedule, ScheduleEntry
from oarlock._engine.transforms import Batch
from oarlock._kernels.passes.description import Pass
from oarlock._runtime import cuda_launch, devices, overlap


def _device_entries(schedule: Schedule) -> int:
    """Return how many of the first entries the GPU executes: those that measure the gradients."""
    guards = (at + 1 for at, entry in enumerate(schedule.entries) if entry.operation == GUARD)
    return next(guards, 0)


class OffloadExecutor(CudaExecutor):
    """The GPU measures the gradients, and the CPU does the rest. A step ends before it returns."""

    lists_param = True

    def __init__(
        self, records: list[Record], extents: overlap.Extents, convert: Converter, place: str
    ) -> None:
        super().__init__(records, extents, convert, place)
        self._job.run_chunks = cpu_driver.chunk_runner()
        self._windows = Windows(place)
        self._stepping: list[Binding] = []

    def _device_passes(self, variant: Variant) -> dict[int, Pass[passes.Constants]]:
        return {}

    def _choose_kernels(self, index: int, binding: Binding, operands: Operands) -> None:
        cpu.use_host_kernels(binding, measures=False)
        if operands.rows is not None:
            binding.host_rows = devices.move(operands.rows, "cpu")
        super()._choose_kernels(index, binding, operands)

    def _host_entries(self, schedule: Schedule) -> int:
        return 0

    def _compile(self, schedule: Schedule) -> None:
        on_device = _device_entries(schedule)
        cpu_driver.install(schedule, schedule.entries[on_device:])
        if on_device:
            cuda_launch.prepare(cuda_scalars.kernel_of(schedule.rules[0]))

    def _start(self, schedule: Schedule, bindings: list[Binding], batches: list[Batch]) -> None:
        self._stepping = bindings
        if _device_entries(schedule):
            self._arrange(schedule, bindings, [])
            self._upload = self._uploads.next(self._image.size, self._image.device_size)
            self._send()
        else:
            self._hand_over()

    def _hand_over(self) -> None:
        """Let the CPU go on, once the GPU has done its part."""
        devices.fence()()
        for binding in self._stepping:
            if binding.variant.listed_grad:
                binding.descriptor.listed = devices.address(binding.host_rows)

    @contextlib.contextmanager
    def _descriptor_words(
        self, schedule: Schedule, position: int, bindings: list[Binding]
    ) -> Iterator[list[Array]]:
        owner = CudaExecutor if position < _device_entries(schedule) else Executor
        with owner._descriptor_words(self, schedule, position, bindings) as words:
            yield words

    def _fetch_norms(self) -> None:
        measured = self._fetch_image().data
        self._job.joint_norm = Job.from_buffer(measured).joint_norm
        for position, binding in enumerate(self._stepping):
            descriptor = Descriptor.from_buffer(measured, self._image.descriptor_offset(position))
            binding.descriptor.grad_norm = descriptor.grad_norm

    def _run(self, schedule: Schedule, first: int, end: int) -> None:
        on_device = _device_entries(schedule)
        super()._run(schedule, first, min(end, on_device))
        if first < on_device <= end:
            self._fetch_norms()
            self._hand_over()
        for position in range(max(first, on_device), end):
            entry = schedule.entries[position]
            if self._job.skipped:
                return
            if entry.operation < TRANSFORM:
                self._run_in_windows(entry, self._stepping)
            else:
                self._run_on_host(schedule, position, position + 1)

    def _write_inputs(self, schedule: Schedule, position: int, batch: Batch) -> None:
        self._run_in_windows(
            schedule.entries[position], [self._stepping[at] for at in batch.positions]
        )

    def _run_in_windows(self, entry: ScheduleEntry, bindings: list[Binding]) -> None:
        members = [each for each in bindings if entry.rule in (EVERY_RULE, each.descriptor.rule)]
        self._partials = self._windows.run(entry, members)
        self._job.partials = devices.address(self._partials)
