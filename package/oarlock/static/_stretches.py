"""Cutting a program's steps into stretches, each of which is one native call on the CPU."""

import collections
import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock._dtypes import Array
from oarlock._kernels.operations.views import View
from oarlock._runtime import lazy
from oarlock.autograd._primitive import Primitive
from oarlock.autograd._run import form_of, is_on_host, run
from oarlock.ir import Type
from oarlock.tensor import SparseRows

if TYPE_CHECKING:
    from oarlock._kernels.operations.routines import Routine

#: How many forms of its inputs, such as batch sizes, a stretch keeps routines for.
_MOST_ROUTINES = 256


class _NoKernel(Exception):
    """A step has none for the shapes or layouts of this run."""


class Step(NamedTuple):
    """An operation that reads and writes numbered slots."""

    primitive: Primitive
    reads: list[int]
    settings: dict[str, object]
    slot: int

    def run(self, values: list[Any], place: str) -> None:
        # A new tensor is made where the run takes place.
        settings = self.settings if self.reads else self.settings | {"place": place}
        values[self.slot] = run(self.primitive, *[values[read] for read in self.reads], **settings)


@dataclasses.dataclass
class Stretch:
    """Steps that kernels can all compute. Only its outputs ever become arrays."""

    steps: list[Step]
    reads: list[int]
    outputs: list[int]
    _routines: "dict[Hashable, Routine | None]" = dataclasses.field(default_factory=dict)

    def _recorded(self, arrays: list[Array]) -> "Routine | None":
        if not all(map(is_on_host, arrays)):
            return None
        library = lazy.module("_kernels.operations.library")

        def operations(*operands: View) -> list[View]:
            views = dict(zip(self.reads, operands, strict=True))
            for primitive, reads, settings, slot in self.steps:
                assert primitive.native is not None
                given = [views[read] for read in reads]
                primitive.infer(*given, **settings)  # a mask's count is known only now
                if not primitive.native.applies(*given, **settings):
                    raise _NoKernel
                views[slot] = primitive.native.record(library, *given, **settings)
            return [views[slot] for slot in self.outputs]

        try:
            routine: Routine = library.record(operations, arrays, on_gpu=False)
        except _NoKernel:
            return None
        return routine

    def run(self, values: list[Any], place: str) -> None:
        arrays = [values[read] for read in self.reads]
        key = None if SparseRows in map(type, arrays) else tuple(map(form_of, arrays))
        routine = self._routines.get(key)
        if routine is None and key not in self._routines:
            if len(self._routines) >= _MOST_ROUTINES:
                self._routines.clear()
            routine = self._routines[key] = self._recorded(arrays)
        results = None if routine is None else routine(arrays)
        if results is None:  # the step that refuses an operand will say why
            for step in self.steps:
                step.run(values, place)
        else:
            for slot, result in zip(self.outputs, results):  # noqa: B905 (a keyword doubles its cost)
                values[slot] = result


def _is_native(step: Step, types: Sequence[Type], *, continues: bool) -> bool:
    """``continues`` says whether it reads a result of the stretch so far."""
    native = step.primitive.native
    if native is None or (native.alone == "never" and not continues):
        return False
    return native.applies(*[types[read] for read in step.reads], **step.settings)


def _stretch(steps: list[Step], readers: dict[int, set[int]], kept: Collection[int]) -> Stretch:
    own = dict.fromkeys(step.slot for step in steps)
    reads = dict.fromkeys(read for step in steps for read in step.reads if read not in own)
    outputs = [slot for slot in own if slot in kept or not readers[slot] <= own.keys()]
    return Stretch(steps, list(reads), outputs)


def stretches(
    steps: Sequence[Step], types: Sequence[Type], kept: Collection[int]
) -> list[Step | Stretch]:
    """Return what to run in place of some steps, given each slot's type and the slots to keep.

    Any other step goes before the stretch so far, unless it needs a result of that.
    """
    readers: dict[int, set[int]] = collections.defaultdict(set)
    for step in steps:
        for read in step.reads:
            readers[read].add(step.slot)
    parts: list[Step | Stretch] = []
    pending: dict[int, Step] = {}
    for step in steps:
        continues = not pending.keys().isdisjoint(step.reads)
        if _is_native(step, types, continues=continues):
            pending[step.slot] = step
            continue
        if continues:
            parts.append(_stretch(list(pending.values()), readers, kept))
            pending = {}
        parts.append(step)
    return [*parts, _stretch(list(pending.values()), readers, kept)] if pending else parts
