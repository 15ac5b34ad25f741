"""The memory and the Python calls of one step's transforms.

A transform can fail, so every result is held until the step is committed.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable

import numpy as np

from oarlock._dtypes import Array
from oarlock._engine.binding import Binding
from oarlock._engine.declarations import Transform
from oarlock._engine.schedule import VALUES, ScheduleEntry, pass_number
from oarlock._runtime import devices, layout


@functools.cache
def _setting_names(apply: Callable[..., Array]) -> tuple[str, ...]:
    return tuple(inspect.signature(apply).parameters)[1:]


@dataclasses.dataclass
class Batch:
    """Parameters that are alike enough to be transformed in one call."""

    stage: Transform
    #: The numbers of their rule, and of the pass that writes what is transformed.
    rule: int
    number: int
    #: Their positions among the step's tasks.
    positions: tuple[int, ...]
    first: Binding
    results: Array = dataclasses.field(init=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the stack of their arrays."""
        return len(self.positions), *self.first.record.array.shape

    def stacked(self, flat: Array) -> Array:
        """Return a view in that shape of a vector that has each parameter's elements in order."""
        order = (0, *(axis + 1 for axis in self.first.order))
        return flat.reshape([self.shape[axis] for axis in order]).transpose(layout.inverse(order))

    @property
    def input_bytes(self) -> int:
        """The size of that stack."""
        return len(self.positions) * _input_bytes(self.first)


def _input_bytes(binding: Binding) -> int:
    return binding.record.array.size * binding.record.real.itemsize


def _kind(binding: Binding) -> Hashable:
    """Return what the parameters of a batch share. Every rank must form the same batches."""
    record = binding.record
    if record.shard:
        return binding.update.rule, record.real, binding.variant.results, record.shard
    return binding.variant, record.array.shape, binding.order


def _batches(bindings: list[Binding], most_bytes: int) -> list[Batch]:
    alike: dict[Hashable, tuple[Transform, int, list[int]]] = {}
    for position, binding in enumerate(bindings):
        for index, stage in enumerate(binding.update.rule.stages):
            if isinstance(stage, Transform) and (
                binding.descriptor.length or binding.descriptor.elsewhere
            ):
                settings = tuple(binding.update.settings[n] for n in _setting_names(stage.apply))
                key = index, _kind(binding), settings
                _, _, positions = alike.setdefault(key, (stage, pass_number(index, VALUES), []))
                positions.append(position)
    batches = []
    for stage, number, positions in alike.values():
        first = bindings[positions[0]]
        whole_bytes = math.prod(first.record.whole_shape) * first.record.real.itemsize
        size = max(1, most_bytes // whole_bytes)
        for start in range(0, len(positions), size):
            members = tuple(positions[start : start + size])
            batches.append(Batch(stage, first.descriptor.rule, number, members, first))
    return batches


class Transforms:
    """Each batch has room for its results. Their inputs take turns in one block of memory."""

    def __init__(self, bindings: list[Binding], place: str, most_bytes: int) -> None:
        self._place = place
        self.batches = _batches(bindings, most_bytes)
        largest = max((batch.input_bytes for batch in self.batches), default=0)
        # Zeros, since Python still runs where the GPU has skipped the step or held a tensor.
        self._inputs = layout.zeros([largest], np.dtype(np.uint8), (0,), place)
        for batch in self.batches:
            dtype = batch.first.record.result_type(batch.stage)
            batch.results = batch.stacked(devices.empty(math.prod(batch.shape), dtype, place))
            inputs, results = devices.address(self._inputs), devices.address(batch.results)
            for position in batch.positions:
                binding = bindings[position]
                binding.addresses[binding.layout.inputs[batch.stage.name]] = inputs
                binding.addresses[binding.layout.results[batch.stage.name]] = results
                inputs += _input_bytes(binding)
                results += binding.record.array.size * dtype.itemsize

    def batches_of(self, entry: ScheduleEntry) -> list[Batch]:
        """Return the batches that an entry of the schedule transforms."""
        return [b for b in self.batches if (b.rule, b.number) == (entry.rule, entry.number)]

    def apply(self, batch: Batch) -> None:
        """Transform a batch whose inputs have been written. Shards are transformed as a whole."""
        record = batch.first.record
        stage = batch.stage
        stack = batch.stacked(self._inputs[: batch.input_bytes].view(record.real))
        stack = devices.move(stack, record.signature.place)
        if record.shard:
            stack = record.shard.whole(stack)
        shape = stack.shape
        settings = [batch.first.update.settings[name] for name in _setting_names(stage.apply)]
        result = stage.apply(stack if stack.flags.c_contiguous else stack.copy(), *settings)
        if not devices.is_array(result) or tuple(result.shape) != shape:
            raise ValueError(
                f"the transform {stage.name!r} must return an array of the shape that it was "
                f"given, {list(shape)}, not {getattr(result, 'shape', type(result))}"
            )
        result = devices.read(result)
        if record.shard:
            result = record.shard.part(result)
        with np.errstate(over="ignore"):
            batch.results[...] = devices.move(result, self._place)
