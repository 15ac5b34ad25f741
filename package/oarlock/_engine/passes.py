"""The passes of one variant: a rule's scalar functions, wrapped in all that the engine adds.

Each reads the gradient, the parameter, the master weight, the moving average, and then the
fields of ``state``.
"""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import functools
from collections.abc import Callable

import numpy as np

from oarlock._dtypes import COMPUTE, DType, float64, int8, int64
from oarlock._engine import rounding
from oarlock._engine.declarations import Reduction, Transform, is_single, names_of
from oarlock._engine.descriptor import ADDRESSES, FRONT, GRAD, MASTER, PARAM, Variant, layout_of
from oarlock._engine.rounding import Noise, Seeds
from oarlock._engine.rule import fields_at, named_tuple
from oarlock._engine.scalars import descriptor_at, hold, report
from oarlock._engine.schedule import KEEP, RESULTS, UPDATE_PASS, VALUES, pass_number
from oarlock._kernels import masters
from oarlock._kernels.codecs import scrambled
from oarlock._kernels.passes import axes, blocks
from oarlock._kernels.passes.access import accept_if, tuple_reader
from oarlock._kernels.passes.description import (
    COMBINATIONS,
    ELEMENT,
    INDEXING,
    LISTED,
    NORM,
    Addresses,
    Map,
    Pass,
    Reduce,
    Stream,
    Values,
)
from oarlock._runtime.compiler import foreign, scalar
from oarlock._runtime.structs import WORD

#: The factor on the gradient, the `FRONT` constants, the coefficients and the seeds of the noise.
Constants = tuple[float, Values, Values, Seeds]
#: What a rule is called with: param, grad, state and coefficients.
Arguments = tuple[float, float, Values, Values]
_EMA, _FIRST_FIELD = 3, 4


def _addresses(count: int) -> Callable[[int], Addresses]:
    return tuple_reader(int64, tuple(range(ADDRESSES, ADDRESSES + count)))  # type: ignore[no-any-return]


@scalar
def _no_constants(address: int) -> int:
    return 0


@scalar
def _gradient(values: Values, constants: int, index: int) -> Values:
    return (values[GRAD],)


@functools.cache
def norm_pass(grad: DType, listed: bool) -> Reduce[int]:
    """Return the pass that measures a gradient."""
    return Reduce(
        reads=(Stream(GRAD, grad, LISTED if listed else ELEMENT),),
        real=COMPUTE[grad],
        addresses=_addresses(PARAM + 1),
        constants=_no_constants,
        element=_gradient,
        by=NORM,
        count=1,
    )


def _slot_streams(variant: Variant) -> dict[str, Stream]:
    layout = layout_of(variant.rule)
    streams = {}
    for slot, dtype in zip(variant.rule.slots, variant.slots, strict=True):
        if slot.per in INDEXING:
            position = layout.slots[slot.name]
            indexing = INDEXING.index(slot.per)
            scales = layout.scales[slot.name] if dtype == int8 else None
            streams[slot.name] = Stream(position, dtype, indexing, scales)
    return streams


def _result_stream(variant: Variant, position: int) -> Stream:
    stage = variant.rule.stages[position]
    indexing = INDEXING.index(stage.per) if isinstance(stage, Reduction) else ELEMENT
    address = layout_of(variant.rule).results[str(stage.name)]
    return Stream(address, variant.results[position], indexing)


def _reads(variant: Variant, done: int) -> tuple[Stream, ...]:
    """Return the streams of a pass that follows the first ``done`` stages."""
    fields = _slot_streams(variant)
    for position, stage in enumerate(variant.rule.stages[:done]):
        if not is_single(stage):  # a slot of the same name is read no more
            fields[str(stage.name)] = _result_stream(variant, position)
    return (
        Stream(GRAD, variant.grad, LISTED if variant.listed_grad else ELEMENT),
        Stream(PARAM, variant.param, LISTED if variant.listed_param else ELEMENT),
        Stream(MASTER, variant.master),
        Stream(layout_of(variant.rule).ema, variant.real if variant.averaged else None),
        *fields.values(),
    )


