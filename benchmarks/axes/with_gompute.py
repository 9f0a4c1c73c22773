"""The workloads as specs."""

from functools import partial

import numpy as np

import gompute_py as g
from benchmarks.axes.workloads import ALPHA, TO_XYZ, WEIGHTS, Calls
from benchmarks.contenders import OURS


@g.map(signature="(n)->(n)")
def softmax(x):
    e = np.exp(x - x.max())
    return e / e.sum()


@g.map(signature="(n),(n)->()")
def cosine_distance(a, b):
    return 1 - np.dot(a, b) / np.sqrt(np.dot(a, a) * np.dot(b, b))


@g.map(signature="(n)->(n)")
def moving_average(x):
    y = np.empty_like(x)
    level = x[0]
    for i in range(len(x)):
        level += ALPHA * (x[i] - level)
        y[i] = level
    return y


def linearise(c):
    return ((c + 0.055) / 1.055) ** 2.4 if c > 0.04045 else c / 12.92


def compress(t):
    return np.cbrt(t) if t > 0.008856 else 7.787 * t + 16 / 116


@g.map(signature="(3)->(3)")
def rgb_to_lab(pixel):
    red, green, blue = linearise(pixel[0]), linearise(pixel[1]), linearise(pixel[2])
    x, y, z = [compress(row[0] * red + row[1] * green + row[2] * blue) for row in TO_XYZ]
    lab = np.empty_like(pixel)
    lab[0], lab[1], lab[2] = 116 * y - 16, 500 * (x - y), 200 * (y - z)
    return lab


@g.stencil(mode="nearest")
def blur(a):
    total = 0.0
    for i in range(-2, 3):
        for j in range(-2, 3):
            total += WEIGHTS[i + 2, j + 2] * a[i, j]
    return total


CALLS = {
    "row_sums": partial(g.sum(), axis=1),
    "column_sums": partial(g.sum(), axis=0),
    "nanvar_over_time": partial(g.var(skipna=True), axis=0),
    "argmax": partial(g.argmax(), axis=1),
    "cumsum_flat": g.cumsum(),
    "cumsum_rows": partial(g.cumsum(), axis=1),
    "softmax": softmax,
    "cosine_distance": cosine_distance,
    "moving_average_rows": moving_average,
    "moving_average_over_time": partial(moving_average, axis=0),
    "rgb_to_lab": rgb_to_lab,
    "blur": blur,
}


def prepare(name: str, inputs) -> Calls:
    return {OURS: partial(CALLS[name], *inputs)}
