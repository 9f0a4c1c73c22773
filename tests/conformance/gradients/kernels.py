"""The kernels that the tests of `g.grad`, torch and JAX share."""

import math

import gompute_py as g


@g.map
def mish(x):
    return x * math.tanh(math.log1p(math.exp(x)))


def newton_root(x):
    root = x
    while abs(root * root - x) > 1e-15 * x:
        root = (root + x / root) / 2
    return root


@g.map
def branching(x, y, *, k=2.0):
    """It has a branch, a loop whose trips depend on the data, a helper and two results."""
    return (newton_root(x) * y**k if x > 1 else x * y * k), math.sin(x * y)


def cubic(x, y):
    return (x - y) ** 2 * x


total, average = g.sum(cubic), g.mean(cubic)
relu = g.map(lambda x: x if x > 0 else 0)
