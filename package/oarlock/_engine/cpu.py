"""The executor for parameters in host memory."""

import ctypes
import functools

import numpy as np

from oarlock._dtypes import Array
from oarlock._engine import cpu_driver, passes
from oarlock._engine.binding import Binding, Operands
from oarlock._engine.cpu_driver import REJECTED, UNBOUND
from oarlock._engine.descriptor import Variant
from oarlock._engine.executor import Converter, Executor
from oarlock._engine.record import Record
from oarlock._engine.schedule import NORM_PASS, VALUES, Schedule, pass_number
from oarlock._engine.transforms import Batch
from oarlock._kernels.passes import cpu
from oarlock._kernels.passes.description import Each
from oarlock._runtime import devices, layout, lazy, objects, overlap, pool
from oarlock._runtime.compiler import blaming


@functools.cache
def kernels_of(variant: Variant, measures: bool) -> Array:
    """Compile the passes of a variant, and return the address of each by its number."""
    addresses = np.zeros(pass_number(len(variant.rule.stages), VALUES), np.int64)
    with blaming("the optimizer's rule"):
        for number, work in passes.passes_of(variant, cpu.COLUMNS).items():
            addresses[number] = cpu.kernel_of(work).address
    if measures:
        norm = passes.norm_pass(variant.grad, variant.listed_grad)
        addresses[NORM_PASS] = cpu.kernel_of(norm).address
    return addresses


def use_host_kernels(binding: Binding, *, measures: bool) -> None:
    """Point a descriptor at the CPU's kernels for its variant."""
    descriptor = binding.descriptor
    kernels = kernels_of(binding.variant, measures)
    descriptor.kernels = devices.address(kernels)
    if binding.axis_stages:
        items = binding.items = np.zeros_like(kernels)
        for number, work in passes.passes_of(binding.variant, cpu.COLUMNS).items():
            items[number] = work.items(descriptor) if isinstance(work, Each) else 0
        descriptor.items = devices.address(items)


class CpuExecutor(Executor):
    """A gradient is bound in Python once. Later ones of the same form are bound in native code."""

    gathers = True
    batch_bytes = 2**19  # which stay in the cache

    def __init__(
        self, records: list[Record], extents: overlap.Extents, convert: Converter, place: str
    ) -> None:
        self._sizes: dict[int, int] = {}
        self._elements = 0
        self._partials: Array = np.empty(0)
        super().__init__(records, extents, convert, place)
        self._job.run_chunks = cpu_driver.chunk_runner()

    def forget(self, index: int) -> None:
        super().forget(index)
        size = self._records[index].array.size
        self._elements += size - self._sizes.get(index, 0)
        self._sizes[index] = size

    def step(
        self,
        chosen: list[int] | None,
        arrays: list[Array],
        gradients: list[object],
        rate: float,
        unscale: float | None,
    ) -> int:
        schedule = self._prepare_job(len(arrays), rate, unscale)
        job = self._job_address
        start = schedule.start
        if self._elements >= cpu.PARALLEL:
            self._job.queue = self.team or pool.work_queue().address
        if schedule.partials:
            self._reserve_partials(schedule)
        end = start if schedule.calls_python else schedule.end
        listed = 0 if chosen is None else id(chosen)
        outcome = cpu_driver.step(job, start, end, listed, id(arrays), id(gradients))
        if outcome == UNBOUND or schedule.calls_python:
            operands = self._bind_rest(chosen, arrays, gradients)
            copied = any(each.param is not self._records[i].array for i, each in operands.items())
            if copied or schedule.calls_python:
                self._execute(schedule, chosen, operands)
                start = schedule.end
            outcome = cpu_driver.step(job, start, schedule.end, 0, 0, 0)
        if outcome == REJECTED:
            self._collect_rejected(chosen)
        return self._job.skipped

    def run_bound(self, binding: Binding, rate: float) -> None:
        schedule = self._prepare_job(1, rate, None)
        if binding.descriptor.length >= cpu.PARALLEL:
            self._job.queue = pool.work_queue().address
        if cpu_driver.step(self._job_address, schedule.start, schedule.end, 0, 0, 0) == REJECTED:
            self._collect_rejected([0])

    def _reserve_partials(self, schedule: Schedule) -> None:
        chunks = self._elements // cpu.CHUNK + len(self._sizes)
        if len(self._partials) < chunks * schedule.partials:
            self._partials = np.empty(chunks * schedule.partials)
            self._job.partials = devices.address(self._partials)

    def _choose_kernels(self, index: int, binding: Binding, operands: Operands) -> None:
        descriptor = binding.descriptor
        param, grad, rows, is_lazy = operands
        use_host_kernels(binding, measures=self._measures)

        descriptor.gather = 0
        if not is_lazy:
            param_strides = layout.strides_of(param, binding.order)
            grad_strides = layout.strides_of(grad, binding.order) if rows is None else None
            if rows is not None or param_strides is not None or grad_strides is not None:
                # Importing it compiles it, which most programs never need.
                gathering = lazy.module("_engine.cpu_gather")
                gather = gathering.describe(operands, param_strides, grad_strides)
                binding.kept["gather"] = gather, param_strides, grad_strides
                descriptor.gather = ctypes.addressof(gather)

        descriptor.grad_form = 0
        if rows is None and param is binding.record.array:
            grad_form, param_form = objects.form_of(grad), objects.form_of(param)
            binding.kept["forms"] = grad_form, grad.dtype, param_form, param.dtype
            descriptor.grad_form = devices.address(grad_form)
            descriptor.param_form = devices.address(param_form)

    def _run(self, schedule: Schedule, first: int, end: int) -> None:
        self._run_on_host(schedule, first, end)

    def _write_inputs(self, schedule: Schedule, position: int, batch: Batch) -> None:
        with self._only(batch.positions):
            self._run(schedule, position, position + 1)
