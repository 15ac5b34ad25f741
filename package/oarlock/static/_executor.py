"""Running a program."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array, float64
from oarlock._runtime import devices
from oarlock.autograd._apply import is_symbolic, settings_of
from oarlock.autograd._primitive import Primitive, run
from oarlock.ir import Operation, Program, Signature, Type
from oarlock.ops._operands import agree
from oarlock.static._programs import check_program, default_main_program
from oarlock.static._training import UpdateOperation, named
from oarlock.tensor import Parameter, SparseRows, Tensor
from oarlock.tensor._convert import as_array, as_indices, convert
from oarlock.tensor._sparse import Gradient
from oarlock.tensor._tensor import wrap

#: A primitive, the slots that it reads, its settings, the slot that it writes, and those it frees.
#: A plain tuple unpacks faster than a named one.
_Step: TypeAlias = tuple[Primitive, list[int], dict[str, object], int, set[int]]


class _Plan:
    """The operations that one kind of run needs, reading and writing numbered slots."""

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
        self.dtypes = program._dtypes
        self.checked: list[Signature] | None = None  # the types that last passed the shape rules

        live = {*self.fetches, *(slot for _, read in self.updates for slot in read)}
        self.steps: list[_Step] = []
        for op in reversed(ops):
            if op._primitive is not None:
                last_uses = set(reads[op]) - live
                live |= last_uses
                self.steps.append((op._primitive, reads[op], settings_of(op), slots[op], last_uses))
        self.steps.reverse()

    def check(self, values: list[Any]) -> None:
        """Apply the shape rules again, now that every length is known."""
        given = [(values[slot].shape, values[slot].dtype) for slot, _ in self.feeds + self.held]
        if given == self.checked:
            return
        for tensor in self.parameters:
            if tensor.dtype != self.dtypes[tensor._op]:
                raise ValueError(
                    f"the program was built for {tensor.name or 'a parameter'} in "
                    f"{self.dtypes[tensor._op]}, but it is now {tensor.dtype}; build it again"
                )
        types = list(values)
        for primitive, reads, settings, slot, _ in self.steps:
            types[slot] = Type(*primitive.infer(*[types[read] for read in reads], **settings))
        self.checked = given

    @np.errstate(all="ignore")
    def compute(self, values: list[Any], place: str) -> None:
        for primitive, reads, settings, slot, last_uses in self.steps:
            if not reads:  # a new tensor is made where the run takes place
                settings = settings | {"place": place}
            values[slot] = run(primitive, *[values[read] for read in reads], **settings)
            for read in last_uses:
                values[read] = None


def _fed(tensor: Tensor, feed: Mapping[str, object]) -> Array:
    key = tensor._op._attributes["name"]
    shape, dtype = tensor._data
    if key not in feed:
        raise ValueError(
            f"feed has no {key!r}, which this run needs; give it, or pass use_prune=True to run "
            "only what the fetches need"
        )
    array = feed[key]
    if type(array) is not np.ndarray or array.dtype != dtype:
        name = f"feed[{key!r}]"
        given = as_indices(name, array) if dtype.kind in "iu" else as_array(name, array, float64)
        array = convert(given, dtype)
        if dtype.kind in "biu" and array is not given and (array != given).any():
            raise ValueError(f"{name} holds values that do not fit {dtype}")
    if not agree(array.shape, shape):
        raise ValueError(f"feed[{key!r}] must have shape {list(shape)}, not {list(array.shape)}")
    return array


def _is_minimize_result(item: object) -> bool:
    if not (isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], list)):
        return False
    return all(isinstance(op, Operation) for op in item[0])


def _collect(program: Program, item: Any, fetches: list[Tensor], targets: list[Operation]) -> None:
    """Sort a fetch list into tensors to give back and operations to run for their effect."""
    if isinstance(item, Tensor):
        fetches.append(item)
    elif isinstance(item, Operation):
        targets.append(item)
    elif isinstance(item, str):
        if len(matches := named(program, item)) != 1:
            raise ValueError(
                f"fetch_list holds {item!r}, which names {len(matches)} tensors of the "
                "program; fetch the Tensor itself"
            )
        fetches += matches
    elif _is_minimize_result(item):
        targets += item[0]
    elif isinstance(item, list | tuple):
        for inner in item:
            _collect(program, inner, fetches, targets)
    else:
        raise TypeError(f"fetch_list must hold Tensors, names or minimize results, not {item!r}")


def _fetched(value: Gradient, tensor: Tensor, return_numpy: bool) -> Array | Tensor:
    if isinstance(value, SparseRows):
        value = value.to_dense(tensor.shape[0])
    return np.array(devices.move(value, "cpu")) if return_numpy else wrap(devices.copy(value))


class Executor:
    """The executor, which runs a static graph :class:`~oarlock.static.Program` on one device.

    Parameters
    ----------
    place : str, optional
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``. A run moves the program's parameters
        there. By default, where the first of them already is.

    Examples
    --------
    >>> import oarlock as ol
    >>> program = ol.static.Program()
    >>> with ol.static.program_guard(program):
    ...     total = ol.static.data("x", [None]).sum()
    >>> ol.static.Executor("cpu").run(program, {"x": [1.0, 2.0]}, [total])
    [array(3., dtype=float32)]
    """

    def __init__(self, place: str | None = None) -> None:
        self._place = None if place is None else devices.resolve(place)

    def run(
        self,
        program: Program | None = None,
        feed: Mapping[str, object] | None = None,
        fetch_list: Sequence[object] | Tensor | Operation | None = None,
        use_prune: bool = False,
        *,
        return_numpy: bool = True,
    ) -> list[Any]:
        """Run a program once: feed its inputs and fetch its results.

        Updates come last, so every value and gradient is computed from the old parameters. A
        fetched parameter has its new values.

        Parameters
        ----------
        program : Program, optional
            What to run. By default, the default main program.
        feed : dict, optional
            The values of the inputs, by name. Each is converted to its declared type.
        fetch_list : list, optional
            The tensors to return, or their names. What ``minimize`` returned may be listed too: it
            returns nothing, and turns pruning on. By default nothing is fetched.
        use_prune : bool, default False
            True prunes the program: it runs only what ``fetch_list`` needs and requires only those
            feeds, so an update runs only if it is listed. False runs every operation.
        return_numpy : bool, default True
            True returns NumPy arrays; False returns Tensors, on the device of the run.

        Returns
        -------
        list
            A copy of each fetched tensor.

        Raises
        ------
        ValueError
            If a feed is missing, unknown or of the wrong shape, or if a fetch is not in the
            program. Nothing is changed.

        Examples
        --------
        >>> import oarlock as ol
        >>> program = ol.static.Program()
        >>> with ol.static.program_guard(program):
        ...     double = ol.static.data("x", [None]) * 2
        ...     other = ol.static.data("y", [None]) * 3
        >>> ol.static.Executor().run(program, {"x": [1, 2]}, [double], use_prune=True)
        [array([2., 4.], dtype=float32)]
        """
        program = default_main_program() if program is None else check_program("program", program)
        feed = {} if feed is None else feed
        if not isinstance(feed, Mapping):
            raise TypeError(f"feed must be a dict of inputs by name, not {type(feed).__name__}")
        return_numpy = return_numpy is True or _checks.flag("return_numpy", return_numpy)
        fetches: list[Tensor] = []
        targets: list[Operation] = []
        _collect(program, () if fetch_list is None else fetch_list, fetches, targets)
        prune = (use_prune is not False and _checks.flag("use_prune", use_prune)) or bool(targets)
        key = (prune, len(targets), *targets, *[tensor._op for tensor in fetches])
        plan = program._plans.get(key)
        if plan is None:
            plan = program._plans[key] = _Plan(program, fetches, targets if prune else None)
        if not feed.keys() <= plan.inputs:
            raise ValueError(
                f"feed has {[name for name in feed if name not in plan.inputs]}, but the "
                f"program's inputs are {sorted(plan.inputs)}"
            )

        values: list[Any] = [None] * plan.size
        for slot, tensor in plan.feeds:
            values[slot] = _fed(tensor, feed)
        for slot, tensor in plan.held:
            values[slot] = tensor._data
        plan.check(values)
        place = self._place or (plan.parameters[0].place if plan.parameters else "cpu")
        for slot, tensor in plan.feeds + plan.held:
            if place != "cpu" or type(values[slot]) is not np.ndarray:
                values[slot] = self._placed(tensor, values[slot], place)
        plan.compute(values, place)

        # Copied before the updates, since a value may be a view of a parameter.
        results = [
            None if isinstance(tensor, Parameter) else _fetched(values[slot], tensor, return_numpy)
            for slot, tensor in zip(plan.fetches, fetches, strict=True)
        ]
        for op, reads in plan.updates:
            gradients = [values[slot] for slot in reads[len(reads) // 2 :]]
            op.update(list(zip(op._operands, gradients, strict=False)))
        return [
            _fetched(tensor._data, tensor, return_numpy) if result is None else result
            for result, tensor in zip(results, fetches, strict=True)
        ]

    def _placed(self, tensor: Tensor, array: Array, place: str) -> Any:
        if not isinstance(tensor, Parameter):
            return array if isinstance(array, np.generic) else devices.move(array, place)
        if self._place is not None:
            tensor._relocate(place, tensor.dtype)
        return tensor._data
