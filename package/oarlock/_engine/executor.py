"""What every device does in a step: bind the gradients, then execute the schedule."""

import abc
import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import SupportsInt, cast

import numpy as np

from oarlock._dtypes import Array
from oarlock._engine import all_reduce, cpu_driver
from oarlock._engine.binding import Binding, Operands, Sparse
from oarlock._engine.descriptor import Job, layout_of
from oarlock._engine.record import Outdated, Record, picked
from oarlock._engine.rule import Rule
from oarlock._engine.schedule import CALLS_PYTHON, TRANSFORM, Schedule
from oarlock._engine.transforms import Batch, Transforms
from oarlock._runtime import devices, layout, overlap, signals

#: Turns what was given as a record's gradient into a float array of the parameter's shape and
#: place, or into a `Sparse` one; or raises.
Converter = Callable[[Record, object], Array | Sparse]


class Executor(abc.ABC):
    """Takes the steps of one optimizer on one device.

    A step is given ``chosen``, the sorted indices of the records that have a gradient, or None for
    all. The position of a parameter in that list is its position among the job's tasks.
    """

    #: Whether the kernels can read strided arrays and sparse gradients with no copy.
    gathers = False
    #: Whether a lazy update wants a copy of just the parameter's rows that change.
    lists_param = False
    #: The most bytes that are transformed in one call, unless one parameter has more.
    batch_bytes = 0

    def __init__(
        self, records: list[Record], extents: overlap.Extents, convert: Converter, place: str
    ) -> None:
        self.place = place
        #: On the host, the address of a work queue to use in place of the pool's.
        self.team = 0
        #: The indices of the records that have had a result that was not finite.
        self.rejected: set[int] = set()
        #: Those whose arrays of state it may have made or moved.
        self.touched: set[int] = set()
        #: Whether it has made state that starts from the weights, until the caller clears this.
        self.has_copied_weights = False
        self._records = records
        #: Of all the memory that a step writes and that a user has had.
        self._extents = extents
        self._extent_table: Array | None = None
        self._convert = convert
        self._bindings: list[Binding | None] = []
        self._rules: list[Rule] = []
        self._schedules: dict[bool, Schedule] = {}
        self._clipped_by_norm: set[int] = set()
        self._sharded: set[int] = set()
        self._penalized = False
        #: Whether the kernels include those that measure a gradient.
        self._measures = False
        self._job = Job()
        self._job_address = ctypes.addressof(self._job)
        self._descriptors: Array = np.zeros(0, np.int64)
        self._reserve(len(records))
        for index in range(len(records)):
            self.forget(index)

    def _reserve(self, count: int) -> None:
        """Make room for this many records."""
        self._descriptors = np.pad(self._descriptors, (0, count - len(self._descriptors)))
        self._tasks: Array = np.zeros(count, np.int64)
        self._end_chunks: Array = np.zeros(count, np.int64)
        self._job.descriptors = devices.address(self._descriptors)
        self._job.tasks = devices.address(self._tasks)
        self._job.end_chunks = devices.address(self._end_chunks)

    def forget(self, index: int) -> None:
        """Let the next step see a record that has changed, or that has been added at the end."""
        if index == len(self._bindings):
            if index == len(self._descriptors):
                self._reserve(2 * index)
            self._bindings.append(None)
        self._bindings[index] = None
        self._descriptors[index] = 0
        record = self._records[index]
        assert record.update is not None
        if record.update.rule not in self._rules:
            self._rules.append(record.update.rule)
            self._schedules.clear()
        if (record.shard is not None) != (index in self._sharded):
            self._sharded ^= {index}
            self._schedules.clear()
        self._clipped_by_norm.discard(index)
        if record.options.limits.norm < math.inf:
            self._clipped_by_norm.add(index)
        if record.options.is_penalized and not self._penalized:
            self._penalized = True  # for all, so that one kernel serves them
            self._distrust_all()

    def change_rates(self, indices: list[int]) -> None:
        """Let the next step see some records' new rate factors."""
        for index in indices:
            if binding := self._bindings[index]:
                binding.descriptor.rate_factor = binding.record.options.rate_factor

    def change_numbers(self, indices: list[int], settings: Mapping[str, float]) -> None:
        """Let the next step see new settings that some records of one rule have been given."""
        update = self._records[indices[0]].update
        assert update is not None
        words = layout_of(update.rule).settings
        for name, value in settings.items():
            cpu_driver.write_to_each(
                self._job_address, id(indices), len(indices), words[name], float(value)
            )

    def bind_alone(self, gradient: Array) -> Binding:
        """Compile a step on the only record, and return its binding."""
        with devices.using(self.place):
            self._prepare_job(1, 0.0, None)
            self._bind(0, 0, gradient)
        return self._bound(None)[0]

    def synchronize(self) -> tuple[int, int]:
        """Wait until the host may read the state.

        Return the skips that no step has reported yet, of steps without and with a scaler.
        """
        return 0, 0

    @abc.abstractmethod
    def step(
        self,
        chosen: list[int] | None,
        arrays: list[Array],
        gradients: list[object],
        rate: float,
        unscale: float | None,
    ) -> SupportsInt:
        """Update the chosen arrays, having checked them and all their gradients.

        With ``unscale``, gradients are multiplied by it and must be finite. The result is 1 if
        the step was skipped for a gradient that was not, else 0; reading it may wait for a GPU.
        Without ``unscale``, a GPU's result is always 0.
        """

    @abc.abstractmethod
    def run_bound(self, binding: Binding, rate: float) -> None:
        """Take a step on the binding from `bind_alone`, whose descriptor the caller has filled."""

    @abc.abstractmethod
    def _choose_kernels(self, index: int, binding: Binding, operands: Operands) -> None:
        """Compile a binding's variant, and note whether gradients like this one may skip Python."""

    @abc.abstractmethod
    def _run(self, schedule: Schedule, first: int, end: int) -> None:
        """Execute some entries, of which none calls Python."""

    @abc.abstractmethod
    def _write_inputs(self, schedule: Schedule, position: int, batch: Batch) -> None:
        """Run the pass of the transform at a position of the schedule, for one batch."""

    def _start(self, schedule: Schedule, bindings: list[Binding], batches: list[Batch]) -> None:  # noqa: B027
        """Get ready to execute a schedule, now that the descriptors are complete."""

    def _descriptor_words(
        self, schedule: Schedule, position: int, bindings: list[Binding]
    ) -> contextlib.AbstractContextManager[list[Array]]:
        """Lend Python each task's descriptor before an entry, and bring `skipped` up to date."""
        return contextlib.nullcontext([binding.words for binding in bindings])

    def _run_on_host(self, schedule: Schedule, first: int, end: int) -> None:
        addresses = schedule.address_of(first), schedule.address_of(end)
        cpu_driver.step(self._job_address, *addresses, 0, 0, 0)

    def _distrust_all(self) -> None:
        """Have each parameter's next gradient bound in Python, where its kernels are chosen."""
        self._descriptors[:] = 0

    def _prepare_job(self, count: int, rate: float, unscale: float | None) -> Schedule:
        """Fill in the job for a step on ``count`` parameters, and return its schedule."""
        job = self._job
        job.count = count
        job.rate = rate
        job.unscale = 1.0 if unscale is None else unscale
        job.skipped = 0
        if (table := self._extents.table) is not self._extent_table:
            self._extent_table = table
            job.extents = devices.address(table)
            job.extent_count = len(table)
        guarded = unscale is not None or bool(self._clipped_by_norm)
        return self._schedules.get(guarded) or self._new_schedule(guarded)

    def _new_schedule(self, guarded: bool) -> Schedule:
        if guarded and not self._measures:
            self._measures = True
            self._distrust_all()
        schedule = Schedule(self._rules, guarded, bool(self._sharded))
        self._compile(schedule)
        self._schedules[guarded] = schedule
        return schedule

    def _compile(self, schedule: Schedule) -> None:
        """Compile what executes the entries, but for their passes."""
        cpu_driver.install(schedule, schedule.entries)

    def _bind_rest(
        self, chosen: list[int] | None, arrays: list[Array], gradients: list[object]
    ) -> dict[int, Operands]:
        """Bind, in Python, each gradient that has no task yet. Return their operands by index."""
        positions = [at for at, task in enumerate(self._tasks[: len(arrays)].tolist()) if not task]
        indices = positions if chosen is None else [chosen[position] for position in positions]
        pairs = list(zip(positions, indices, strict=True))
        outdated = [
            index
            for position, index in pairs
            if layout.signature_of(arrays[position]) != self._records[index].signature
        ]
        if outdated:
            raise Outdated(outdated)
        for position, index in pairs:
            self._records[index].array = arrays[position]
        return {
            index: self._bind(position, index, gradients[position]) for position, index in pairs
        }

    def _bind(self, position: int, index: int, given: object) -> Operands:
        gradient = self._convert(self._records[index], given)
        binding = self._bindings[index] or self._new_binding(index)
        if not self._descriptors[index]:  # `change_numbers` has passed it by
            binding.write_numbers()
        self._descriptors[index] = 0  # until it is whole again
        operands = binding.operands(gradient, gathers=self.gathers, lists_param=self.lists_param)
        if not self._accept(position, binding, operands):
            operands = operands._replace(grad=layout.dense_copy(operands.grad, binding.order))
            self._accept(position, binding, operands)
        self._choose_kernels(index, binding, operands)
        self._descriptors[index] = binding.address
        return operands

    def _accept(self, position: int, binding: Binding, operands: Operands) -> bool:
        binding.point_at(operands, penalized=self._penalized)
        address = devices.address(operands.grad)
        return cpu_driver.accept_one(self._job_address, position, binding.address, address)

    def _new_binding(self, index: int) -> Binding:
        record = self._records[index]
        assert record.update is not None
        binding = Binding(record, record.update, self._rules.index(record.update.rule))
        self._bindings[index] = binding
        self.touched.add(index)
        self.has_copied_weights |= record.copies_weights and not record.state.step
        return binding

    def _bound(self, chosen: list[int] | None) -> list[Binding]:
        """Return the binding of each task."""
        return cast("list[Binding]", picked(self._bindings, chosen))

    @contextlib.contextmanager
    def _only(self, positions: Sequence[int]) -> Iterator[None]:
        """Leave the job only some of its tasks for a while."""
        job = self._job
        count = job.count
        tasks = self._tasks[list(positions)]
        try:
            job.count = len(tasks)
            job.tasks = devices.address(tasks)
            yield
        finally:
            job.count = count
            job.tasks = devices.address(self._tasks)

    def _collect_rejected(self, chosen: list[int] | None) -> None:
        """Add to `rejected` the records that the host's kernels have reported."""
        for index in range(len(self._bindings)) if chosen is None else chosen:
            if (binding := self._bindings[index]) and binding.descriptor.rejected:
                binding.descriptor.rejected = 0
                self.rejected.add(index)

    def _transform(self, schedule: Schedule, position: int, transforms: Transforms) -> None:
        for batch in transforms.batches_of(schedule.entries[position]):
            if not self._job.skipped:
                self._write_inputs(schedule, position, batch)
                transforms.apply(batch)

    def _all_reduce(self, schedule: Schedule, position: int, bindings: list[Binding]) -> None:
        entry = schedule.entries[position]
        positions = all_reduce.positions_by_ranks(entry, bindings)
        if not positions:
            return
        with self._descriptor_words(schedule, position, bindings) as words:
            if not self._job.skipped:
                all_reduce.execute(entry, list(map(all_reduce.Member, bindings, words)), positions)

    def _keep_for_empty_shards(self, schedule: Schedule, bindings: list[Binding]) -> None:
        if not any(map(all_reduce.has_results_alone, bindings)):
            return
        with self._descriptor_words(schedule, len(schedule.entries), bindings) as words:
            for member in map(all_reduce.Member, bindings, words):
                if all_reduce.has_results_alone(member.binding) and not self._job.skipped:
                    all_reduce.keep_results(member)

    def _execute(
        self, schedule: Schedule, chosen: list[int] | None, operands: dict[int, Operands]
    ) -> None:
        """Execute a whole schedule, up to each call of Python. No signal sees half of it."""
        bindings = self._bound(chosen)
        transforms = None
        if schedule.has_transforms:
            transforms = Transforms(bindings, bindings[0].record.state_place, self.batch_bytes)
        with signals.deferred():
            self._start(schedule, bindings, transforms.batches if transforms else [])
            first = 0
            for position, entry in enumerate(schedule.entries):
                if entry.operation not in CALLS_PYTHON:
                    continue
                self._run(schedule, first, position)
                first = position + 1
                if transforms and entry.operation == TRANSFORM:
                    self._transform(schedule, position, transforms)
                else:
                    self._all_reduce(schedule, position, bindings)
            self._run(schedule, first, len(schedule.entries))
            if self._sharded and schedule.calls_python:
                self._keep_for_empty_shards(schedule, bindings)
            for binding, each in zip(self._bound(list(operands)), operands.values(), strict=True):
                binding.write_back(each)
