"""Specs that work along axes. They are shared so that each is compiled once, and they pickle by name."""

import numpy as np

import gompute_py as g

total, mean, peak = g.sum(), g.mean(), g.argmax()
spread, running = g.std(skipna=True, ddof=1), g.cumsum()
counts = g.histogram(bins=5, range=(-2, 2))


@g.scan(identity=(1, 0), of=lambda a, b: (a, b))
def recurrence(first, second):
    """Composes the maps `y -> a * y + b`, which do not commute."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@g.map(signature="(n)->(n)")
def centred(x):
    return x - x.mean()


@g.map(signature="(n),(n)->()")
def dot(a, b):
    return (a * b).sum()


@g.map(signature="(n)->(2),()")
def ends(x):
    return np.array([x[0], x[-1]]), x.max()


@g.map(signature="(m,n),(n)->(m)")
def transform(a, x):
    return a @ x


def lopsided(a):
    return a[-3, 0] + 2 * a[1, 0] + 4 * a[0, 2] + 8 * a[-1, -1]


wrapped = g.stencil(lopsided, mode="wrap")


@g.stencil(mode="nearest")
def step(a):
    return a[1] - a[0]


def random(*shape, seed=0):
    """Return small whole numbers, whose sums are exact in any order and which often tie."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(float)
