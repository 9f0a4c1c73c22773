"""The `[grid, block]` of a raw kernel's launch."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from gompute_py.core.declaration import read_signature
from gompute_py.core.numbers import whole_number
from gompute_py.device.backend import Dimensions, Grid
from gompute_py.ir.layout import MAX_BLOCK, MAX_BLOCK_SIZE, MAX_GRID

_MAX_THREADS = 2**62  # so that the CPU can number them


class Geometry:
    """The limits are those that every backend has, so that a launch which works on one works on all."""

    def __init__(self, kernel: str, key: Any, block_size: int, positional: int) -> None:
        """`positional` is how many of the kernel's arguments go by position."""
        if isinstance(key, tuple) and len(key) != 2:
            raise TypeError(
                f"{kernel}[...] takes a grid and a block, and got {len(key)} items. "
                f"Write several axes as a tuple, as in {kernel}[(4, 4), (16, 16)]"
            )
        grid, block = key if isinstance(key, tuple) else (key, block_size)
        self._kernel = kernel
        self.block = self._dimensions("block", block, 1, MAX_BLOCK)
        if (threads := math.prod(self.block)) > MAX_BLOCK_SIZE:
            raise ValueError(
                f"{kernel}: the block {self.block} has {threads} threads, and may have {MAX_BLOCK_SIZE}"
            )
        self._grid = _adapt_grid_function(grid, positional) if callable(grid) else self._checked_grid(grid)
        self.fixed = (self._grid, self.block) if isinstance(self._grid, tuple) else None

    def of(self, arguments: Mapping[str, Any]) -> Grid:
        """Return the grid and the block for a call, given all its arguments in the kernel's order."""
        grid = self._grid
        return grid if isinstance(grid, tuple) else self._checked_grid(grid(arguments)), self.block

    def _checked_grid(self, given: Any) -> Dimensions:
        grid = self._dimensions("grid", given, 0, MAX_GRID)
        if math.prod(grid + self.block) > _MAX_THREADS:
            raise ValueError(f"{self._kernel}: the grid {grid} has over 2**62 threads. Use a smaller one")
        return grid

    def _dimensions(self, what: str, given: Any, least: int, limits: Dimensions) -> Dimensions:
        if type(given) is int and least <= given <= limits[0]:
            return given, 1, 1
        extents = given if isinstance(given, tuple | list) else (given,)
        if not 1 <= len(extents) <= 3:
            raise ValueError(f"{self._kernel}: the {what} is {given}, and must have one, two or three axes")
        x, y, z, *_ = *(whole_number(n, f"{self._kernel}: a {what}'s size") for n in extents), 1, 1
        if min(x, y, z) < least or x > limits[0] or y > limits[1] or z > limits[2]:
            raise ValueError(
                f"{self._kernel}: the {what} is {(x, y, z)}, and must be from {(least,) * 3} to {limits}"
            )
        return x, y, z


def _adapt_grid_function(function: Callable[..., Any], positional: int) -> Callable[[Mapping[str, Any]], Any]:
    """A grid's function may name any of the kernel's arguments, or else takes them as the kernel does."""
    try:
        wanted = read_signature(function).parameters
    except ValueError:  # a built-in, such as len
        return lambda arguments: function(*list(arguments.values())[:positional])
    kinds = {parameter.kind for parameter in wanted.values()}
    can_be_named = kinds <= {inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY}
    required = {name for name, parameter in wanted.items() if parameter.default is parameter.empty}

    def call(arguments: Mapping[str, Any]) -> Any:
        if can_be_named and required <= arguments.keys():
            return function(**{name: arguments[name] for name in wanted if name in arguments})
        items = list(arguments.items())
        keywords = {
            k: v for k, v in items[positional:] if k in wanted or inspect.Parameter.VAR_KEYWORD in kinds
        }
        return function(*(value for _, value in items[:positional]), **keywords)

    return call
