"""All the arithmetic of a step, as scalar functions that every device compiles.

The streams of a row are its gradient, parameter, master weights, four slots and direction.
"""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock._dtypes import COMPUTE, DType, bfloat16, float16, float32, float64
from oarlock._engine import streams
from oarlock._engine.description import MAX_SLOTS, Rule, Variant
from oarlock._engine.streams import add_square, write_tuple
from oarlock._engine.table import FRONT, NARROW, ROW, SETTINGS, WIDE
from oarlock._kernels import codecs
from oarlock._kernels.codecs import mix
from oarlock._runtime import memory
from oarlock._runtime.compiler import foreign, scalar
from oarlock._runtime.memory import store

Scalar = Callable[..., Any]
row_at = memory.records(ROW)


@scalar
def begin(row: Any, norm: float, unscale: float) -> None:
    """Count a step of a row, and work out its gradient's factor from the norm that clips it."""
    if row.laps:
        row.slot0 = row.ring + row.step % row.laps * row.lap_bytes
    row.step += 1
    row.held = 0
    row.param_norm = row.direction_norm = 0.0
    clipped = norm * unscale > row.clip_norm
    row.scale = row.gain * (row.clip_norm / norm if clipped else unscale)


@scalar
def _report(row: Any) -> None:
    """Tell the host that a row had a result that was not finite. Many threads may do so at once."""
    store(row.report, 0, np.int64(1))


@scalar
def _hold(row: Any) -> None:
    """Leave a whole tensor and its state out of this step."""
    row.held = 1
    _report(row)


@functools.cache
def settler(rule: Rule) -> Scalar:
    """Return ``settle(address, rate)``, which writes this step's constants into a row."""
    coefficients, reduces = foreign(rule.coefficients), rule.reduces
    read_settings = streams.tuple_reader(float64, rule.setting_count)

    @scalar
    def settle(address: int, rate: float) -> None:
        row = row_at(address, 0)
        given = (rate * row.rate_factor, np.float64(row.step)) + read_settings(address + SETTINGS)
        if reduces:
            if not row.param_norm + row.direction_norm < math.inf:
                _hold(row)
            own = coefficients(*(given + (row.param_norm, row.direction_norm)))
        else:
            own = coefficients(*given)
        constants = (row.scale, row.low * row.gain, row.high * row.gain, row.l1, row.l2, 1.0) + own
        write_tuple(address + WIDE, constants, np.float64)
        write_tuple(address + NARROW, constants, np.float32)

    return settle


@scalar
def _scrambled(bits: Any) -> Any:
    """Return 32 bits that look unrelated to those of any neighbouring number."""
    return mix(mix(np.uint32(bits), np.uint32(0x21F0AAAD)), np.uint32(0x735A2D97))


@functools.cache
def _keeper(kind: DType | None, position: int) -> Scalar:
    """Return ``keep(value, noise)``, the value to store in a slot of the given type."""
    if kind is not None and kind.itemsize == 2:
        flush, rounded = _keeper(float32, 0), codecs.STOCHASTIC[kind]
        # Each slot takes other bits of the element's noise.
        spread = np.uint32((0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F)[position])

        @scalar
        def keep_narrow(value: Any, noise: Any) -> Any:
            return rounded(flush(value, noise), mix(noise, spread))

        return keep_narrow
    if position or kind is None:
        return _keeper(kind or float32, 0)
    real, tiny = kind.type, np.finfo(kind).smallest_normal

    @scalar
    def keep(value: Any, noise: Any) -> Any:
        # A moment that decays to a subnormal would stay there and slow every later step.
        return real(0) if abs(value) < tiny else real(value)

    return keep


@dataclasses.dataclass(frozen=True)
class Pass:
    """One pass over a row, for a device to wrap in its own loop.

    It reads the streams whose type is given in ``reads``, calls ``element(values, constants,
    index)`` with the ``constants(address)`` of the row, and stores the result by ``writes``.
    The gradient is never written, so the first value of a result says instead whether the element
    was spoiled; if any was, the loop calls ``on_spoiled(row)``.

    A pass with no ``writes`` yields two numbers per element, whose norms are wanted.
    """

    reads: streams.Kinds
    writes: streams.Kinds | None
    real: DType
    constants: Scalar
    element: Scalar
    on_spoiled: Scalar = _report


@scalar
def addresses(address: int, param: int, grad: int) -> Any:
    """Return the addresses of a row's streams."""
    row = row_at(address, 0)
    return grad, param, row.master, row.slot0, row.slot1, row.slot2, row.slot3, row.direction


@scalar
def _no_constants(address: int) -> Any:
    return address


@scalar
def _gradient(values: Any, constants: Any, index: int) -> Any:
    return values[0], values[1]


