"""Checking the arrays of `functional.adam_` and `functional.adamw_`, and stepping on them."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from oarlock import _writes
from oarlock._adapters import FRAMEWORKS, framework_of
from oarlock._adapters.gradients import converted
from oarlock._dtypes import COMPUTE, FLOAT_NAMES, Array, DType, bfloat16, float32, float64
from oarlock._engine.descriptor import GRAD, PARAM
from oarlock._runtime import devices, lazy, overlap
from oarlock.optimizer._machinery.checks import non_negative, step_count
from oarlock.optimizer._machinery.parameters import check_writable
from oarlock.optimizer._machinery.stepper import Stepper
from oarlock.tensor import SparseRows, Tensor
from oarlock.tensor._convert import contents

if TYPE_CHECKING:
    from oarlock._engine.single import SingleStep

#: The arrays of a call, in the order of a descriptor's addresses. All but the first are written.
_NAMES = ("grad", "param", "master", "moment1", "moment2", "moment2_max")
_OPTIONAL = ("master", "moment2_max")


class _Described(Protocol):
    _stepper: Stepper


class _Steps(threading.local):
    """Each thread has its own, since a step's descriptor is filled in anew for each call."""

    def __init__(self) -> None:
        self.by_kind: dict[Hashable, SingleStep] = {}


_steps = _Steps()


def _writable(name: str, value: object) -> Array:
    if isinstance(value, Tensor):
        return contents(value)
    if not devices.is_array(value):
        raise TypeError(
            f"{name} is updated in place, so it must be an array or a Tensor, "
            f"not {type(value).__name__}"
        )
    return devices.adopt(value)


def _compiled(
    cls: Callable[..., _Described], place: str, penalized: bool, *dtypes: DType | None
) -> "SingleStep":
    """Check the type of each array, and return their step."""
    grad, param, master, *moments = dtypes
    if grad is None or param is None or param not in COMPUTE:
        raise TypeError(f"param must be {FLOAT_NAMES}, not {param}")
    if master is not None and (master != float32 or param.itemsize != 2):
        raise TypeError(
            f"master must be float32 and param 16-bit, but they are {master} and {param}"
        )
    allowed = (float32, bfloat16) if COMPUTE[param] == float32 else (float64,)
    types = dict(zip(_NAMES[-len(moments) :], moments, strict=True))
    for name, dtype in types.items():
        if dtype is not None and dtype not in allowed:
            wanted = " or ".join(map(str, allowed))
            raise TypeError(f"{name} must be {wanted} for a {param} param, not {dtype}")
    model = cls(
        parameters=[devices.zeros((1,), param, place)],
        amsgrad=types["moment2_max"] is not None,
        moment_bits=16,
    )
    (record,) = model._stepper.records
    assert record.update is not None
    slots = (slot._replace(low_precision=types[slot.name] == bfloat16) for slot in record.slots)
    record.update.slots = tuple(slots)
    record.options.master = master
    record.options.l2 = float(penalized)
    step: SingleStep = lazy.module("_engine.single").SingleStep(record, grad)
    return step


def _check_apart(arrays: list[Array | None]) -> None:
    pairs = zip(_NAMES[PARAM:], arrays[PARAM:], strict=True)
    named = {name: array for name, array in pairs if array is not None}
    for name, array in named.items():
        check_writable(name, array)
    clash = overlap.among(list(named.values()))
    if clash is not None:
        raise ValueError(f"{list(named)[clash]} overlaps another array; give each its own memory")


def update(
    cls: Callable[..., _Described],
    arrays: list[Any],
    step: object,
    rate: object,
    l2: float,
    settings: dict[str, float],
) -> None:
    """Check a call's arrays, which replace what was given in the list, and update them."""
    step = step_count("step", step, 1)
    rate = non_negative("learning_rate", rate)
    foreign: list[tuple[str, object]] = []
    given_grad = arrays[GRAD]
    for index in range(PARAM, len(_NAMES)):
        array = arrays[index]
        if type(array) is not np.ndarray:
            if array is None and _NAMES[index] in _OPTIONAL:
                continue
            if framework := framework_of(array):
                foreign.append((framework, array))
            array = arrays[index] = _writable(_NAMES[index], array)
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise ValueError(f"{_NAMES[index]} is read-only; pass a copy")
    param = arrays[PARAM]
    kind, shape, device = type(param), param.shape, param.device
    if type(given_grad) is not kind or given_grad.dtype not in COMPUTE:
        grad = converted("grad", given_grad, param)
        arrays[GRAD] = grad.to_dense(len(param)) if isinstance(grad, SparseRows) else grad
    dtypes: list[DType | None] = []
    for name, array in zip(_NAMES, arrays, strict=True):
        dtypes.append(None if array is None else array.dtype)
        if array is not None and (type(array), array.shape, array.device) != (kind, shape, device):
            raise ValueError(
                f"{name} has shape {list(array.shape)} on {devices.place_of(array)}, but param "
                f"has shape {list(shape)} on {devices.place_of(param)}"
            )
    place = devices.place_of(param)
    key = cls, place, l2 > 0, *dtypes
    if (single := _steps.by_kind.get(key)) is None:
        single = _steps.by_kind[key] = _compiled(cls, place, l2 > 0, *dtypes)
    single.set_numbers(settings, l2)
    if place == "cpu":
        _run(single, arrays, step, rate)
    else:
        with contextlib.ExitStack() as stack:
            for name in filter(None, {framework_of(given_grad), *dict(foreign)}):
                stack.enter_context(FRAMEWORKS[name].gpu_context(place))
            _run(single, arrays, step, rate)
    _writes.record([_writes.stamp_of(array) for array in arrays[PARAM:] if array is not None])
    for name, tensor in foreign:
        FRAMEWORKS[name].mark_written([tensor])
    if single.take_report():
        message = "some elements of param kept their values, as their update was not finite"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _run(single: "SingleStep", arrays: list[Any], step: int, rate: float) -> None:
    if arrays[PARAM].size and not single.try_dense(arrays, step, rate):
        _check_apart(arrays)
        single.through_copies(arrays, step, rate)