def _noise_source(variant: Variant) -> Callable[[Seeds, int], Noise] | None:
    """Return what gives an element's rounding noise, if any is needed."""
    rounded = (*variant.slots, variant.param if variant.master is None else None)
    if any(dtype is not None and dtype.itemsize == 2 for dtype in rounded):
        return rounding.hashed_noise
    return rounding.quick_noise if int8 in (variant.master, *variant.slots) else None


@scalar
def _key(constants: Constants) -> Noise:
    _, _, _, (key, first) = constants
    return np.uint32(np.int64(key) + np.int64(first))


@functools.cache
def _constants(variant: Variant) -> Callable[[int], Constants]:
    layout = layout_of(variant.rule)
    real = variant.real
    offset = WORD * (layout.wide if real == float64 else layout.narrow)
    read_front = tuple_reader(real, tuple(range(FRONT)))
    read_own = tuple_reader(real, tuple(range(FRONT, FRONT + variant.rule.coefficient_count)))
    # A float64 gradient is scaled before it is narrowed, as it may be too large until then.
    wide = variant.grad == float64
    noisy = _noise_source(variant) is not None

    @scalar
    def constants(address: int) -> Constants:
        descriptor = descriptor_at(address, 0)
        front = read_front(address + offset)
        scale = descriptor.scale if wide else front[0]
        key = scrambled(scrambled(descriptor.step) + descriptor.seed) if noisy else np.uint32(0)
        return scale, front, read_own(address + offset), (key, np.uint32(descriptor.first_element))

    return constants


def _arguments(variant: Variant, done: int) -> Callable[[Values, Constants], Arguments]:
    """Return the function from stored values to the arguments of a rule, or of a later stage."""
    rule = variant.rule
    penalized = variant.penalized
    real: Callable[[float], float] = variant.real.type
    refined = None if variant.master is None else masters.joiner(variant.param, variant.master)
    fields = fields_at(rule.slots, rule.stages[:done])
    state_type = named_tuple("State", fields) if rule.names_state and fields else None
    names = rule.coefficient_names
    coefficients_type = named_tuple("Coefficients", names) if names else None

    @scalar
    def arguments(values: Values, constants: Constants) -> Arguments:
        scale, front, own, _ = constants
        param, grad = values[PARAM], real(values[GRAD] * scale)
        if refined is not None:
            param = refined(param, values[MASTER])  # type: ignore[arg-type]
        if penalized:
            _, low, high, l1, l2, _, _ = front
            zero = real(0)
            grad = low if grad < low else high if grad > high else grad
            grad += l1 if param > zero else -l1 if param < zero else zero
            grad += l2 * param if l2 > zero else zero
        plain = values[_FIRST_FIELD:]
        state = plain if state_type is None else state_type(*plain)
        return param, grad, state, own if coefficients_type is None else coefficients_type(*own)

    return arguments