@functools.cache
def norm_pass(grad: DType) -> Pass:
    """Return the pass that measures a gradient."""
    return Pass((grad, *[None] * 7), None, COMPUTE[grad], _no_constants, _gradient)


def _constants(variant: Variant) -> Scalar:
    offset = WIDE if variant.real == float64 else NARROW
    own_offset = offset + FRONT * variant.real.itemsize
    read_front = streams.tuple_reader(variant.real, FRONT)
    read_own = streams.tuple_reader(variant.real, variant.rule.coefficient_count)
    # A float64 gradient is scaled before it is narrowed, as it may be too large until then.
    wide, noisy = variant.grad == float64, _is_noisy(variant)

    @scalar
    def constants(address: int) -> Any:
        row, front = row_at(address, 0), read_front(address + offset)
        scale = row.scale if wide else front[0]
        key = _scrambled(_scrambled(row.step) + row.seed) if noisy else np.uint32(0)
        return scale, front, read_own(address + own_offset), key

    return constants


def _is_noisy(variant: Variant) -> bool:
    rounded = (*variant.slots, None if variant.master else variant.param)
    return any(kind is not None and kind.itemsize == 2 for kind in rounded)


@functools.cache
def _refiner(kind: DType, shared: bool) -> Scalar:
    """Return ``refined(weight, master)``, the exact value that a 16-bit weight stands for."""
    nearest, spacing = codecs.NEAREST[kind], np.float32(np.spacing(kind.type(1)))

    @scalar
    def follow(weight: Any, master: Any) -> Any:
        return master if nearest(master) == weight else weight  # someone has overwritten it

    @scalar
    def carry(weight: Any, master: Any) -> Any:
        # Another optimizer moves the weight too. Each keeps what its own roundings left out.
        rounded = nearest(master)
        rest = master - rounded
        return (
            weight + rest if (rounded == weight) | (abs(rest) <= spacing * abs(weight)) else weight
        )

    return carry if shared else follow


@scalar
def _add_nothing(total: Any, value: Any) -> Any:
    return total


@scalar
def _add_size(total: Any, value: Any) -> Any:
    return total + abs(value)


def _state_sizer(variant: Variant) -> Scalar:
    """Return a function that sums the magnitudes of those of four slots that must stay finite.

    One test of a sum is much cheaper than one of each term.
    """
    stored = zip(variant.slots, variant.rule.finite_slots, strict=True)
    checked = [kind is not None and finite for kind, finite in stored] + [False] * MAX_SLOTS
    add0, add1, add2, add3 = (_add_size if each else _add_nothing for each in checked[:MAX_SLOTS])
    real = variant.real.type
    nothing = real(-0.0)  # unlike 0.0, adding it is compiled away

    @scalar
    def size(slots: Any) -> Any:
        first_two = add1(add0(nothing, real(slots[0])), real(slots[1]))
        return add3(add2(first_two, real(slots[2])), real(slots[3]))

    return size


def _bounds(variant: Variant) -> tuple[Any, Any]:
    """Return a factor on a weight's magnitude, and the largest sum that rounding leaves finite."""
    real = variant.real.type
    if variant.param == float16:  # its range is stretched to about that of the state
        return real(2.0**111), real(65504 * 2.0**111)
    narrow = bfloat16 in (variant.param, *(kind for kind in variant.slots if kind is not None))
    return real(1), real(255 * 2.0**120 if narrow else np.finfo(real).max)


def _conditioner(variant: Variant) -> Scalar:
    """Return the function from stored values to the first three arguments of a rule."""
    real, penalized, end = variant.real.type, variant.penalized, 3 + len(variant.slots)
    has_master = variant.master
    refined: Any = _refiner(variant.param, variant.shared) if has_master else None

    @scalar
    def conditioned(values: Any, constants: Any) -> Any:
        param, grad = values[1], real(values[0] * constants[0])
        if has_master:
            param = refined(param, values[2])
        if penalized:
            _, low, high, l1, l2, _ = constants[1]
            zero = real(0)
            grad = low if grad < low else high if grad > high else grad
            grad += l1 if param > zero else -l1 if param < zero else zero
            grad += l2 * param if l2 > zero else zero
        return param, grad, values[3:end]

    return conditioned


def _stored(variant: Variant) -> streams.Kinds:
    """Return the types of the streams from the parameter to the last slot."""
    unused = (None,) * (MAX_SLOTS - len(variant.slots))
    return variant.param, float32 if variant.master else None, *variant.slots, *unused


