"""The operations that one kind of run needs, reading and writing numbered slots."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from oarlock.autograd._apply import is_symbolic, settings_of
from oarlock.ir import Operation, Program, Signature, Type
from oarlock.static._stretches import Step, Stretch, stretches
from oarlock.static._training import UpdateOperation
from oarlock.tensor import Parameter, Tensor

#: Each part of a run, with the slots that nothing after it reads.
_Parts: TypeAlias = list[tuple[Step | Stretch, set[int]]]


def _with_last_uses(parts: Sequence[Step | Stretch], kept: Collection[int]) -> _Parts:
    live, paired = set(kept), []
    for part in reversed(parts):
        paired.append((part, set(part.reads) - live))
        live.update(part.reads)
    return paired[::-1]


class Plan:
    """``targets`` are the operations to run beside the fetches, or None to run every one."""

    def __init__(
        self, program: Program, fetches: list[Tensor], targets: list[Operation] | None
    ) -> None:
        ops = list(program._ops)
        if any(op not in program._ops for op in (*(x._op for x in fetches), *(targets or ()))):
            raise ValueError("fetch_list holds something that is not in this program")
        self.inputs = {op._attributes["name"] for op in ops if op._name == "data"}
        if targets is not None:
            needed = {*targets, *(tensor._op for tensor in fetches)}
            for op in reversed(ops):
                if op in needed:
                    needed.update(operand._op for operand in op._operands)
            ops = [op for op in ops if op in needed]
        slots = {op: slot for slot, op in enumerate(ops)}
        reads = {op: [slots[operand._op] for operand in op._operands] for op in ops}
        self.size = len(ops)
        self.fetches = [slots[tensor._op] for tensor in fetches]
        self.updates = [(op, reads[op]) for op in ops if isinstance(op, UpdateOperation)]
        leaves: list[tuple[int, Any]] = [
            (slots[op], x) for op in ops if op._primitive is None for x in program._ops[op]
        ]
        self.feeds = [(slot, tensor) for slot, tensor in leaves if is_symbolic(tensor)]
        self.held = [(slot, tensor) for slot, tensor in leaves if not is_symbolic(tensor)]
        self.parameters = [tensor for _, tensor in self.held if isinstance(tensor, Parameter)]
        self._leaves = [slot for slot, _ in leaves]
        self._dtypes = program._dtypes
        #: The types that last passed the shape rules.
        self._checked: list[Signature] | None = None
        self._kept = {*self.fetches, *(slot for _, read in self.updates for slot in read)}
        computed = [op for op in ops if op._primitive is not None]
        self._steps = [
            Step(op._primitive, reads[op], settings_of(op), slots[op]) for op in computed
        ]
        self._on_gpu = _with_last_uses(self._steps, self._kept)
        self._on_cpu: _Parts | None = None

    def check(self, values: list[Any]) -> None:
        """Apply the shape rules again, now that every length is known."""
        given = [(values[slot].shape, values[slot].dtype) for slot in self._leaves]
        if given == self._checked:
            return
        for tensor in self.parameters:
            if tensor.dtype != self._dtypes[tensor._op]:
                raise ValueError(
                    f"the program was built for {tensor.name or 'a parameter'} in "
                    f"{self._dtypes[tensor._op]}, but it is now {tensor.dtype}; build it again"
                )
        types = list(values)
        for primitive, reads, settings, slot in self._steps:
            types[slot] = Type(*primitive.infer(*[types[read] for read in reads], **settings))
        if self._on_cpu is None:
            self._on_cpu = _with_last_uses(stretches(self._steps, types, self._kept), self._kept)
        self._checked = given

    def compute(self, values: list[Any], place: str) -> None:
        """Fill in the slots of the fetches and of the gradients, after `check`."""
        assert self._on_cpu is not None
        for part, last_uses in self._on_cpu if place == "cpu" else self._on_gpu:
            part.run(values, place)
            for read in last_uses:
                values[read] = None