def update_pass(variant: Variant) -> Map[Constants]:
    """Return the pass that applies the rule, to each element whose results are all finite."""
    rule = foreign(variant.rule.update)
    done = len(variant.rule.stages)
    real: Callable[[float], float] = variant.real.type
    arguments = _arguments(variant, done)
    reads = _reads(variant, done)
    finite = tuple(slot.finite for slot in variant.rule.slots if slot.is_returned)
    dtypes = variant.slots[: len(finite)]
    end = _FIRST_FIELD + len(finite)
    round_slots = rounding.slots_rounder(dtypes, finite, variant.real) if finite else None
    stretch, limit = rounding.bounds(variant.param, dtypes, variant.real)
    round_weight = rounding.weight_rounder(variant.param, variant.master)
    noise_at = _noise_source(variant)
    wide = variant.param.itemsize > 2
    averaged = variant.averaged

    @scalar
    def update(values: Values, constants: Constants, index: int) -> tuple[bool, Values]:
        _, front, _, seeds = constants
        _, _, _, _, _, ema_share, one = front
        new, kept = rule(*arguments(values, constants))
        noise = np.uint32(0) if noise_at is None else noise_at(seeds, index)
        exact = real(new)
        ema = values[_EMA] + ema_share * (exact - values[_EMA])
        # Zero times an average that has overflowed is NaN.
        size = abs(exact + real(0) * ema if averaged else exact) * stretch
        weights = round_weight(exact, noise) + (ema,)
        # A 1 that LLVM cannot see keeps it from a masked store, which AMD's processors run slowly.
        old = (values[PARAM] * one if wide else values[PARAM],) + values[MASTER:end]
        if round_slots is None:
            return accept_if(size <= limit, weights, old)  # type: ignore[no-any-return]
        slots, slots_size = round_slots(kept[:], noise)
        return accept_if(slots_size + size <= limit, weights + slots, old)  # type: ignore[no-any-return]

    return Map(
        reads=reads,
        real=variant.real,
        addresses=_addresses(layout_of(variant.rule).address_count),
        constants=_constants(variant),
        writes=reads[PARAM:end],
        element=update,
        on_rejected=report,
        key=_key,
    )


def _transform_pass(variant: Variant, position: int, stage: Transform) -> Map[Constants]:
    """Return the pass that writes out what a transform is applied to."""
    function = foreign(stage.function)
    arguments = _arguments(variant, position)
    real: Callable[[object], float] = variant.real.type
    layout = layout_of(variant.rule)
    infinity = real(np.inf)

    @scalar
    def write_out(values: Values, constants: Constants, index: int) -> tuple[bool, Values]:
        value = real(function(*arguments(values, constants)))
        return accept_if(abs(value) < infinity, (value,), (real(0),))  # type: ignore[no-any-return]

    return Map(
        reads=_reads(variant, position),
        real=variant.real,
        addresses=_addresses(layout.address_count),
        constants=_constants(variant),
        writes=(Stream(layout.inputs[stage.name], variant.real),),
        element=write_out,
        on_rejected=hold,
    )


def _reduction_pass(variant: Variant, position: int, stage: Reduction) -> Reduce[Constants]:
    function = foreign(stage.function)
    arguments = _arguments(variant, position)
    several = not isinstance(stage.name, str)

    @scalar
    def numbers(values: Values, constants: Constants, index: int) -> Values:
        result = function(*arguments(values, constants))
        return result[:] if several else (result,)  # type: ignore[index, return-value]

    return Reduce(
        reads=_reads(variant, position),
        real=variant.real,
        addresses=_addresses(layout_of(variant.rule).address_count),
        constants=_constants(variant),
        element=numbers,
        by=COMBINATIONS.index(stage.by),
        count=len(names_of(stage)),
    )


@functools.cache
def passes_of(variant: Variant, columns: int) -> dict[int, Pass[Constants]]:
    """Return each pass but `norm_pass`, by its number, where a thread reduces so many columns."""
    passes: dict[int, Pass[Constants]] = {UPDATE_PASS: update_pass(variant)}
    scratch = layout_of(variant.rule).scratch
    slots = _slot_streams(variant)
    for position, stage in enumerate(variant.rule.stages):
        values = pass_number(position, VALUES)
        if isinstance(stage, Transform):
            passes[values] = blocks.decoding(_transform_pass(variant, position, stage))
            continue
        passes[values] = work = blocks.decoding(_reduction_pass(variant, position, stage))
        if is_single(stage):
            continue
        results = _result_stream(variant, position)
        passes[values] = axes.totals_pass(work, results.indexing, scratch, columns)
        if position not in variant.joined:
            passes[pass_number(position, RESULTS)] = axes.results_pass(work, scratch, results, hold)
        if stage.name in slots:
            passes[pass_number(position, KEEP)] = axes.copy_pass(work, results, slots[stage.name])
    return passes
