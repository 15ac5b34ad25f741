"""A digest of all that Numba would compile into a function: its code and the values it reads."""

import dataclasses
import dis
import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np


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
        # The cache's key covers the backend's source, and reading bytecode takes time.
        if value.__module__.startswith("oarlock._backend"):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__module__, value.__qualname__, _describe(cells, seen)
        return _describe([value.__code__, *uses(value)], seen)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_argcount, _describe(value.co_consts, seen)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _describe(list(vars(value).values()), seen)
    if isinstance(value, tuple | list):
        return [getattr(value, "_fields", ()), *(_describe(item, seen) for item in value)]
    if isinstance(value, np.ndarray | np.generic):  # their repr depends on the print options
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
    return repr(value)


def fingerprint(*values: Any) -> str:
    """Return a digest that changes whenever code compiled from ``values`` could."""
    return hashlib.sha256(repr(_describe(values, [])).encode()).hexdigest()[:32]
