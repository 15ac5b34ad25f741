"""The forms in which state is stored, and the way from any of them to another.

Arrays of state are known by name. A slot ``m`` is the float array ``m``, or else ``m_codes`` with
``m_scales``. A master weight is ``master_low``, or else the whole float32 ``master``.
"""

import dataclasses
import math
from collections.abc import Callable, Container, Mapping

import numpy as np

from oarlock._dtypes import (
    BLOCK,
    COMPUTE,
    FLOAT_NAMES,
    LARGEST_CODED,
    Array,
    DType,
    bfloat16,
    float32,
    int8,
    int16,
    int32,
)
from oarlock._runtime import devices, layout, lazy

Arrays = Mapping[str, Array]

CODES, SCALES = "_codes", "_scales"
MASTER, MASTER_LOW, EMA = "master", "master_low", "ema"
#: The names of the state that the engine keeps for any rule, and can start afresh at any time.
ENGINE_NAMES = frozenset({MASTER, MASTER_LOW, EMA})


def names_for(slot: str) -> tuple[str, str, str]:
    """Return every name under which some form of a slot is kept."""
    return slot, slot + CODES, slot + SCALES


def has_slot(slot: str, fallback: str | None, names: Container[str]) -> bool:
    """Say whether some names include a form of a slot, or of the one that it falls back on."""
    return any(name in names for each in (slot, fallback) if each for name in names_for(each))


def _vector(array: Array, dtype: DType) -> Array:
    """Return an array's elements on the host, in their logical order."""
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(devices.move(array, "cpu"), dtype).reshape(-1)


