"""float16 and bfloat16, which Numba does not know, carried as the uint16 of their bits."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from oarlock._dtypes import DType, bfloat16, float16
from oarlock._runtime.compiler import cpu_has, on_gpu, primitive, scalar

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


@primitive(lambda value: np.float32(value).view(np.uint32))
def bits_of(typing: Any, value: Any) -> Any:
    """Return the bits of a float32."""
    return types.uint32(types.float32), lambda c, builder, s, args: builder.bitcast(args[0], _I32)


@primitive(lambda bits: np.uint32(bits).view(np.float32))
def float_of(typing: Any, bits: Any) -> Any:
    """Return the float32 that has these bits."""
    return types.float32(types.uint32), lambda c, builder, s, args: builder.bitcast(args[0], _F32)


def _widen_float16(bits: Any) -> Any:
    magnitude = np.uint32(bits & 0x7FFF)
    wide = np.uint32((magnitude << 13) + (0x70000000 if magnitude >= 0x7C00 else 0x38000000))
    if magnitude < 0x400:
        wide = bits_of(np.float32(np.int32(magnitude)) * np.float32(2.0**-24))
    return float_of(np.uint32(wide | ((bits & 0x8000) << 16)))


def _narrow_float16(value: Any) -> Any:
    bits = np.int64(bits_of(abs(value)))
    narrow = min((bits - 0x38000000 + 0xFFF + ((bits >> 13) & 1)) >> 13, 0x7C00)
    if bits < 0x38800000:  # adding a half leaves the subnormal, rounded, in the low bits
        narrow = bits_of(abs(value) + np.float32(0.5)) - 0x3F000000
    if bits > 0x7F800000:
        narrow = 0x7E00
    return np.uint16(narrow | ((bits_of(value) >> 16) & 0x8000))


def _has_half(context: Any) -> bool:
    return cpu_has(context, "f16c") or cpu_has(context, "fp-armv8")


def _ptx(builder: Any, instruction: str, registers: str, result: Any, value: Any) -> Any:
    kind = ir.FunctionType(result, [value.type])
    return builder.asm(kind, f"{instruction} $0, $1;", registers, [value], side_effect=False)


def decode(context: Any, builder: Any, dtype: DType, bits: Any) -> Any:
    """Emit the float32 that 16 bits of ``dtype`` stand for."""
    if dtype == bfloat16:
        return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)
    if on_gpu(context):
        return _ptx(builder, "cvt.f32.f16", "=f,h", _F32, bits)
    if _has_half(context):
        return builder.fpext(builder.bitcast(bits, ir.HalfType()), _F32)
    return context.compile_internal(builder, _widen_float16, types.float32(types.uint16), [bits])


def encode(context: Any, builder: Any, dtype: DType, value: Any) -> Any:
    """Emit the bits of the ``dtype`` nearest to a float32, ties to even."""
    if dtype == bfloat16:
        bits = builder.bitcast(value, _I32)
        odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        rounded = builder.add(bits, builder.add(odd, _I32(0x7FFF)))
        is_nan = builder.fcmp_unordered("uno", value, value)
        rounded = builder.select(is_nan, _I32(0x7FC00000), rounded)
        return builder.trunc(builder.lshr(rounded, _I32(16)), _I16)
    if on_gpu(context):
        return _ptx(builder, "cvt.rn.f16.f32", "=h,f", _I16, value)
    if _has_half(context):
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16)
    return context.compile_internal(builder, _narrow_float16, types.uint16(types.float32), [value])


def pack(context: Any, builder: Any, dtype: DType, value: Any) -> Any:
    """Emit the bits of a float32 that `NEAREST` or `STOCHASTIC` has already rounded."""
    if dtype == bfloat16:
        return builder.trunc(builder.lshr(builder.bitcast(value, _I32), _I32(16)), _I16)
    return encode(context, builder, dtype, value)


def _mix(bits: Any, factor: Any) -> Any:
    bits = int(bits) % 2**32
    return np.uint32((bits ^ bits >> 15) * int(factor) % 2**32)


@primitive(_mix)
def mix(typing: Any, bits: Any, factor: Any) -> Any:
    """One round of a hash, whose high bits are the best. Numba would widen it to 64 bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.mul(builder.xor(args[0], builder.lshr(args[0], _I32(15))), args[1])

    return types.uint32(types.uint32, types.uint32), emit


@primitive(lambda x, factor, offset: np.uint32((int(x) * int(factor) + int(offset)) % 2**32))
def linear(typing: Any, x: Any, factor: Any, offset: Any) -> Any:
    """Multiply and add in 32 bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.add(builder.mul(args[0], args[1]), args[2])

    return types.uint32(types.uint32, types.uint32, types.uint32), emit


@scalar
def scrambled(bits: int | np.integer[Any]) -> np.uint32:
    """Return 32 bits that look unrelated to those of any neighbouring number."""
    noise: np.uint32 = mix(mix(np.uint32(bits), np.uint32(0x21F0AAAD)), np.uint32(0x735A2D97))
    return noise


def _converters(dtype: DType) -> tuple[Any, Any]:
    @primitive(lambda bits: np.float32(np.uint16(bits).view(dtype)))
    def widen(typing: Any, bits: Any) -> Any:
        return types.float32(types.uint16), lambda c, b, s, args: decode(c, b, dtype, *args)

    @primitive(np.errstate(over="ignore")(lambda v: np.float32(v).astype(dtype).view(np.uint16)))
    def narrow(typing: Any, value: Any) -> Any:
        return types.uint16(types.float32), lambda c, b, s, args: encode(c, b, dtype, *args)

    widen._name, narrow._name = f"from_{dtype}", f"to_{dtype}"
    return widen, narrow


from_bfloat16, to_bfloat16 = _converters(bfloat16)
from_float16, to_float16 = _converters(float16)


@scalar
def _nearest_bfloat16(value: Any) -> Any:
    bits = bits_of(value)
    carry = np.uint32(np.uint32(0x7FFF) + np.uint32((bits >> np.uint32(16)) & np.uint32(1)))
    return float_of(np.uint32(np.uint32(bits + carry) & np.uint32(0xFFFF0000)))


@scalar
def _nearest_float16(value: Any) -> Any:
    return from_float16(to_float16(value))


@scalar
def _stochastic_bfloat16(value: Any, noise: Any) -> Any:
    # The noise carries into the kept bits with a chance equal to the fraction that is cut off.
    carry = np.uint32(noise >> np.uint32(16))
    return float_of(np.uint32(np.uint32(bits_of(value) + carry) & np.uint32(0xFFFF0000)))


@scalar
def _stochastic_float16(value: Any, noise: Any) -> Any:
    # Subnormals are spaced as the smallest normal numbers are, so they are rounded among those.
    shift = np.float32(2.0**-14) if abs(value) < np.float32(2.0**-14) else np.float32(0)
    shift = -shift if value < np.float32(0) else shift
    bits = np.uint32(bits_of(value + shift) + np.uint32(noise >> np.uint32(19)))
    return float_of(np.uint32(bits & np.uint32(0xFFFFE000))) - shift


#: For each 16-bit type, a function from a float32 to the nearest float32 that the type can hold.
#: What it makes of NaN is undefined: a step never stores one.
NEAREST: dict[DType, Callable[..., Any]] = {bfloat16: _nearest_bfloat16, float16: _nearest_float16}
#: The same, but up or down by 32 random bits, so that the rounding is right on average.
STOCHASTIC: dict[DType, Callable[..., Any]] = {
    bfloat16: _stochastic_bfloat16,
    float16: _stochastic_float16,
}
