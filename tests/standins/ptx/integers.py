"""What the integer, bit and predicate instructions compute."""

import numpy as np

from ..errors import Code, require
from .forms import DTYPES, Form, form, uniform, width

INTEGER = "[su](?:16|32|64)"
_BITS = "b(?:16|32|64)"
_ALL_ONES = np.uint64(2**64 - 1)

_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "abs": np.abs,
    "neg": np.negative,
}


@form(rf"(add|sub|min|max)\.({INTEGER})")
@form(r"(add|min|max)\.([su]16x2)")
@form(rf"(and|or|xor|not)\.({_BITS}|pred)")
@form(r"(abs|neg)\.(s16|s32|s64)")
def _plain(name, type_name):
    return uniform(_PLAIN[name], type_name, _PLAIN[name].nin)


@form(r"(min|max)\.relu\.(s32|s16x2)")
def _clamped_at_zero(name, type_name):
    return uniform(lambda a, b: np.maximum(_PLAIN[name](a, b), 0), type_name, 2)


def _high_product(a, b):
    bits = 8 * a.itemsize
    if bits < 64:
        wide = np.dtype(f"{a.dtype.kind}{2 * a.itemsize}")
        return (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype)
    x, y = a.view(np.uint64), b.view(np.uint64)
    x_low, x_high, y_low, y_high = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    high = x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & 0xFFFFFFFF) >> 32)
    # Read as unsigned, a negative factor is 2**64 too large.
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


@form(rf"(mul|mad)\.(lo|hi)\.({INTEGER})")
@form(r"(mul|mad)\.(wide)\.([su](?:16|32))")
def _multiply(name, part, type_name):
    result = f"{type_name[0]}{2 * width(type_name)}" if part == "wide" else type_name

    def product(a, b):
        return _high_product(a, b) if part == "hi" else np.multiply(a, b, dtype=DTYPES[result])

    if name == "mul":
        return Form(product, result, (type_name, type_name))
    return Form(lambda a, b, c: product(a, b) + c, result, (type_name, type_name, result))


@form(rf"(div|rem)\.({INTEGER})")
def _divide(name, type_name):
    def divide(a, b):
        require(b.all(), Code.LAUNCH_FAILED, "integer division by zero, whose result is unspecified")
        remainder = np.fmod(a, b)
        return remainder if name == "rem" else (a - remainder) // b

    return uniform(divide, type_name, 2)


@form(rf"(shl)\.({_BITS})")
@form(rf"(shr)\.({_BITS}|{INTEGER})")
def _shift(name, type_name):
    shift, bits = np.left_shift if name == "shl" else np.right_shift, width(type_name)
    # NumPy, like PTX, shifts every bit out when the count equals the width.
    return Form(lambda a, n: shift(a, np.minimum(n, bits).astype(a.dtype)), type_name, (type_name, "u32"))


def _joined(low, high):
    return high.astype(np.uint64) << 32 | low


@form(r"shf\.([lr])\.(wrap|clamp)\.b32")
def _funnel_shift(direction, mode):
    def shift(low, high, count):
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        both = _joined(low, high)
        return (both << count >> 32 if direction == "l" else both >> count).astype(np.uint32)

    return uniform(shift, "b32", 3)


def _leading_zeros(a):
    bits = 8 * a.itemsize
    for step in (1, 2, 4, 8, 16, 32):
        a = a | a >> step
    return bits - np.bitwise_count(a)


@form(r"(popc|clz)\.(b32|b64)")
def _count_bits(name, type_name):
    count = np.bitwise_count if name == "popc" else _leading_zeros
    return Form(lambda a: count(a).astype(np.uint32), "u32", (type_name,))


@form(r"brev\.(b32|b64)")
def _reverse_bits(type_name):
    def reverse(a):
        return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(a.dtype)

    return uniform(reverse, type_name, 1)


def _low_mask(length):
    return ~(_ALL_ONES << length.astype(np.uint64))


@form(r"bfe\.([su](?:32|64))")
def _extract_field(type_name):
    signed = type_name[0] == "s"

    def extract(a, position, length):
        position, length = position & 0xFF, length & 0xFF
        # Widening first supplies the bits beyond the top: zeros, or copies of the sign.
        wide = np.int64 if signed else np.uint64
        field = (a.astype(wide) >> position.astype(wide)).view(np.uint64) & _low_mask(length)
        spare = (64 - np.minimum(length, 64)).astype(wide)
        return (field.view(wide) << spare >> spare).astype(a.dtype)

    return Form(extract, type_name, (type_name, "u32", "u32"))


@form(r"bfi\.(b32|b64)")
def _insert_field(type_name):
    def insert(field, base, position, length):
        position = position & 0xFF
        mask = _low_mask(length & 0xFF) << position
        return (base & ~mask | field.astype(np.uint64) << position & mask).astype(base.dtype)

    return Form(insert, type_name, (type_name, type_name, "u32", "u32"))


@form(r"prmt\.b32")
def _permute_bytes():
    def permute(low, high, control):
        both, result = _joined(low, high), 0
        for place in range(4):
            selector = control >> 4 * place
            byte = (both >> 8 * (selector & 7)).astype(np.uint32) & 0xFF
            result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
        return result

    return uniform(permute, "b32", 3)


@form(rf"selp\.({_BITS}|{INTEGER}|f32|f64)")
def _select(type_name):
    return Form(lambda a, b, condition: np.where(condition, a, b), type_name, (type_name, type_name, "pred"))


@form(rf"mov\.({_BITS}|{INTEGER}|f32|f64|pred)")
@form(r"cvta\.(?:to\.)?(?:global|const|local|param)\.(u64)")  # All spaces share one set of addresses.
def _move(type_name):
    return uniform(lambda a: a, type_name, 1)


@form(r"cvt\.([su](?:8|16|32|64))\.([su](?:8|16|32|64))")
def _convert(result, source):
    return Form(lambda a: a.astype(DTYPES[result]), result, (source,))
