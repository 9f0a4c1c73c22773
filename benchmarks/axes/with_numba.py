"""The workloads as numba loops, each compiled once for one thread and once for all.

The loops follow the memory's order and stay in f32. NumPy allocates the results, since it asks for huge
pages and numba does not.
"""

import numba
import numpy as np
from numba import prange

from benchmarks.axes.workloads import ALPHA, TO_XYZ, WEIGHTS, Calls

f32 = np.float32
_THREADS = numba.config.NUMBA_NUM_THREADS
_BLOCK = 4096  # the columns whose running values stay in the cache together
_MATRIX = np.array(TO_XYZ, f32)


def row_sums(x, out):
    for i in prange(len(x)):
        total = f32(0)
        for j in range(x.shape[1]):
            total += x[i, j]
        out[i] = total


def column_sums(x, out):
    partials = np.zeros((_THREADS, x.shape[1] + 1024), f32)  # apart, so that threads share no cache line
    for part in prange(_THREADS):
        totals = partials[part]
        for i in range(len(x) * part // _THREADS, len(x) * (part + 1) // _THREADS):
            for j in range(x.shape[1]):
                totals[j] += x[i, j]
    for j in range(len(out)):
        out[j] = partials[0, j]
        for part in range(1, _THREADS):
            out[j] += partials[part, j]


def nanvar_over_time(cube, result):
    """One pass is enough, since sums in f64 have digits to spare for f32 data."""
    x, out = cube.reshape(len(cube), -1), result.reshape(-1)
    for block in prange(-(-len(out) // _BLOCK)):
        start = block * _BLOCK
        counts, sums, squares = np.zeros(_BLOCK, np.int32), np.zeros(_BLOCK), np.zeros(_BLOCK)
        for t in range(len(x)):
            row = x[t][start : start + _BLOCK]
            for j in range(len(row)):
                present = row[j] == row[j]
                value = np.float64(row[j] if present else f32(0))
                counts[j] += present
                sums[j] += value
                squares[j] += value * value
        for j in range(min(_BLOCK, len(out) - start)):
            out[start + j] = squares[j] / counts[j] - (sums[j] / counts[j]) ** 2


def argmax(x, out):
    for i in prange(len(x)):
        best, at = x[i, 0], 0
        for j in range(x.shape[1]):
            if x[i, j] > best:
                best, at = x[i, j], j
        out[i] = at


@numba.njit
def _accumulate(total, x, out):
    for i in range(len(x)):
        total += x[i]
        out[i] = total


@numba.njit(fastmath=True)
def _add_up(x):
    total = f32(0)
    for i in range(len(x)):
        total += x[i]
    return total


def cumsum_in_one_pass(x, out):
    _accumulate(f32(0), x, out)


def cumsum_flat(x, out):
    size = -(-len(x) // _THREADS)
    totals = np.zeros(_THREADS, f32)
    for part in prange(_THREADS - 1):
        totals[part] = _add_up(x[part * size : (part + 1) * size])
    for part in prange(_THREADS):
        start = part * size
        _accumulate(_add_up(totals[:part]), x[start : start + size], out[start : start + size])


def cumsum_rows(x, out):
    for i in prange(len(x)):
        _accumulate(f32(0), x[i], out[i])


def softmax(x, out):
    for i in prange(len(x)):
        top, total = x[i, 0], f32(0)
        for j in range(x.shape[1]):
            top = max(top, x[i, j])
        for j in range(x.shape[1]):
            out[i, j] = np.exp(x[i, j] - top)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total


def cosine_distance(a, b, out):
    for i in prange(len(a)):
        ab = aa = bb = f32(0)
        for j in range(a.shape[1]):
            ab += a[i, j] * b[i, j]
            aa += a[i, j] * a[i, j]
            bb += b[i, j] * b[i, j]
        out[i] = f32(1) - ab / np.sqrt(aa * bb)


def moving_average_rows(x, out):
    for i in prange(len(x)):
        level = x[i, 0]
        for j in range(x.shape[1]):
            # This form has the shortest chain of dependent operations.
            level = f32(1 - ALPHA) * level + f32(ALPHA) * x[i, j]
            out[i, j] = level


def moving_average_over_time(cube, result):
    x, out = cube.reshape(len(cube), -1), result.reshape(len(cube), -1)
    size = -(-x.shape[1] // _THREADS)
    for part in prange(_THREADS):
        start = part * size
        before = x[0][start : start + size]
        for t in range(len(x)):
            row, levels = x[t][start : start + size], out[t][start : start + size]
            for j in range(len(row)):
                levels[j] = before[j] + f32(ALPHA) * (row[j] - before[j])
            before = levels


@numba.njit(error_model="numpy")
def _linearise(c):
    return ((c + f32(0.055)) / f32(1.055)) ** f32(2.4) if c > f32(0.04045) else c / f32(12.92)


@numba.njit
def _compress(k, red, green, blue):
    t = _MATRIX[k, 0] * red + _MATRIX[k, 1] * green + _MATRIX[k, 2] * blue
    return t ** f32(1 / 3) if t > f32(0.008856) else f32(7.787) * t + f32(16 / 116)


def rgb_to_lab(image, result):
    rgb, out = image.reshape(-1, 3), result.reshape(-1, 3)
    for i in prange(len(rgb)):
        linear = _linearise(rgb[i, 0]), _linearise(rgb[i, 1]), _linearise(rgb[i, 2])
        x, y, z = _compress(0, *linear), _compress(1, *linear), _compress(2, *linear)
        out[i, 0], out[i, 1], out[i, 2] = f32(116) * y - f32(16), f32(500) * (x - y), f32(200) * (y - z)


@numba.njit(fastmath=True, inline="always")
def _weigh(row, k, j):
    w = WEIGHTS[k]
    return w[0] * row[j] + w[1] * row[j + 1] + w[2] * row[j + 2] + w[3] * row[j + 3] + w[4] * row[j + 4]


@numba.njit(fastmath=True)
def _blur_interior(r0, r1, r2, r3, r4, out):
    for j in range(len(out)):
        out[j] = _weigh(r0, 0, j) + _weigh(r1, 1, j) + _weigh(r2, 2, j) + _weigh(r3, 3, j) + _weigh(r4, 4, j)


def blur(a, out):
    height, width = a.shape
    for row in prange(height):
        i, last = np.int64(row), height - 1
        above, below = (a[max(i - 2, 0)], a[max(i - 1, 0)]), (a[min(i + 1, last)], a[min(i + 2, last)])
        _blur_interior(above[0], above[1], a[i], below[0], below[1], out[i][2:-2])
        for j in (0, 1, width - 2, width - 1):
            total = f32(0)
            for k in range(5):
                for m in range(5):
                    total += (
                        WEIGHTS[k, m] * a[min(max(i + k - 2, 0), last), min(max(j + m - 2, 0), width - 1)]
                    )
            out[i, j] = total


# Without fastmath, LLVM may not vectorise these sums.
_SUMS = {"row_sums", "softmax", "cosine_distance"}
_SERIAL = {"cumsum_flat": cumsum_in_one_pass}
_REDUCED_AXES = {"row_sums": 1, "column_sums": 0, "nanvar_over_time": 0, "argmax": 1, "cosine_distance": 1}


def prepare(name: str, inputs) -> Calls:
    shape = [n for axis, n in enumerate(inputs[0].shape) if axis != _REDUCED_AXES.get(name)]

    def build(function, parallel):
        loop = numba.njit(function, parallel=parallel, fastmath=name in _SUMS, error_model="numpy")

        def call():
            out = np.empty(shape, np.int64 if name == "argmax" else f32)
            loop(*inputs, out)
            return out

        return call

    function = globals()[name]
    return {"numba": build(_SERIAL.get(name, function), False), "numba-parallel": build(function, True)}
