"""A record's descriptor: pointing it at the state and, for each step, at a gradient."""

import ctypes
import math
import zlib
from typing import NamedTuple, Protocol

import numpy as np

from oarlock._dtypes import Array, DType, float64
from oarlock._engine import storage
from oarlock._engine.declarations import BROADCAST, REDUCED_AXES, Reduction, Transform
from oarlock._engine.descriptor import ADDRESSES, GRAD, MASTER, PARAM, Descriptor, Job, Variant
from oarlock._engine.descriptor import layout_of as descriptor_layout
from oarlock._engine.record import Record, Update, shape_per
from oarlock._engine.scalars import descriptor_at
from oarlock._kernels.passes import axes
from oarlock._kernels.passes.description import INDEXING
from oarlock._kernels.search import count_up_to
from oarlock._runtime import devices, layout, lazy
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load, store


class Sparse(Protocol):
    """A gradient for some rows of a parameter: int64 indices that are in range, and values."""

    rows: Array
    values: Array


class Operands(NamedTuple):
    """The arrays that a step reads for one parameter. They must outlive it."""

    #: The parameter's own array, or a copy to write back.
    param: Array
    grad: Array
    #: The distinct rows of a sparse gradient, in order.
    rows: Array | None
    #: Whether ``grad`` holds those rows alone, to update them alone.
    is_lazy: bool


@scalar
def accept(job: Job, position: int, address: int, gradient: int) -> bool:
    """Make a descriptor the job's task at a position, with a gradient like its last.

    It is refused if the gradient is misaligned, or may lie in memory that the step writes.
    """
    descriptor = descriptor_at(address, 0)
    low, high = gradient + descriptor.grad_low, gradient + descriptor.grad_high
    below = count_up_to(job.extents, job.extent_count, 2, high - 1)
    overlaps = low < high and below > 0 and load(job.extents, 2 * below - 1, np.int64) > low
    if overlaps or gradient & descriptor.grad_misalignment:
        return False
    store(address, ADDRESSES + GRAD, np.int64(gradient))
    store(job.tasks, position, np.int64(address))
    return True


