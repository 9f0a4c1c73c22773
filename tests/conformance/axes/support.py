"""Data and oracles that the tests of axes share."""

import math
import warnings

import numpy as np

from tests.conformance.test_layouts import random_view
from tests.support import assert_same_bits

_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-11}  # by the size of a float


def noisy(rng, shape, dtype=np.float32):
    """Return values of many sizes, so that almost any change of order changes their sum."""
    return (rng.normal(size=shape) * 10 ** rng.uniform(-2, 2, shape)).astype(dtype)


def whole(rng, shape, dtype=np.float32):
    """Return small whole numbers, whose sums are exact in any order and which often tie."""
    values = rng.integers(-4, 5, (2, *shape))
    return np.asarray(values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def scramble(rng, values):
    """Return a view that holds the values in any axis order, with gaps and with reversed axes."""
    view = random_view(rng, values.shape, values.dtype)
    view[...] = values
    return view


def layouts(rng, values):
    """Return the values in C order, in Fortran order and scrambled."""
    return [values.copy("C"), values.copy("F"), scramble(rng, values)]


def random_shape(rng, backend, least_axes=1):
    """Return a shape with one longer axis. On the CPU it is often longer than a step's 256 rows."""
    shape = rng.choice([1, 2, 3, 5], rng.integers(least_axes, 5)).tolist()
    lengths = [7, 8, 33, 70, 255, 257, 600] if backend == "cpu" else [7, 8, 33, 70]
    shape[rng.integers(len(shape))] = int(rng.choice(lengths))
    small = math.prod(shape) <= (8000 if backend == "cpu" else 600)
    return tuple(shape) if small else random_shape(rng, backend, least_axes)


def random_axes(rng, ndim, count):
    """Return distinct axes in any order, some counted from the end."""
    return tuple(int(axis - ndim * rng.integers(2)) for axis in rng.permutation(ndim)[:count])


def quietly(function, *args, **options):
    """Call NumPy, which warns of empty slices and overflow where we do not."""
    with warnings.catch_warnings(action="ignore"):
        return function(*args, **options)


def _pairs(actual, expected):
    assert isinstance(actual, tuple) == isinstance(expected, tuple)
    return zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]


def assert_identical(actual, expected, what=""):
    """Assert that two results, or two tuples of them, have the same bits."""
    for ours, theirs in _pairs(actual, expected):
        assert_same_bits(ours, theirs, what=what)


def assert_close(actual, expected, what=""):
    """Assert equal dtypes, shapes and integers, and floats that differ little beside the largest."""
    for ours, theirs in _pairs(actual, expected):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), what
        if theirs.dtype.kind in "biu":
            assert_same_bits(ours, theirs, what=what)
        else:
            rtol = _TOLERANCES[theirs.real.itemsize]
            atol = rtol * float(np.abs(theirs[np.isfinite(theirs)]).max(initial=1))
            np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=str(what))
