"""Arrays that a kernel takes whole, and the array that takes no memory."""

from types import GenericAlias
from typing import Any, Protocol, TypeVar

import numpy as np

from gompute_py.core.dtypes import Array as NDArray
from gompute_py.core.dtypes import DType
from gompute_py.core.tags import tagged

_T_co = TypeVar("_T_co", covariant=True)
_MAX_AXES = 8


class Array(Protocol[_T_co]):
    """The annotation for an array that a kernel receives whole, as in `table: g.Array[g.f32]`.

    `g.Array[g.f32]` has one axis, and `g.Array[g.f32, 2]` has two. The most is eight. The array is read-only,
    except that a raw kernel may write to one that it takes by position.
    """

    def __class_getitem__(cls, key: Any) -> GenericAlias:
        element, *rank = key if isinstance(key, tuple) else (key,)
        if rank and not (len(rank) == 1 and type(rank[0]) is int and 1 <= rank[0] <= _MAX_AXES):
            raise TypeError(
                f"g.Array takes a type and from 1 to {_MAX_AXES} axes, as in g.Array[g.f32, 2], not {key!r}"
            )
        return GenericAlias(cls, (element, *rank))

    def __getitem__(self, index: Any, /) -> _T_co: ...
    def __setitem__(self, index: Any, value: Any, /) -> None: ...
    def __len__(self) -> int: ...


@tagged("store")
def store(table: Any, index: Any, value: Any) -> None:
    """The built-in scatter's write. Unlike a user's kernel, it may change a table."""
    table[index] = value


@tagged("claim")
def claim(table: Any, index: Any, value: Any) -> None:
    """Raises an entry to at least `value`, atomically."""
    table[index] = max(table[index], value)


class Index:
    """`np.arange(n, dtype=dtype)` as an input, computed on the fly."""

    def __init__(self, length: int, dtype: DType) -> None:
        self.shape = (length,)
        self.dtype = dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ValueError("an index has no memory to share")
        return np.arange(len(self)).astype(self.dtype, copy=False).astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return f"gompute_py.index({len(self)}, dtype={self.dtype})"
