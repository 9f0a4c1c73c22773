"""Conversions between f32 and the bits of an f16 or a bf16, which need no instruction of their own.

They take scalars or vectors. Those of f16 round exactly as the hardware's do.
"""

from llvmlite import ir

from gompute_py.codegen.emit import FLOAT, INT16, INT32, Code, IRValue, Word, shaped_like
from gompute_py.ir.program import Op

_SPARE_BITS = 13  # in the fraction of an f32
_LEAST_NORMAL = 113 << 23  # the bits of 2**-14
_TOO_LARGE = 143 << 23  # the bits of 2**16
_INFINITY = 255 << 23
_QUIET = 1 << 22


def _shifted(word: Word, left: int) -> Word:
    shift = word.code.b.shl if left > 0 else word.code.b.lshr
    return word.code.word(shift(word.value, word.like(abs(left))))


def from_half(code: Code, half: IRValue) -> IRValue:
    b, words, floats = code.b, shaped_like(half.type, INT32), shaped_like(half.type, FLOAT)
    bits = code.word(half).cast("zext", words)
    size = bits & 0x7FFF
    moved = _shifted(size, _SPARE_BITS)
    normal = (size >= 0x7C00).pick(moved + (224 << 23), moved + (112 << 23))
    subnormal = b.fmul(b.sitofp(size.value, floats), ir.Constant(floats, 2.0**-24))
    magnitude = (size < 0x400).pick(code.word(b.bitcast(subnormal, words)), normal)
    return (magnitude | _shifted(bits & 0x8000, 16)).cast("bitcast", floats).value


def to_half(code: Code, value: IRValue) -> IRValue:
    b, words = code.b, shaped_like(value.type, INT32)
    bits = code.word(value).cast("bitcast", words)
    magnitude = bits & 0x7FFFFFFF
    size = magnitude.min(_TOO_LARGE)
    exponent = (size > _LEAST_NORMAL).pick(size & _INFINITY, _LEAST_NORMAL)
    # Added to a power of two whose last place is f16's at this size, the value is rounded to f16.
    shifter = exponent + (_SPARE_BITS << 23)
    rounded = b.fadd(*(word.cast("bitcast", value.type).value for word in (size, shifter)))
    half = code.word(b.bitcast(rounded, words)) - shifter + _shifted(exponent - _LEAST_NORMAL, -_SPARE_BITS)
    half = (magnitude <= _INFINITY).pick(half, 0x7E00) | (_shifted(bits, -16) & 0x8000)
    return half.cast("trunc", shaped_like(value.type, INT16)).value


def from_bfloat(code: Code, half: IRValue) -> IRValue:
    bits = _shifted(code.word(half).cast("zext", shaped_like(half.type, INT32)), 16)
    return bits.cast("bitcast", shaped_like(half.type, FLOAT)).value


def to_bfloat(code: Code, value: IRValue) -> IRValue:
    """Round to the upper 16 bits. A NaN would carry into its exponent or its sign, so it is made quiet."""
    bits = code.word(value).cast("bitcast", shaped_like(value.type, INT32))
    rounded = bits + (_shifted(bits, -16) & 1) + 0x7FFF
    is_nan = code.word(code.b.fcmp_unordered("uno", value, value))
    upper = _shifted(is_nan.pick(bits | _QUIET, rounded), -16)
    return upper.cast("trunc", shaped_like(value.type, INT16)).value


CONVERSIONS = {
    Op.FROM_HALF: from_half,
    Op.TO_HALF: to_half,
    Op.FROM_BFLOAT: from_bfloat,
    Op.TO_BFLOAT: to_bfloat,
}
