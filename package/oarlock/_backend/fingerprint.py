"""All that Numba would compile into a function, its code and the values it reads, as a digest."""

import dataclasses
import dis
import hashlib
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_frozen: dict[str, FunctionType] = {}


def _globals(code: CodeType, scope: dict[str, Any], cells: dict[str, Any]) -> Iterator[Any]:
    """Yield each outside value that ``code`` reads, following ``module.name`` chains."""
    value = None
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "LOAD_GLOBAL" and name in scope:
            yield (value := scope[name])
        elif operation == "LOAD_DEREF" and name in cells:
            yield (value := cells[name])
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            yield (value := getattr(value, name, None))
        elif operation != "EXTENDED_ARG":
            value = None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant, scope, cells)


def uses(function: Any) -> list[Any]:
    """Return the globals, closure values and defaults of ``function``."""
    code = function.__code__
    contents = (cell.cell_contents for cell in function.__closure__ or ())
    cells = dict(zip(code.co_freevars, contents, strict=True))
    return [*_globals(code, function.__globals__, cells), function.__defaults__]


def _describe(value: Any, seen: list[Any]) -> Any:
    value = getattr(value, "py_func", value)  # what a Numba dispatcher compiles
    if isinstance(value, FunctionType):
        if value in seen:
            return seen.index(value)
        seen.append(value)
        if value in _frozen.values():
            return value.__qualname__
        # The cache's key covers the backend's source, and reading bytecode takes time.
        if value.__module__.startswith("oarlock._backend"):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__module__, value.__qualname__, _describe(cells, seen)
        return _describe([value.__code__, *uses(value)], seen)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_argcount, _describe(value.co_consts, seen)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _describe([getattr(value, field.name) for field in dataclasses.fields(value)], seen)
    if isinstance(value, type):  # a named tuple or an enum may be edited and keep its name
        parts = ("_fields", "_field_defaults", "__members__")
        return repr(value), [repr(getattr(value, part, None)) for part in parts]
    if isinstance(value, tuple | list):
        return [getattr(value, "_fields", ()), *(_describe(item, seen) for item in value)]
    if isinstance(value, np.ndarray | np.generic):  # their repr depends on the print options
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
    return repr(value)


def fingerprint(*values: Any) -> str:
    """Return a digest that changes whenever code compiled from ``values`` could."""
    return hashlib.sha256(repr(_describe(values, [])).encode()).hexdigest()[:32]


def is_helper(value: Any) -> bool:
    """Say whether ``value`` is a plain function that Numba does not know of by itself."""
    return isinstance(value, FunctionType) and not value.__module__.startswith("numpy")


def frozen(function: Any) -> FunctionType:
    """Return a copy of ``function``, and of those it calls, that no later assignment affects.

    Numba remembers a function as it first compiled it. One copy per digest keeps that truthful.
    """
    digest = fingerprint(function)
    if digest not in _frozen:
        if dis.opmap["RAISE_VARARGS"] in function.__code__.co_code[::2]:
            raise TypeError(
                f"{function.__qualname__} is compiled into a step that cannot stop halfway, so it "
                "may not raise or assert; check settings in __init__"
            )
        used = [value for value in uses(function) if is_helper(value) and value is not function]

        def fixed(value: Any) -> Any:
            return frozen(value) if any(value is helper for helper in used) else value

        scope = {name: fixed(value) for name, value in function.__globals__.items()}
        cells = tuple(CellType(fixed(cell.cell_contents)) for cell in function.__closure__ or ())
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
        copy.__qualname__ = f"{function.__name__}_{digest}"
        _frozen[digest] = copy
    return _frozen[digest]
