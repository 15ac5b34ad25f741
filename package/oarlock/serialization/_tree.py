"""Nested state as JSON text and a flat table of arrays, and back.

What JSON can say exactly stands as itself. Anything else is an object with one key, its kind.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from oarlock._dtypes import Array
from oarlock._runtime import devices
from oarlock.serialization._container import CODES, METADATA, parsing
from oarlock.tensor._convert import as_array, as_reals
from oarlock.tensor._tensor import Tensor, wrap

MAX_DEPTH = 64

Json: TypeAlias = "Mapping[str, Json] | Sequence[Json] | str | float | None"


def _where(path: tuple[object, ...]) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in path)


def _key(key: object, path: tuple[object, ...]) -> str | int:
    if not isinstance(key, str | int | np.integer):
        raise TypeError(f"the keys of {_where(path)} must be strings or integers, not {key!r}")
    return int(key) if isinstance(key, np.integer) else key


# The recursions are not closures, whose cycles would keep the arrays until the collector ran.


class _Splitter:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        #: By the id of an object: its name, and the object, lest the id be used again.
        self._names: dict[int, tuple[str, object]] = {}
        #: The names of complex128 arrays, which safetensors can hold only as pairs of float64.
        self._paired: set[str] = set()

    def _store(self, value: object, path: tuple[object, ...]) -> str:
        if id(value) not in self._names:
            # Other readers of safetensors show these names, and need them to be valid UTF-8.
            name = ".".join(map(str, path)).encode(errors="replace").decode() or "obj"
            while name in self.arrays or name == METADATA:
                name += f"#{len(self.arrays)}"
            is_numpy = type(value) is np.ndarray or isinstance(value, np.memmap | np.generic)
            if is_numpy and np.asarray(value).dtype in CODES:
                array = np.asarray(value)
            else:
                array = devices.move(as_array(_where(path), value, allow_complex=True), "cpu")
            if array.dtype == np.complex128:
                array = as_reals(array)
                self._paired.add(name)
            self.arrays[name] = np.asarray(array, order="C")
            self._names[id(value)] = name, value
        return self._names[id(value)][0]

    def encode(self, value: object, path: tuple[object, ...]) -> Json:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{_where(path[:3])} holds itself or is nested over {MAX_DEPTH} deep")
        if value is None or isinstance(value, str | int):
            return value
        if type(value) is np.ndarray and value.dtype in CODES:
            return {"array": self._store(value, path)}
        if isinstance(value, np.generic) and not isinstance(value, np.complex128):
            return {"scalar": self._store(value, path)}
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": str(value)}
        if isinstance(value, Tensor):
            return {"tensor": self._store(value, path)}
        if devices.is_array(value) and not isinstance(value, np.generic):
            name = self._store(value, path)
            return {"complex" if name in self._paired else "array": name}
        if isinstance(value, Mapping):
            return {"dict": [[_key(k, path), self.encode(v, (*path, k))] for k, v in value.items()]}
        if isinstance(value, list | tuple):
            items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        cure = "save its state_dict()"
        if not hasattr(value, "state_dict"):
            cure = "use arrays, tensors, numbers, strings, None, dicts, lists and tuples"
        raise TypeError(f"cannot save {_where(path)}, of type {type(value).__name__}: {cure}")


def split(obj: object) -> tuple[str, dict[str, Array]]:
    """Return the JSON text of ``obj``, and its arrays by name, C-ordered and on the host."""
    splitter = _Splitter()
    tree = splitter.encode(obj, ())
    return json.dumps(tree, separators=(",", ":"), check_circular=False), splitter.arrays


class _Joiner(NamedTuple):
    arrays: dict[str, Array]
    return_numpy: bool

    def _complex(self, name: str) -> Array:
        pairs = self.arrays[name]
        if pairs.dtype != np.complex128:
            if pairs.dtype != np.float64 or pairs.shape[-1:] != (2,):
                raise ValueError(f"the pairs of {name!r}")
            self.arrays[name] = pairs.view(np.complex128)[..., 0]
        return self.arrays[name]

    def decode(self, node: object, depth: int) -> object:
        if depth > MAX_DEPTH:
            raise ValueError(f"nested over {MAX_DEPTH} deep")
        if type(node) is list:
            return [self.decode(item, depth + 1) for item in node]
        if type(node) is not dict:
            return node
        ((kind, content),) = node.items()
        match kind, content:
            case "tensor", str() if not self.return_numpy:
                return wrap(self.arrays[content])
            case "array" | "tensor", str():
                return self.arrays[content]
            case "complex", str():
                return self._complex(content)
            case "dict", list() if {type(key) for key, _ in content} <= {str, int, bool}:
                return {key: self.decode(item, depth + 1) for key, item in content}
            case "tuple", list():
                return tuple([self.decode(item, depth + 1) for item in content])
            case "float", "inf" | "-inf" | "nan":
                return float(content)
            case "scalar", str():
                return self.arrays[content][()]
        raise ValueError(f"a node of kind {kind!r}")


def join(tree: str, arrays: dict[str, Array], return_numpy: bool) -> object:
    """Undo :func:`split`. An array that is named twice comes back as one."""
    with parsing():
        return _Joiner(arrays, return_numpy).decode(json.loads(tree), 0)
