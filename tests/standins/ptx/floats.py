"""What the floating-point instructions compute.

Only forms with one right answer are here. `.approx`, `.ftz` and `div.full` give other bits on
hardware, and so may an add, sub or mul without `.rn`, which ptxas is free to fuse.
"""

import ctypes

import numpy as np

from .. import libraries
from .forms import DTYPES, Form, form, uniform, width

_FLOAT = "f32|f64"
_ANY_INTEGER = "[su](?:8|16|32|64)"
_CANONICAL_NAN = np.array([0x7FFFFFFF], np.uint32).view(np.float32)
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _canonical(values):
    """Single-precision arithmetic keeps neither the payload nor the sign of a NaN."""
    if values.itemsize == 4 and np.count_nonzero(is_nan := np.isnan(values)):
        return np.where(is_nan, _CANONICAL_NAN, values)
    return values


def _fma(a, b, c):
    rows = np.empty((3, max(a.size, b.size, c.size)), a.dtype)
    rows[0], rows[1], rows[2] = a, b, c
    function = getattr(libraries.loaded("cuda"), f"standin_fma{8 * a.itemsize}")
    function(ctypes.byref(ctypes.c_char.from_buffer(rows)), ctypes.c_size_t(rows.shape[1]))
    return rows[0]


_ARITHMETIC = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "rcp": (lambda a: 1 / a, 1),
    "sqrt": (np.sqrt, 1),
    "fma": (_fma, 3),
}


@form(rf"(add|sub|mul|div|rcp|sqrt|fma)\.rn\.({_FLOAT})")
@form(r"(add|sub|mul|fma)\.rn\.(f32x2)")
def _arithmetic(name, type_name):
    compute, arity = _ARITHMETIC[name]
    return uniform(lambda *operands: _canonical(compute(*operands)), type_name, arity)


@form(rf"(abs|neg)\.({_FLOAT})")
def _sign(name, type_name):
    return uniform(np.abs if name == "abs" else np.negative, type_name, 1)


@form(rf"copysign\.({_FLOAT})")
def _copysign(type_name):
    return uniform(lambda sign, magnitude: np.copysign(magnitude, sign), type_name, 2)


@form(rf"(min|max)()\.({_FLOAT})")
@form(r"(min|max)(\.NaN)\.(f32)")
def _extreme(name, propagates_nan, type_name):
    is_min = name == "min"
    pick = (np.minimum if is_min else np.maximum) if propagates_nan else (np.fmin if is_min else np.fmax)

    def extreme(a, b):
        # NumPy's fmin may hand back a signalling NaN, and leaves the order of -0 and +0 to the CPU.
        if not propagates_nan:
            a, b = np.where(np.isnan(a), b, a), np.where(np.isnan(b), a, b)
        return _canonical(np.where(a == b, np.where(np.signbit(a) == is_min, a, b), pick(a, b)))

    return uniform(extreme, type_name, 2)


@form(rf"cvt\.(r[nzmp]i)\.({_FLOAT})\.\2")
def _round(mode, type_name):
    return uniform(lambda a: _canonical(_ROUNDINGS[mode](a)), type_name, 1)


@form(rf"cvt\.rn\.(f16|{_FLOAT})\.({_ANY_INTEGER})")
@form(rf"cvt\.rn\.(f16)\.({_FLOAT})")
@form(r"cvt\.rn\.(f32)\.(f64)")
@form(rf"cvt\.({_FLOAT})\.(f16)")
@form(r"cvt\.(f64)\.(f32)")
def _to_float(result, source):
    return Form(lambda a: a.astype(DTYPES[result]), result, (source,))


@form(rf"cvt\.(r[nzmp]i)\.({_ANY_INTEGER})\.({_FLOAT})")
def _to_integer(mode, result, source):
    dtype, limits = DTYPES[result], np.iinfo(DTYPES[result])
    # The PTX manual: NaN gives 0, unless either side is 64 bits wide, when it gives the top bit.
    top_bit = 1 << width(result) - 1 if 64 in (width(result), width(source)) else 0
    from_nan = np.array([top_bit], np.uint64).astype(dtype)

    def convert(a):
        whole = _ROUNDINGS[mode](a.astype(np.float64))
        too_large, is_nan = whole >= float(limits.max + 1), np.isnan(whole)
        in_range = np.where(too_large | is_nan, 0, np.maximum(whole, float(limits.min))).astype(dtype)
        return np.where(is_nan, from_nan, np.where(too_large, dtype.type(limits.max), in_range))

    return Form(convert, result, (source,))
