"""Running a program."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array, float64
from oarlock._runtime import devices
from oarlock.ir import Operation, Program
from oarlock.ops._operands import agree
from oarlock.static._plan import Plan
from oarlock.static._programs import check_program, default_main_program
from oarlock.static._training import named
from oarlock.tensor import Parameter, SparseRows, Tensor
from oarlock.tensor._convert import as_array, as_indices, convert
from oarlock.tensor._sparse import Gradient
from oarlock.tensor._tensor import wrap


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
            plan = program._plans[key] = Plan(program, fetches, targets if prune else None)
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
