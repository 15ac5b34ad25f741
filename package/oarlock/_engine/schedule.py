"""What a step does, and in what order. Every device executes the same list."""

import ctypes
from collections.abc import Iterator, Sequence

from oarlock._engine.declarations import SINGLE, Reduction, Transform, is_single, names_of
from oarlock._engine.descriptor import Descriptor, layout_of
from oarlock._engine.rule import Rule
from oarlock._kernels.passes.description import COMBINATIONS, MEAN, NORM, SUM
from oarlock._runtime.structs import struct, word_of

# The operations that run a pass over the elements of parameters.
MAP = 0  #: Store a result for each element.
REDUCE = 1  #: Leave partial results for each chunk.
EACH = 2  #: Run a pass over items, such as rows.
TRANSFORM = 3  #: Run a map, and hand its result to Python.
# Those that handle a few numbers for each parameter.
FOLD = 4  #: Combine the partial results of each parameter.
TOTAL = 5  #: Combine the results of all the parameters.
GUARD = 6  #: Find the joint norm of the gradients, and skip the step if one is not finite.
COEFFICIENTS = 7  #: Work out each parameter's constants from what is known so far.
COMMIT = 8  #: Do so for the last time, and count the step. Nothing has been changed before.
COMMON = 9  #: Store the slots per optimizer, from the first parameter that is not held.
# Those in which Python combines results across ranks. Only sharded parameters bring them.
ALL_REDUCE = 10  #: Combine each parameter's folded results, and whether it is held.
ALL_REDUCE_AXES = 11  #: Combine the totals along an axis that is cut, and write the results.

USES_COEFFICIENTS = COEFFICIENTS, COMMIT, COMMON
CALLS_PYTHON = TRANSFORM, ALL_REDUCE, ALL_REDUCE_AXES

#: In place of a rule's number: the entry is for every parameter.
EVERY_RULE = -1

# The numbers of a parameter's passes. Each stage has three, of which it may use some.
NORM_PASS, UPDATE_PASS, _FIRST_STAGE_PASS = range(3)
VALUES, RESULTS, KEEP = _STAGE_PASSES = range(3)


def pass_number(stage: int, part: int) -> int:
    """Return the number of the pass for a stage's `VALUES`, its `RESULTS`, or to `KEEP` those."""
    return _FIRST_STAGE_PASS + stage * len(_STAGE_PASSES) + part


@struct
class ScheduleEntry(ctypes.Structure):
    """One operation, on the parameters of one rule or on all."""

    operation: int
    rule: int
    #: Of the pass to run, or for `ALL_REDUCE_AXES` of the stage.
    number: int
    #: Of a reduction: how it combines, how many results it has, and their word in a descriptor.
    by: int
    count: int
    results: int
    #: Whether these are the first coefficients of the step.
    begins: int
    #: The address of the C function that executes it on the host.
    function: int


ENTRY_BYTES = ctypes.sizeof(ScheduleEntry)


def reads_operands(entry: ScheduleEntry) -> bool:
    """Say whether an entry's pass reads the parameters and the gradients."""
    part = (entry.number - _FIRST_STAGE_PASS) % len(_STAGE_PASSES)
    return entry.operation != EACH or part == VALUES


def _reduction(
    stage: Reduction, position: int, number: int, rule: Rule, sharded: bool
) -> Iterator[ScheduleEntry]:
    if stage.per not in SINGLE:
        yield ScheduleEntry(operation=EACH, rule=number, number=pass_number(position, VALUES))
        if sharded:
            yield ScheduleEntry(operation=ALL_REDUCE_AXES, rule=number, number=position)
        yield ScheduleEntry(operation=EACH, rule=number, number=pass_number(position, RESULTS))
        return
    names = names_of(stage)
    by = COMBINATIONS.index(stage.by)
    shared = {"rule": number, "count": len(names)}
    shared["results"] = layout_of(rule).single_results[names[0]]
    yield ScheduleEntry(operation=REDUCE, number=pass_number(position, VALUES), **shared)
    yield ScheduleEntry(
        operation=FOLD, by=SUM if by == MEAN and stage.per != "tensor" else by, **shared
    )
    if sharded:
        yield ScheduleEntry(operation=ALL_REDUCE, by=by, **shared)
    if stage.per != "tensor":
        yield ScheduleEntry(operation=TOTAL, by=by, **shared)


def _entries(rules: Sequence[Rule], guarded: bool, sharded: bool) -> Iterator[ScheduleEntry]:
    if guarded:
        norm = {"rule": EVERY_RULE, "count": 1, "results": word_of(Descriptor, "grad_norm")}
        yield ScheduleEntry(operation=REDUCE, number=NORM_PASS, **norm)
        yield ScheduleEntry(operation=FOLD, by=NORM, **norm)
        if sharded:
            yield ScheduleEntry(operation=ALL_REDUCE, by=NORM, **norm)
        yield ScheduleEntry(operation=GUARD, rule=EVERY_RULE)

    begun = set()
    for number, rule in enumerate(rules):
        for position, stage in enumerate(rule.stages):
            yield ScheduleEntry(operation=COEFFICIENTS, rule=number, begins=number not in begun)
            begun.add(number)
            if isinstance(stage, Transform):
                yield ScheduleEntry(
                    operation=TRANSFORM, rule=number, number=pass_number(position, VALUES)
                )
            else:
                yield from _reduction(stage, position, number, rule, sharded)
        if sharded and rule.stages and not is_single(rule.stages[-1]):
            yield ScheduleEntry(
                operation=ALL_REDUCE, rule=number
            )  # one rank alone may have held a tensor

    for number in range(len(rules)):
        yield ScheduleEntry(operation=COMMIT, rule=number, begins=number not in begun)
    for number, rule in enumerate(rules):
        if rule.slots_per("optimizer"):
            yield ScheduleEntry(operation=COMMON, rule=number)
    yield ScheduleEntry(operation=MAP, rule=EVERY_RULE, number=UPDATE_PASS)

    for number, rule in enumerate(rules):
        slots = {slot.name for slot in rule.slots}
        for position, stage in enumerate(rule.stages):
            if stage.name in slots:
                yield ScheduleEntry(operation=EACH, rule=number, number=pass_number(position, KEEP))


class Schedule:
    """The entries of a step, side by side in memory.

    A guarded step measures the gradients first, to clip them and to skip it if one is not finite.
    In a sharded step, other ranks hold parts of some parameters.
    """

    def __init__(self, rules: Sequence[Rule], guarded: bool, sharded: bool = False) -> None:
        listed = list(_entries(rules, guarded, sharded))
        self._memory = (ScheduleEntry * len(listed))(*listed)
        self.entries: list[ScheduleEntry] = list(self._memory)
        self.rules = tuple(rules)
        self.start = ctypes.addressof(self._memory)
        self.end = self.start + ctypes.sizeof(self._memory)
        self.has_transforms = any(entry.operation == TRANSFORM for entry in listed)
        self.calls_python = any(entry.operation in CALLS_PYTHON for entry in listed)
        #: Whether it is only a commit for each rule, from nothing but settings, and the update.
        self.is_plain = len(listed) == len(rules) + 1 and not any(
            rule.slots_per(*SINGLE) for rule in rules
        )
        #: The most partial results that a chunk has.
        self.partials = max(entry.count for entry in listed)

    def address_of(self, position: int) -> int:
        """Return the address of an entry."""
        return self.start + position * ENTRY_BYTES
