"""Copies of a user's functions that no later assignment affects.

A rule is fingerprinted when its optimizer is made, and compiled at a later step. Both read the same
copy, so the code that is stored is the code that was described.
"""

import dis
import functools
import random
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import TypeGuard, TypeVar, cast

import numpy as np

from oarlock._runtime.assumptions import require
from oarlock._runtime.fingerprint import Fingerprint, ModuleCopy, fingerprint, is_library, names_in

Value = TypeVar("Value")

#: Numba remembers a function as it first compiled it. One copy per digest keeps that truthful.
_frozen: dict[Fingerprint, FunctionType] = {}


def _outside_values(code: CodeType, scope: dict[str, object]) -> Iterator[object]:
    """Yield each outside value that ``code`` reads, following ``module.name`` chains."""
    value: object = None
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_GLOBAL", "LOAD_DEREF") and name in scope:
            yield (value := scope[name])
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            yield (value := getattr(value, name, None))
        elif operation != "EXTENDED_ARG":
            value = None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _outside_values(constant, scope)


def _raises(code: CodeType) -> bool:
    return dis.opmap.get("RAISE_VARARGS", -1) in code.co_code[::2]


def _is_random(value: object) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in ("random", "numpy.random")
    source = getattr(value, "__self__", value)
    return isinstance(source, random.Random) or any(
        str(getattr(each, "__module__", "")).startswith("numpy.random")
        for each in (source, type(source))
    )


def _is_helper(value: object) -> TypeGuard[FunctionType]:
    """Say whether ``value`` is a plain function that Numba does not know of by itself."""
    return isinstance(value, FunctionType) and not is_library(value.__module__)


def _check(function: Callable[..., object], callers: tuple[object, ...] = ()) -> None:
    """Refuse a function that would be wrong inside a step, or that calls one."""
    name, code = function.__qualname__, function.__code__
    if function in callers:
        raise TypeError(f"{name} is compiled into a step, so it may not call itself; use a loop")
    if _raises(code):
        raise TypeError(
            f"{name} is compiled into a step that cannot stop halfway, so it may not raise or "
            "assert; check settings in __init__"
        )
    contents = (cell.cell_contents for cell in function.__closure__ or ())
    scope = function.__globals__ | dict(zip(code.co_freevars, contents, strict=True))
    for value in _outside_values(code, scope):
        if _is_random(value) or (value is np and "random" in names_in(code)):
            raise TypeError(
                f"{name} draws random numbers, which in compiled code would follow no seed and "
                "no checkpoint; add the noise to the gradient before the step"
            )
        # What Numba's decorators return keeps the Python function.
        compiled = type(value).__module__.startswith("numba.")
        called = getattr(value, "__wrapped__", None) if compiled else value
        if _is_helper(called):
            _check(called, (*callers, function))


class _Copier:
    """Copies the values that one function reads."""

    def __init__(self, code: CodeType) -> None:
        self.names = names_in(code)
        self.helpers: list[FunctionType] = []
        self._modules: dict[ModuleType, ModuleCopy] = {}

    def copy(self, value: Value) -> Value:
        return cast(Value, self._copy(value))

    def _copy(self, value: object) -> object:
        if _is_helper(value):
            self.helpers.append(_freeze(value))
            return self.helpers[-1]
        if isinstance(value, ModuleType) and not is_library(value.__name__):
            return self._modules.get(value) or self._module(value)
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(self.copy, value))
        return value

    def _module(self, module: ModuleType) -> ModuleCopy:
        copy = self._modules[module] = ModuleCopy(module.__name__)
        for name in self.names:
            if hasattr(module, name):
                setattr(copy, name, self.copy(getattr(module, name)))
        return copy


def _freeze(function: Callable[..., object]) -> FunctionType:
    copier, old = _Copier(function.__code__), function.__globals__
    read = _read_globals(function.__code__)
    scope = {name: copier.copy(old[name]) for name in read if name in old}
    # Loading stored code imports its module. The user's may be gone by then; this one never is.
    scope["__name__"] = "__main__"
    cells = tuple(CellType(copier.copy(cell.cell_contents)) for cell in function.__closure__ or ())
    copy = FunctionType(function.__code__, scope, None, copier.copy(function.__defaults__), cells)
    found = fingerprint(copy)
    copy.__qualname__ = f"{function.__name__}_{found.digest}"
    vars(copy).update(fingerprint=found, helpers=copier.helpers)
    return _frozen.setdefault(found, copy)


def _read_globals(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _read_globals(constant)


@functools.cache
def _check_bytecode() -> None:
    """Read a known function, since a renamed instruction would be passed over in silence."""
    enclosed = object()

    def probe() -> None:
        raise ValueError(np.pi, enclosed)

    code = probe.__code__
    values = list(_outside_values(code, {"np": np, "enclosed": enclosed}))
    holds = values == [np, np.pi, enclosed] and "np" in _read_globals(code) and _raises(code)
    require(holds, "bytecode reads names and raises by the usual instructions", "Python")


def frozen(function: Callable[..., object]) -> FunctionType:
    """Check a function, and return a copy of it and of all that it reads.

    The copy has the attributes ``fingerprint`` and ``helpers``, the copies that it calls.
    """
    _check_bytecode()
    _check(function)
    return _freeze(function)