def _scales_shape(shape: tuple[int, ...], by_slice: bool) -> tuple[int, ...]:
    if by_slice and shape:
        return shape[0], -(-math.prod(shape[1:]) // BLOCK)
    return (-(-math.prod(shape) // BLOCK),)


def span_of(codes: Array, scales: Array) -> int:
    """Return after how many codes a new block starts: a slice of the first axis, or them all."""
    return math.prod(codes.shape[1:]) if scales.ndim == 2 else codes.size


def _run(kernel: Callable[..., None], values: Array, codes: Array, scales: Array) -> None:
    """Encode or decode. Whatever the kernel writes must be contiguous, and on the host."""
    vectors = _vector(values, bfloat16), _vector(codes, int8), _vector(scales, int32)
    if codes.size:
        kernel(*map(devices.address, vectors), codes.size, span_of(codes, scales))


def values_of(slot: str, arrays: Arrays) -> Array | None:
    """Return a slot's floats, which are a copy on the host if it is encoded, or None."""
    if slot in arrays or slot + CODES not in arrays:
        return arrays.get(slot)
    codes, scales = arrays[slot + CODES], arrays[slot + SCALES]
    values = np.empty(codes.shape, bfloat16)
    _run(lazy.module("_kernels.block_codes").decode_all, values, codes, scales)
    return values


def _require(label: str, array: Array, is_right_type: bool, types: str, *shapes: object) -> None:
    if not is_right_type:
        raise TypeError(f"{label} must be {types}, not {array.dtype}")
    if list(array.shape) not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{label} must have shape {wanted}, not {list(array.shape)}")


@dataclasses.dataclass(frozen=True)
class Floats:
    """A slot that the kernels need as one array of floats."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    order: layout.Order
    #: A number or an array to start from.
    initial: float | Array = 0.0
    #: The slot to start from instead, if the state has it.
    fallback: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """Every name that some form of it may have."""
        return names_for(self.name)

    def is_in(self, arrays: Mapping[str, object]) -> bool:
        """Say whether some arrays hold it in any form."""
        return any(name in arrays for name in self.names)

    def check(self, arrays: Arrays, labels: Mapping[str, str]) -> None:
        """Refuse a user's arrays for it, which errors call by their labels, if they do not fit."""
        _, codes, scales = names_for(self.name)
        if self.name in arrays:
            array = arrays[self.name]
            is_float = array.dtype in COMPUTE
            _require(labels[self.name], array, is_float, FLOAT_NAMES, list(self.shape))
        elif (codes in arrays) != (scales in arrays):
            raise ValueError(f"{labels[codes]} and {labels[scales]} must be given together")
        elif codes in arrays:
            array = arrays[codes]
            _require(labels[codes], array, array.dtype == int8, "int8", list(self.shape))
            array = arrays[scales]
            shapes = [list(_scales_shape(self.shape, by_slice)) for by_slice in (False, True)]
            _require(labels[scales], array, array.dtype == int32, "int32", *shapes)

    def _placed(self, value: float | Array, place: str) -> Array:
        """Return an array that the kernels can use and that holds these values, new if need be."""
        if not isinstance(value, float):
            form = value.shape, value.dtype, devices.place_of(value)
            if form == (self.shape, self.dtype, place) and layout.is_dense(value, self.order):
                return value
        return self._filled(value, place)

    def _filled(self, value: float | Array, place: str) -> Array:
        array = layout.zeros(self.shape, self.dtype, self.order, place)
        with devices.using(place):
            if not isinstance(value, float):
                array[...] = devices.move(value, place)
            elif value:
                array[...] = value
        return array

    def copied(self, arrays: Arrays, place: str) -> dict[str, Array]:
        """Return what `fitted` does, but never one of the given arrays."""
        fitted = self.fitted(arrays, place)
        for name, array in fitted.items():
            if array is arrays.get(name):
                order = self.order if array.shape == self.shape else layout.logical_order(array)
                fitted[name] = Floats(name, array.shape, array.dtype, order)._filled(array, place)
        return fitted

    def assign(self, arrays: Arrays, values: Array) -> None:
        """Write floats, or one for all, into its arrays."""
        target = arrays[self.name]
        place = devices.place_of(target)
        with devices.using(place), np.errstate(over="ignore"):
            target[...] = devices.move(values.astype(target.dtype, copy=False), place)

    def _start(self, arrays: Arrays) -> float | Array:
        fallback = values_of(self.fallback, arrays) if self.fallback else None
        return self.initial if fallback is None or fallback.shape != self.shape else fallback

    def fitted(self, arrays: Arrays, place: str) -> dict[str, Array]:
        """Return its arrays on ``place``, with the values of any form of it among some others."""
        own = values_of(self.name, arrays)
        if own is not None and own.shape == self.shape:
            return {self.name: self._placed(own, place)}
        return {self.name: self._filled(self._start(arrays), place)}


@dataclasses.dataclass(frozen=True)
class Codes(Floats):
    """A slot that the kernels need as 8-bit codes."""

    #: Whether each slice of the first axis has blocks of its own.
    by_slice: bool = False

    def fitted(self, arrays: Arrays, place: str) -> dict[str, Array]:
        _, codes_name, scales_name = self.names
        shape = _scales_shape(self.shape, self.by_slice)
        codes_form = Floats(codes_name, self.shape, int8, self.order)
        scales_form = Floats(scales_name, shape, int32, tuple(range(len(shape))))
        codes, scales = arrays.get(codes_name), arrays.get(scales_name)
        is_encoded = codes is not None and scales is not None and self.name not in arrays
        if not (is_encoded and (codes.shape, scales.shape) == (self.shape, shape)):  # type: ignore[union-attr]
            own = values_of(self.name, arrays)
            value = self._start(arrays) if own is None or own.shape != self.shape else own
            codes, scales = self._encoded(value, codes_form, scales_form)
        assert codes is not None
        assert scales is not None
        return {
            codes_name: codes_form._placed(codes, place),
            scales_name: scales_form._placed(scales, place),
        }

    def assign(self, arrays: Arrays, values: Array) -> None:
        given = {self.name: np.broadcast_to(devices.move(values, "cpu"), self.shape)}
        for name, encoded in self.fitted(given, "cpu").items():
            Floats(name, encoded.shape, encoded.dtype, self.order).assign(arrays, encoded)

    def _encoded(
        self, value: float | Array, codes_form: Floats, scales_form: Floats
    ) -> tuple[Array, Array]:
        codes, scales = codes_form._filled(0.0, "cpu"), scales_form._filled(0.0, "cpu")
        if not codes.size or (isinstance(value, float) and not value):
            return codes, scales
        given = np.array(value) if isinstance(value, float) else devices.move(value, "cpu")
        values = _vector(np.broadcast_to(given, self.shape), bfloat16)
        if not np.abs(values).max() <= LARGEST_CODED:
            raise ValueError(
                f"{self.name} holds a number that is not finite or is above {LARGEST_CODED:.2g}, "
                "which 8 bits cannot store; use moment_bits=32"
            )
        _run(lazy.module("_kernels.block_codes").encode_all, values, codes, scales)
        return codes, scales


def _resized(low: Array, dtype: DType) -> Array:
    """Return low bits in one of their two types."""
    if low.dtype == dtype:
        return low
    wide = _vector(low, int32)
    resized = wide << 8 if dtype == int16 else np.minimum((wide + 128) >> 8, 127)
    return resized.astype(dtype).reshape(low.shape)


@dataclasses.dataclass(frozen=True)
class LowBits(Floats):
    """The bits of a master weight that its 16-bit weight lacks."""

    weight_type: DType = float32

    @property
    def names(self) -> tuple[str, ...]:
        return MASTER, MASTER_LOW

    def check(self, arrays: Arrays, labels: Mapping[str, str]) -> None:
        if (array := arrays.get(MASTER)) is not None:
            _require(labels[MASTER], array, array.dtype in COMPUTE, FLOAT_NAMES, list(self.shape))
        elif (array := arrays.get(MASTER_LOW)) is not None:
            is_low = array.dtype in (int16, int8)
            _require(labels[MASTER_LOW], array, is_low, "int16 or int8", list(self.shape))

    def fitted(self, arrays: Arrays, place: str) -> dict[str, Array]:
        low = arrays.get(MASTER_LOW)
        if (whole := arrays.get(MASTER)) is not None:
            low = np.empty(whole.size, int16)
            split = lazy.module("_kernels.masters").array_splitter(self.weight_type)
            split(_vector(whole, float32), low)
            low = low.reshape(whole.shape)
        if low is None or low.shape != self.shape:
            return {MASTER_LOW: self._filled(0.0, place)}
        return {MASTER_LOW: self._placed(_resized(low, self.dtype), place)}


def masters_of(weights: Array, low: Array) -> Array:
    """Return, on the host, the float32 masters that 16-bit weights and their low bits make.

    Each rounds to its weight. A tie of 24 bits need not, so it is moved by float32's last bit.
    """
    low = _resized(low, int16)
    masters = _vector(weights, float32)
    join = lazy.module("_kernels.masters").array_joiner(weights.dtype)
    join(masters, _vector(low, int16))
    return masters.reshape(weights.shape)
