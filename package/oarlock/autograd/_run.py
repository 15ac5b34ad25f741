"""Computing a primitive on arrays of any place and width: by kernels, or else by NumPy or CuPy."""

import operator
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from oarlock._dtypes import COMPUTE, Array, float32
from oarlock._runtime import devices, lazy
from oarlock.autograd._primitive import Kernels, Primitive
from oarlock.tensor._convert import widen
from oarlock.tensor._sparse import Gradient, SparseRows

if TYPE_CHECKING:
    from oarlock._kernels.operations.routines import Routine

#: All that a routine depends on in an operand.
form_of = operator.attrgetter("__class__", "shape", "strides", "dtype")

_size = operator.attrgetter("size")
#: With fewer elements, NumPy moves them in less time than a new form takes to record.
_LARGE = 2**17
_MOST_ROUTINES = 4096
#: By the primitive, its attributes and the forms of its operands, which have passed its checks.
_routines: "dict[Hashable, Routine | None]" = {}


def kernels() -> Kernels:
    """Return the library of kernels, which the first call loads."""
    return cast(Kernels, lazy.module("_kernels.operations.library"))


def is_on_host(array: object) -> bool:
    """Say whether this is a plain NumPy array or scalar."""
    return type(array) is np.ndarray or isinstance(array, np.generic)


def _place_of(primitive: Primitive, arrays: Sequence[Array]) -> str:
    placed = [array for array in arrays if not isinstance(array, np.generic)] or arrays
    place = devices.place_of(placed[0])
    for array in placed[1:]:
        if devices.place_of(array) != place:
            raise ValueError(
                f"{primitive.name} got one operand on {place} and another on "
                f"{devices.place_of(array)}; move one with .cpu() or .cuda()"
            )
    return place


def _recorded(
    primitive: Primitive, arrays: Sequence[Array], attributes: dict[str, object]
) -> "Routine | None":
    """Check some operands, and return the routine for their forms if there is one."""
    if primitive.checks:
        primitive.infer(*arrays, **attributes)
    native, on_gpu = primitive.native, not all(map(is_on_host, arrays))
    assert native is not None
    if (on_gpu and not native.on_gpu) or not native.applies(*arrays, **attributes):
        return None
    library = lazy.module("_kernels.operations.library")
    routine: Routine = library.record(
        lambda *views: [native.record(library, *views, **attributes)], arrays, on_gpu=on_gpu
    )
    if not on_gpu:
        return routine

    def run_on_gpu(operands: Sequence[Array]) -> list[Array] | None:
        with devices.using(_place_of(primitive, operands)):
            if native.validate:  # a kernel there could not report in time
                native.validate(*operands, **attributes)
            return routine(operands)

    return run_on_gpu


def run(primitive: Primitive, *arrays: Gradient, **attributes: object) -> Any:
    """Compute a primitive, having checked its operands."""
    native = primitive.native
    if (
        native is None
        or native.alone == "never"
        or SparseRows in map(type, arrays)
        or (native.alone == "if large" and sum(map(_size, arrays)) < _LARGE)
    ):
        if primitive.checks:
            primitive.infer(*arrays, **attributes)
        return _run_forward(primitive, arrays, attributes)
    dense: tuple[Array, ...] = arrays  # type: ignore[assignment]
    key = (primitive, *map(form_of, dense), *attributes.items())
    try:
        routine = _routines.get(key)
    except TypeError:  # Python 3.11 cannot hash a slice
        key = (*key[: 1 + len(dense)], repr(attributes))
        routine = _routines.get(key)
    if routine is None and key not in _routines:
        if len(_routines) >= _MOST_ROUTINES:
            _routines.clear()
        routine = _routines[key] = _recorded(primitive, dense, attributes)
    if routine is None:
        return _run_forward(primitive, arrays, attributes)
    results = routine(dense)
    if results is None:
        assert native.validate is not None
        native.validate(*arrays, **attributes)
        raise RuntimeError(f"an operand of {primitive.name} changed while it was being read")
    return results[0]


def _run_forward(primitive: Primitive, arrays: Sequence[Any], attributes: dict[str, object]) -> Any:
    assert primitive.forward is not None
    if primitive.takes == "raw":
        return primitive.forward(None, *arrays, **attributes)
    with np.errstate(all="ignore"):
        for array in arrays:
            if type(array) is not np.ndarray or (
                array.itemsize == 2 and primitive.takes != "stored"
            ):
                return _run_anywhere(primitive, arrays, attributes)
        result = primitive.forward(np, *arrays, **attributes)
    return np.asarray(result) if isinstance(result, np.generic) else result


def _run_anywhere(
    primitive: Primitive, arrays: Sequence[Any], attributes: dict[str, object]
) -> Any:
    assert primitive.forward is not None
    place, narrow = _place_of(primitive, arrays), None
    module = (
        np if place == "cpu" else devices.namespace(next(a for a in arrays if not is_on_host(a)))
    )
    with devices.using(place):
        if primitive.takes == "widened":
            narrow = next((a.dtype for a in arrays if a.itemsize == 2 and a.dtype in COMPUTE), None)
        if primitive.takes != "stored":
            arrays = tuple(map(widen, arrays))
        result = primitive.forward(module, *arrays, **attributes)
        if not hasattr(result, "dtype"):  # SparseRows
            return result
        if narrow is not None and result.dtype == float32:
            result = result.astype(narrow)
        return devices.mark(result, place)
