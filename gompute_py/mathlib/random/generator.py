"""`Random` in plain Python. The front end has handlers of its own for the class and its methods."""

import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from gompute_py.core.dtypes import F32, F64, spelled_dtype, type_of_number
from gompute_py.core.tags import tagged
from gompute_py.mathlib.random import draws

DTYPES = F32, F64


@tagged("Random")
class Random:
    """A generator of random numbers, which gives the same numbers on every backend and in plain Python.

    Make the generator inside the kernel. Its algorithm is Philox4x32-10.

    Args:
        seed: An integer, which is taken modulo 2**64.
        stream: An integer that selects one of the seed's independent sequences, also modulo 2**64. Give each
            element its own stream, such as an input from `g.index`.
    """

    def __init__(self, seed: SupportsIndex, stream: SupportsIndex) -> None:
        self._state = draws.seeded(*(np.uint64(_integer(x) % 2**64) for x in (seed, stream)))

    @tagged("Random.bits")
    def bits(self) -> Any:
        """Return the next 32 random bits, as a u32."""
        return self._draw(draws.bits)

    @tagged("Random.uniform")
    def uniform(self, low: Any = 0, high: Any = 1, *, dtype: Any = np.float64) -> Any:
        """Return a uniform float from `low` up to but not including `high`. `dtype` is f32 or f64."""
        return self._draw(draws.uniform, *_reals("uniform", dtype, low, high))

    @tagged("Random.normal")
    def normal(self, loc: Any = 0, scale: Any = 1, *, dtype: Any = np.float64) -> Any:
        """Return a float from the normal distribution with mean `loc` and standard deviation `scale`.

        `dtype` is f32 or f64. Raise `ValueError` if `scale` is negative.
        """
        return self._draw(draws.normal, *_reals("normal", dtype, loc, scale))

    @tagged("Random.exponential")
    def exponential(self, scale: Any = 1, *, dtype: Any = np.float64) -> Any:
        """Return a float from the exponential distribution with mean `scale`.

        `dtype` is f32 or f64. Raise `ValueError` if `scale` is negative.
        """
        return self._draw(draws.exponential, *_reals("exponential", dtype, scale))

    @tagged("Random.integers")
    def integers(self, low: SupportsIndex, high: SupportsIndex) -> Any:
        """Return an i64 from `low` up to but not including `high`. Every value is equally likely.

        Raise `ValueError` if `low >= high`, or if a bound does not fit i64.
        """
        return self._draw(draws.integers, _integer(low), _integer(high))

    def _draw(self, distribution: Callable[..., tuple[draws.State, Any]], *args: Any) -> Any:
        with np.errstate(all="ignore"):  # Integers wrap, as they do in a kernel.
            self._state, value = distribution(self._state, *args)
        return value


def _integer(value: Any) -> int:
    return operator.index(bool(value) if isinstance(value, np.bool_) else value)


def _reals(method: str, name: Any, *values: Any) -> list[Any]:
    if (dtype := spelled_dtype(name)) is None or dtype not in DTYPES:
        raise TypeError(f"Random.{method} takes the dtype g.f32 or g.f64, and got {name!r}")
    numbers = [value[()] if isinstance(value, np.ndarray) else value for value in values]
    if not all(kind and kind.kind != "c" for kind in map(type_of_number, numbers)):
        raise TypeError(f"Random.{method} takes real numbers. To draw an array, call it in a kernel")
    with np.errstate(all="ignore"):
        return [dtype.type(number) for number in numbers]