class Binding:
    """The descriptor of one record. It keeps alive all that the descriptor points to."""

    def __init__(self, record: Record, update: Update, rule_number: int) -> None:
        self.record = record
        self.update = update
        self.layout = descriptor_layout(update.rule)
        self.order = record.order
        self.words = np.zeros(self.layout.size, np.int64)
        self._reals = self.words.view(float64).data
        self.addresses = self.words[ADDRESSES:].data
        self.descriptor = descriptor = Descriptor.from_buffer(self.words.data)
        self.address = ctypes.addressof(descriptor)
        #: That of the last gradient.
        self.variant: Variant
        self._variant_kind: tuple[DType, bool, bool, bool] | None = None
        #: On the host, if it has stages along an axis: how many items each pass visits.
        self.items: Array
        #: Under offload, the host's copy of the rows of a sparse gradient.
        self.host_rows: Array
        #: Whatever else an executor points the descriptor at, only to keep it alive.
        self.kept: dict[str, object] = {}
        self.axis_stages = [
            stage
            for stage in update.rule.stages
            if isinstance(stage, Reduction) and stage.per in BROADCAST
        ]
        #: Those of them whose axis is cut among ranks, by their positions among all the stages.
        self.joined_stages = _joined_stages(record, update)
        #: The array of each of their results, by name.
        self.results: dict[object, Array] = {}
        self._scratch: Array

        descriptor.size = self.layout.size
        descriptor.rule = rule_number
        descriptor.seed = zlib.crc32(record.key.encode(errors="replace"))
        descriptor.report = self.address + Descriptor.rejected.offset  # type: ignore[attr-defined]
        descriptor.length = record.array.size
        if record.shard:
            descriptor.elsewhere = math.prod(record.shard.shape) - record.array.size
            descriptor.first_element = record.shard.first_element
        descriptor.height, descriptor.width = (1, 1, *record.array.shape)[-2:]
        descriptor.slice_length = math.prod(record.array.shape[1:])
        self._attach_state()
        self._attach_results()

    def write_numbers(self) -> None:
        """Copy the record's options and settings."""
        descriptor = self.descriptor
        options = self.record.options
        descriptor.rate_factor = options.rate_factor
        descriptor.ema_share = 1 - (options.ema_decay or 0.0)
        descriptor.gain = options.gain
        descriptor.l1 = options.l1
        descriptor.l2 = options.l2
        descriptor.low, descriptor.high, descriptor.clip_norm, descriptor.joint = options.limits
        for name, word in self.layout.settings.items():
            self._reals[word] = self.update.settings[name]  # type: ignore[call-overload]

    def _attach_state(self) -> None:
        record = self.record
        descriptor = self.descriptor
        record.fit_state()
        arrays = self.kept["state"] = record.common.arrays | record.state.arrays
        descriptor.counter = devices.address(record.state.counter)
        if record.master_type is not None:
            self.addresses[MASTER] = devices.address(arrays[storage.MASTER_LOW])
        if record.options.ema_decay is not None:
            self.addresses[self.layout.ema] = devices.address(arrays[storage.EMA])
        for slot in record.slots:
            array = arrays.get(slot.name)
            if array is None:
                _, codes_name, scales_name = storage.names_for(slot.name)
                array, scales = arrays[codes_name], arrays[scales_name]
                self.addresses[self.layout.scales[slot.name]] = devices.address(scales)
                descriptor.span = storage.span_of(array, scales)
            self.addresses[self.layout.slots[slot.name]] = devices.address(array)
            if slot.history:
                descriptor.ring = devices.address(array)
                descriptor.laps = slot.history
                descriptor.lap_bytes = array.nbytes // slot.history

    def _attach_results(self) -> None:
        """Make room for the reductions along an axis."""
        if not self.axis_stages:
            return
        record = self.record
        place = self.record.state_place
        for stage in self.axis_stages:
            results = devices.empty(shape_per(stage.per, record.array.shape), record.real, place)
            self.results[stage.name] = results
            self.addresses[self.layout.results[str(stage.name)]] = devices.address(results)
        kinds = [INDEXING.index(stage.per) for stage in self.axis_stages]
        parts = max(int(axes.part_count(self.descriptor, indexing)) for indexing in kinds)
        self._scratch = devices.empty((parts,), float64, place)
        self.addresses[self.layout.scratch] = devices.address(self._scratch)

    def part_totals(self, stage: Reduction) -> Array:
        """Return what the first pass of a stage has left. Axis 1 runs over a result's parts."""
        count = int(axes.part_count(self.descriptor, INDEXING.index(stage.per)))
        parts = count // self.results[stage.name].size
        together = self.descriptor.width if stage.per == "column" else 1
        return self._scratch[:count].reshape(-1, parts, together)

    def operands(self, gradient: Array | Sparse, *, gathers: bool, lists_param: bool) -> Operands:
        """Return a checked gradient, and the parameter, in a form that a device can read.

        One that ``gathers`` takes strided arrays and sparse gradients as they are. One that
        ``lists_param`` wants only the rows that a lazy update changes.
        """
        array = self.record.array
        order = self.order
        gathers = gathers and not self.axis_stages  # those passes do not go chunk by chunk
        rows = None
        if hasattr(gradient, "rows"):
            rows, gradient = _coalesced(gradient, len(array))  # type: ignore[arg-type]
            if self.record.options.lazy:
                self._check_lazy()
                listed = lists_param or not layout.is_dense(array, order)
                param = layout.densely(array[rows], order) if listed else array
                return Operands(param, gradient, rows, True)
            if not gathers or order != layout.logical_order(array):
                dense = layout.zeros(array.shape, gradient.dtype, order, devices.place_of(array))
                dense[rows] = gradient
                rows = None
                gradient = dense
        if not gathers:
            array, gradient = layout.densely(array, order), layout.densely(gradient, order)
        return Operands(array, gradient, rows, False)

    def _check_lazy(self) -> None:
        """Refuse a lazy update if some stage needs the rows that it would leave out."""
        for stage in self.axis_stages:
            rank = self.record.array.ndim
            if rank == 1 or -rank in REDUCED_AXES[stage.per]:
                raise ValueError(
                    f"the stage {stage.name!r} needs all of parameter {self.record.key} at once, "
                    "so lazy_mode cannot apply; turn it off in that parameter's group"
                )

    def point_at(self, operands: Operands, *, penalized: bool) -> None:
        """Describe the arrays of a step. `accept` then gives the descriptor its gradient."""
        param, grad, rows, is_lazy = operands
        descriptor = self.descriptor
        record = self.record
        self.addresses[PARAM] = devices.address(param)
        descriptor.length = grad.size if is_lazy else record.array.size
        descriptor.listed = devices.address(rows) if rows is not None and is_lazy else 0
        low, high = layout.extent(grad)
        first = devices.address(grad)
        descriptor.grad_low = low - first
        descriptor.grad_high = high - first
        descriptor.grad_misalignment = 0 if record.signature.place == "cpu" else grad.itemsize - 1
        kind = grad.dtype, penalized, is_lazy, param is record.array
        if kind == self._variant_kind:  # a sparse gradient is bound anew in every step
            return
        self._variant_kind = kind
        types = {slot.name: record.slot_type(slot) for slot in record.slots}
        self.variant = Variant(
            rule=self.update.rule,
            grad=grad.dtype,
            param=param.dtype,
            master=record.master_type,
            slots=tuple(types.get(slot.name) for slot in self.update.rule.slots),
            results=tuple(map(self._result_type, self.update.rule.stages)),
            penalized=penalized,
            averaged=record.options.ema_decay is not None,
            listed_grad=is_lazy,
            listed_param=is_lazy and param is not record.array,
            joined=tuple(self.joined_stages),
        )

    def _result_type(self, stage: Reduction | Transform) -> DType:
        return self.record.result_type(stage) if isinstance(stage, Transform) else self.record.real

    def write_back(self, operands: Operands) -> None:
        """Copy the result of a step into the parameter, if it was given a copy."""
        array = self.record.array
        if operands.param is not array:
            array[operands.rows if operands.is_lazy else ...] = operands.param


def _joined_stages(record: Record, update: Update) -> dict[int, Reduction]:
    shard = record.shard
    if shard is None or not all(shard.shape):
        return {}
    return {
        position: stage
        for position, stage in enumerate(update.rule.stages)
        if isinstance(stage, Reduction) and shard.ranks_along(REDUCED_AXES.get(stage.per, ()))
    }


def _coalesced(gradient: Sparse, height: int) -> tuple[Array, Array]:
    """Return the distinct rows in order, and the sum of each one's values in the order given."""
    rows, values = gradient.rows, gradient.values
    if devices.place_of(values) == "cpu":
        rows, sums = lazy.module("_kernels.cpu_rows").coalesce(rows, values, height)
    else:
        rows, sums = lazy.module("_kernels.cuda_rows").coalesce(rows, values)
    return rows, sums
