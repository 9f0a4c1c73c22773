"""A sample of every kind of kernel, whose results must have the same bits on every platform."""

import math
from dataclasses import dataclass

import numpy as np

import gompute_py as g

FLOATS = [g.f32, g.f64]
WEIGHTS = np.array([0.25, -1.5, 3.0, 0.125, 7.0], np.float32)
BLOCK = 64


@g.map(dtypes=[g.f16, *FLOATS])
def arithmetic(x, y):
    return x * y + x, x / y, np.sqrt(x), g.fma(x, y, y), np.maximum(x, y), x if x < y else y, g.i32(x), x % y


@g.map(dtypes=FLOATS)
def functions(x, y):
    # A function of a constant is computed while compiling, where the host's C library must have no say.
    return math.exp(x) * np.sin(0.7), np.log(y), np.sin(x), np.arctan2(x, y), np.abs(x) ** y, math.erf(x)


@g.map(dtypes=[g.i8, g.u32, g.i64])
def integers(a, b):
    return a // b, a % b, a << (b & 127), a * b, g.f32(a)


@g.map
def escape(c: g.c64):
    z, steps = 0j, 0
    while steps < 30 and abs(z) < 2:
        z, steps = z * z + c, steps + 1
    return z, steps


@dataclass
class Line:
    slope: g.f32
    offset: int


@g.map
def constructs(x: g.f32, *, line: Line):
    """Python 3.14 compiles each of these statements in a new way."""
    terms = [x * weight for weight in WEIGHTS]
    with np.errstate(all="ignore"):
        total = sum(terms[1:4]) + np.array([terms, terms])[:, 2].sum()
    try:
        assert not any(term > 40 for term in terms)
    except AssertionError:
        total = -total
    while abs(total) < 5 and total != 0:
        total *= 3
        if total > 0:
            continue
        total -= 1
    return total * line.slope + line.offset


@g.map
def newton(x: g.f32):
    """Only the loop assigns `root`. Its first test is on a Python float, which f32 would round to 0."""
    error, guess = 1e-50, abs(x) + 1
    while error > 0:
        root = 0.5 * (guess + abs(x) / guess)
        error, guess = guess - root - 1e-3, root
    return root


@g.map
def draws(stream: g.i64, *, seed: int):
    rng = g.Random(seed, stream)
    return rng.normal(), rng.integers(0, 1000)


@g.map
def look_up(index: g.u8, *, table: g.Array[g.f64]):
    return table[index]


total = g.sum(dtypes=[g.f32])
running = g.cumsum(dtypes=[g.f32])
counts = g.histogram(bins=37, range=(-20, 20), dtypes=[g.f32])


@g.map(signature="(n)->(n)")
def softmax(x: g.f32):
    e = np.exp(x - x.max())
    return e / e.sum()


@g.stencil(mode="reflect")
def laplace(a: g.f32):
    return a[-1, 0] + a[1, 0] + a[0, -1] + a[0, 1] - 4 * a[0, 0]


@g.raw
def block_sums(x: g.Array[g.f32], sums: g.Array[g.f32]):
    tile, t = g.shared_array(BLOCK, g.f32), g.thread_idx().x
    tile[t] = x[g.block_idx().x * BLOCK + t]
    half = BLOCK // 2
    while half:
        g.barrier()
        if t < half:
            tile[t] += tile[t + half]
        half //= 2
    if t == 0:
        sums[g.block_idx().x] = tile[0]
