"""All that Numba would compile into a function, its code and the values it reads, as a digest.

Only the kinds of value listed here are described. Any other may compile differently in another
process, so it makes the fingerprint incomplete, and such code is never stored.
"""

import dataclasses
import enum
import hashlib
import sys
from types import CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import NamedTuple

import numpy as np

_LITERALS = (NoneType, EllipsisType, bool, int, float, complex, str, bytes, slice)
#: The cache's key holds the version of each of these.
_LIBRARIES = frozenset({"builtins", "math", "cmath", "operator", "_operator", "numpy", "numba"})
#: The packages that hold compiled code. The cache's key covers their source.
COMPILED_PACKAGES = ("_runtime", "_kernels", "_engine")
_OURS = tuple(f"oarlock.{package}." for package in COMPILED_PACKAGES)


class Fingerprint(NamedTuple):
    """A digest. Unless it is complete, it holds within this process alone."""

    digest: str
    complete: bool


class ModuleCopy(ModuleType):
    """Those attributes of a module that a function reads, as they were at one time."""


def is_library(module: object) -> bool:
    """Say whether this is the name of a module that Numba knows of by itself."""
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _library_name(value: object) -> str | None:
    """Return the name of a library's own function or class."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    if is_library(module) and getattr(sys.modules.get(str(module)), name, None) is value:
        return f"{module}.{name}"
    return None


class _Describer:
    """Turns a value into nested tuples and lists whose ``repr`` says all about it."""

    def __init__(self) -> None:
        self.complete = True
        self._seen: list[object] = []

    def describe(self, value: object) -> object:
        if type(value) in _LITERALS:
            return value
        if isinstance(value, tuple | list):
            return self.describe(type(value)), [self.describe(item) for item in value]
        if isinstance(value, frozenset):
            return sorted(repr(self.describe(item)) for item in value)
        if isinstance(value, np.ndarray | np.generic):  # their repr depends on the print options
            return repr(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()
        if isinstance(value, CodeType):
            arguments = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return value.co_code, value.co_names, arguments, self.describe(value.co_consts)
        if isinstance(value, enum.Enum):
            return self.describe(type(value)), value.name
        if name := _library_name(value):
            return name
        if isinstance(value, FunctionType | ModuleType):
            if value in self._seen:
                return "seen", self._seen.index(value)
            self._seen.append(value)
            return self._module(value) if isinstance(value, ModuleType) else self._function(value)
        if isinstance(value, type):
            return self._class(value)
        return self._object(value)

    def _function(self, function: FunctionType) -> object:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        if isinstance(known := vars(function).get("fingerprint"), Fingerprint):
            self.complete &= known.complete
            return known.digest
        if str(function.__module__).startswith(_OURS):
            return function.__module__, function.__qualname__, self.describe(cells)
        scope = function.__globals__
        read = [(name, scope[name]) for name in names_in(function.__code__) if name in scope]
        return self.describe([function.__code__, read, cells, function.__defaults__])

    def _module(self, module: ModuleType) -> object:
        if isinstance(module, ModuleCopy):
            return self.describe(sorted(vars(module).items()))
        is_known = is_library(module.__name__) or module.__name__.startswith(_OURS)
        return module.__name__ if is_known else self._unknown(module)

    def _class(self, kind: type) -> object:
        """Describe a named tuple or an enum, either of which may be edited and keep its name."""
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            defaults = getattr(kind, "_field_defaults", {})
            return repr(kind), kind._fields, self.describe(list(defaults.items()))
        if issubclass(kind, enum.Enum):
            members = [(name, member.value) for name, member in kind.__members__.items()]
            return repr(kind), issubclass(kind, int), self.describe(members)
        return self._unknown(kind)

    def _object(self, value: object) -> object:
        module = type(value).__module__
        if module.startswith(_OURS) and dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            return self.describe([getattr(value, field.name) for field in fields])
        # Our primitives are named after what they were made for.
        if module.startswith((*_OURS, "numba.core.types.")) or isinstance(value, np.dtype):
            return repr(value)
        return self._unknown(value)

    def _unknown(self, value: object) -> object:
        self.complete = False
        return "unknown", id(value)


def names_in(code: CodeType) -> list[str]:
    """Return the name of every global and attribute that some code, or any within it, reads."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return sorted({*code.co_names, *(name for each in inner for name in names_in(each))})


def fingerprint(value: object) -> Fingerprint:
    """Return a digest that changes whenever code compiled from ``value`` could."""
    describer = _Describer()
    text = repr(describer.describe(value))
    return Fingerprint(hashlib.sha256(text.encode()).hexdigest()[:32], describer.complete)
