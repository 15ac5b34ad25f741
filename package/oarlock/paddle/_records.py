"""The records of the optimizer that takes a front's steps, kept in line with its parameters."""

import collections
import functools
from collections.abc import Mapping

import paddle

from oarlock._adapters.frameworks import main_grad
from oarlock._adapters.paddle import PaddleAdapter
from oarlock._dtypes import Array
from oarlock._engine.record import Arguments, Options, Record, Update
from oarlock._engine.state import State
from oarlock._runtime import signals
from oarlock.optimizer import Optimizer
from oarlock.optimizer._machinery.fronts import same_objects
from oarlock.optimizer._machinery.stepper import Stepper
from oarlock.paddle._groups import listed
from oarlock.paddle._param_attr import ParamAttrs
from oarlock.tensor._tensor import Settings

#: The arguments that a front adds to the core's, as a new record has them.
_UNASSIGNED = {"rate_factors": (1.0,), "_penalties": (0.0, 0.0), "_is_low_precision": False}


class _Core(Optimizer):
    # Its records' arguments say all: the front has put callbacks and ParamAttr in them.

    _arguments_for = Optimizer._arguments_for

    def _describe(
        self, record: Record, parameter: object, array: Array, own: Settings
    ) -> tuple[Options, Update | None]:
        options, update = super()._describe(record, parameter, array, own)
        options.l1, options.l2 = record.arguments["_penalties"]
        if options.is_penalized:
            options.lazy = record.arguments["lazy_mode"]
        return options, update

    def _start_over(self, records: list[Record]) -> None:
        old = self._stepper
        old.check_not_averaging("changing the parameters")
        old.synchronize()
        stepper = Stepper(records, old.skipped)
        stepper.lock = old.lock
        if isinstance(stepper.adapter, PaddleAdapter):
            stepper.adapter.reads_attributes = False
        stepper.refresh(self._describe)
        self._stepper = stepper


@functools.cache
def _core_class(rule: type[Optimizer]) -> type[Optimizer]:
    return type(rule.__name__, (_Core, rule), {"__module__": __name__})


def gradient_of(parameter: paddle.Tensor) -> "paddle.Tensor | None":
    """Return the gradient that a step would use."""
    if parameter.stop_gradient:
        return None
    return parameter._grad_ivar() if (buffer := main_grad(parameter)) is None else buffer


def _can_step(tensor: paddle.Tensor) -> bool:
    return bool(tensor._is_initialized() and tensor.is_floating_point())


class Records:
    """Parameters with equal arguments share one group of the core, which is quick to change."""

    def __init__(self, rule: type[Optimizer], offload: bool) -> None:
        self.core = _core_class(rule)(1.0, offload=offload)  # type: ignore[arg-type]
        #: The lists of parameters that the records were made for.
        self._lists: list[list[paddle.Tensor]] = []
        #: For each record, which of those lists has it.
        self.numbers: list[int] = []
        self.param_attrs = ParamAttrs([])
        #: The parameters that get no record until they have a gradient: integers, lazy ones.
        self._idle: list[paddle.Tensor] = []
        #: By name, the state of parameters that have left the lists. Paddle keeps it too.
        self._parked: dict[str, State] = {}
        #: How many records share each group of the core, by its id.
        self._sizes: dict[int, int] = {}
        self._by_name: dict[str, Record] = {}

    @property
    def all(self) -> list[Record]:
        """The records, in the order of the lists."""
        return self.core._stepper.records

    def named(self, name: str) -> Record | None:
        """Return the record of the parameter that Paddle knows by a name."""
        record = self._by_name.get(name)
        if record is None or name_of(record) != name:
            self._by_name = {name_of(each): each for each in self.all}
        return self._by_name.get(name)

    def follow_members(self, lists: list[list[paddle.Tensor]]) -> bool:
        """Have a record for each parameter in some lists. Say whether the records are new."""
        is_same = len(lists) == len(self._lists) and all(map(same_objects, lists, self._lists))
        if is_same and not any(map(self._is_due, self._idle)):
            return False
        with signals.deferred():
            self._rebuild(list(map(listed, lists)))
        return True

    def _is_due(self, tensor: paddle.Tensor) -> bool:
        return _can_step(tensor) or gradient_of(tensor) is not None

    def _rebuild(self, lists: list[list[paddle.Tensor]]) -> None:
        old = {id(record.parameter): record for record in self.all}
        parked = self._parked.copy()
        kept = {id(tensor) for tensors in lists for tensor in tensors}
        parked |= {name_of(each): each.state for at, each in old.items() if at not in kept}
        blank = self.core._defaults | _UNASSIGNED
        records: list[Record] = []
        owners: dict[int, int] = {}
        idle = []
        for number, tensors in enumerate(lists):
            for tensor in {id(each): each for each in tensors}.values():
                if owners.setdefault(id(tensor), number) != number:
                    raise ValueError(f"parameter {tensor.name} is in two groups; keep it in one")
                if not self._is_due(tensor):
                    idle.append(tensor)
                    continue
                state = old[id(tensor)].state if id(tensor) in old else _resumed(parked, tensor)
                common = self.core._stepper.common
                key = str(len(records))  # it seeds the rounding, so it must not be a name
                records.append(Record(tensor, tensor.name, key, blank, blank, common, state))
        self.core._start_over(records)
        self._lists = lists
        self.numbers = [owners[id(record.parameter)] for record in records]
        self.param_attrs = ParamAttrs([record.parameter for record in records])
        self._idle = idle
        self._parked = {name: state for name, state in parked.items() if state.step}
        self._sizes = {id(blank): len(records)}
        self._by_name = {}

    def forget_parked(self) -> None:
        """Let any parameter that comes back start afresh."""
        self._parked.clear()

    def assign(self, wanted: Mapping[int, Arguments]) -> bool:
        """Give some records new arguments, which may be shared. Say whether any differed."""
        records = self.all
        moves: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
        for index, arguments in wanted.items():
            moves[id(records[index].group), id(arguments)].append(index)
        differed = False
        for indices in moves.values():
            old, new = records[indices[0]].group, wanted[indices[0]]
            if new == old:
                continue
            differed = True
            if len(indices) < self._sizes[id(old)]:
                self._split(indices, old)
            changes = {key: value for key, value in new.items() if value != old.get(key)}
            changes.pop("rate_factors", None)
            self.core._change_group(indices, new["rate_factors"][0], changes)
        return differed

    def _split(self, indices: list[int], old: Arguments) -> None:
        """Give some of a group's records a copy of it."""
        stepper = self.core._stepper
        group = old.copy()
        self._sizes[id(old)] -= len(indices)
        self._sizes[id(group)] = len(indices)
        for index in indices:
            stepper.records[index].group = stepper.records[index].arguments = group
            stepper.invalidate(index)


def name_of(record: Record) -> str:
    """Return the name that a record's parameter has now."""
    return str(record.parameter.name)  # type: ignore[attr-defined]


def _resumed(parked: dict[str, State], tensor: paddle.Tensor) -> State:
    state = parked.pop(tensor.name, None)
    return state if state and state.shape == tuple(tensor.shape) else State()
