"""The workloads in NumPy, in place where that saves a temporary array."""

from functools import partial

import numpy as np

from benchmarks.axes.workloads import ALPHA, TO_XYZ, WEIGHTS, Calls


def softmax(x):
    e = x - x.max(axis=1, keepdims=True)
    np.exp(e, out=e)
    e /= e.sum(axis=1, keepdims=True)
    return e


def cosine_distance(a, b):
    return 1 - np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))


def moving_average(x):
    y = np.empty_like(x)
    y[0] = x[0]
    for before, value, level in zip(y[:-1], x[1:], y[1:], strict=True):
        np.subtract(value, before, out=level)
        level *= ALPHA
        level += before
    return y


def rgb_to_lab(rgb):
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    t = np.array(TO_XYZ, rgb.dtype) @ linear.reshape(-1, 3).T
    x, y, z = np.where(t > 0.008856, np.cbrt(t), 7.787 * t + 16 / 116)
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], axis=-1).reshape(rgb.shape)


def blur(a):
    (height, width), padded = a.shape, np.pad(a, 2, "edge")
    total, term = np.zeros_like(a), np.empty_like(a)
    for (i, j), weight in np.ndenumerate(WEIGHTS):
        total += np.multiply(padded[i : i + height, j : j + width], weight, out=term)
    return total


FUNCTIONS = {
    "row_sums": partial(np.sum, axis=1),
    "column_sums": partial(np.sum, axis=0),
    "nanvar_over_time": partial(np.nanvar, axis=0),
    "argmax": partial(np.argmax, axis=1),
    "cumsum_flat": np.cumsum,
    "cumsum_rows": partial(np.cumsum, axis=1),
    "softmax": softmax,
    "cosine_distance": cosine_distance,
    "moving_average_rows": lambda x: moving_average(np.ascontiguousarray(x.T)).T,
    "moving_average_over_time": moving_average,
    "rgb_to_lab": rgb_to_lab,
    "blur": blur,
}


def prepare(name: str, inputs) -> Calls:
    return {"numpy": partial(FUNCTIONS[name], *inputs)}