@functools.cache
def update_pass(variant: Variant) -> Pass:
    """Return the pass that applies the rule, to each element whose results are all finite."""
    state_size, (stretch, limit) = _state_sizer(variant), _bounds(variant)
    rule, conditioned = foreign(variant.rule.update), _conditioner(variant)
    transformed = variant.rule.direction is not None and not variant.rule.reduces
    stochastic: Any = None if variant.master else codecs.STOCHASTIC.get(variant.param)
    nearest: Any = codecs.NEAREST.get(variant.param)
    has_master, wide = variant.master, variant.param.itemsize > 2
    rounds, noisy, real = stochastic is not None, _is_noisy(variant), variant.real.type
    keep0, keep1, keep2, keep3 = (
        _keeper(kind or variant.real, position)
        for position, kind in enumerate(_stored(variant)[2:])
    )

    @scalar
    def update(values: Any, constants: Any, index: int) -> Any:
        param, grad, state = conditioned(values, constants)
        if transformed:
            new, kept = rule(param, grad, state + (values[7],), constants[2])
        else:
            new, kept = rule(param, grad, state, constants[2])
        noise = _scrambled(index + constants[3]) if noisy else constants[3]
        exact = real(new)
        weight = stochastic(exact, noise) if rounds else nearest(exact) if has_master else exact
        padded = kept + (grad, grad, grad, grad)  # the padding is never stored
        first_slots = keep0(padded[0], noise), keep1(padded[1], noise)
        slots = first_slots + (keep2(padded[2], noise), keep3(padded[3], noise))
        finite = state_size(padded) + abs(exact) * stretch <= limit
        # A 1 that LLVM cannot see keeps it from a masked store, which AMD's processors run slowly.
        old = (values[0], values[1] * constants[1][5]) + values[2:] if wide else values
        return streams.new_if(finite, (grad, weight, exact) + slots + (grad,), old)

    reads = (variant.grad, *_stored(variant), variant.real if transformed else None)
    return Pass(reads, (None, *_stored(variant), None), variant.real, _constants(variant), update)


@functools.cache
def direction_pass(variant: Variant) -> Pass:
    """Return the pass that measures the rule's direction, or writes it out to be transformed."""
    assert variant.rule.direction is not None
    direction, conditioned = foreign(variant.rule.direction), _conditioner(variant)
    rule, reduces = foreign(variant.rule.update), variant.rule.reduces
    state_size, real = _state_sizer(variant), variant.real.type

    @scalar
    def measure(values: Any, constants: Any, index: int) -> Any:
        param, grad, state = conditioned(values, constants)
        value = direction(param, grad, state, constants[2])
        # State that would overflow spoils the norm, and so holds the whole tensor back.
        kept = rule(param, grad, state, constants[2])[1]
        return param + real(0) * state_size(kept + (grad, grad, grad, grad)), value

    @scalar
    def write(values: Any, constants: Any, index: int) -> Any:
        param, grad, state = conditioned(values, constants)
        value = real(direction(param, grad, state, constants[2]))
        return streams.new_if(abs(value) < np.float32(np.inf), values[:7] + (value,), values)

    reads, constants = (variant.grad, *_stored(variant), None), _constants(variant)
    if reduces:
        return Pass(reads, None, variant.real, constants, measure)
    return Pass(reads, (*[None] * 7, variant.real), variant.real, constants, write, _hold)


@functools.cache
def squares_adder(real: DType) -> Scalar:
    """Return ``add(totals, pair, shrink)``, which adds two squares to two float64 totals."""
    may_overflow = real == float64

    @scalar
    def add(totals: Any, pair: Any, shrink: float) -> Any:
        first = add_square(totals[0], pair[0] * shrink if may_overflow else pair[0])
        return first, add_square(totals[1], pair[1] * shrink if may_overflow else pair[1])

    return add


def rooted(squares: Scalar, real: DType) -> Scalar:
    """Turn a function that sums squares, whose last argument is ``shrink``, into one for norms."""
    may_overflow = real == float64

    @scalar
    def measure(where: Any, constants: Any, one: int, other: int) -> Any:
        shrink = 1.0
        while True:
            first, second = squares(where, constants, one, other, shrink)
            if not may_overflow or shrink < 1.0 or first + second < math.inf:
                return math.sqrt(first) / shrink, math.sqrt(second) / shrink
            shrink = 2.0**-600

    return measure


def measurer(work: Pass) -> Scalar:
    """Return ``measure(addresses, constants, start, stop)``: the two norms over a range."""
    read, element = streams.reader(work.reads, work.real), work.element
    add = squares_adder(work.real)

    @scalar
    def squares(where: Any, constants: Any, start: int, stop: int, shrink: float) -> Any:
        totals = (0.0, 0.0)
        for index in range(start, stop):
            totals = add(totals, element(read(where, index), constants, index), shrink)
        return totals

    return rooted(squares, work.real)
