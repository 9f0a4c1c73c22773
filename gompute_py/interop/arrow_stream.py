"""Reads a column through Arrow's C stream interface, which gives the values behind its nulls with no copy."""

import ctypes
import weakref
from collections.abc import Iterator
from ctypes import POINTER, c_int, c_int64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from gompute_py.core.dtypes import BOOL, U8, Array, DType
from gompute_py.plan.linking import open_capsule

_RELEASE = ctypes.PYFUNCTYPE(None, c_void_p)


class _Chunk(ctypes.Structure):
    """Arrow's `ArrowArray`."""

    _fields_ = (
        *((name, c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
        ("buffers", POINTER(c_void_p)),
        *((name, c_void_p) for name in ("children", "dictionary", "release", "private_data")),
    )


class _Stream(ctypes.Structure):
    """The start of Arrow's `ArrowArrayStream`. Its capsule releases it."""

    _fields_ = ("get_schema", c_void_p), ("get_next", ctypes.PYFUNCTYPE(c_int, c_void_p, POINTER(_Chunk)))


class _Loan:
    """Keeps a chunk's memory for as long as any ndarray uses it."""

    def __init__(self, chunk: _Chunk) -> None:
        self._chunk = chunk
        weakref.finalize(self, _RELEASE(chunk.release), ctypes.pointer(chunk)).atexit = False

    def buffer(self, number: int, dtype: DType) -> Array:
        """Return a buffer's part of the chunk. Bools are bits, and so are copied."""
        start, stop = self._chunk.offset, self._chunk.offset + self._chunk.length
        stored, count = (U8, -(-stop // 8)) if dtype == BOOL else (dtype, stop)
        data = self._chunk.buffers[number], True
        interface = {"version": 3, "shape": (count,), "typestr": stored.str, "data": data}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, loan=self))
        if dtype != BOOL:
            return array[start:]
        return np.unpackbits(array[start // 8 :], bitorder="little")[start % 8 :][: stop - start].view(BOOL)


def read_chunks(column: Any, dtype: DType) -> Iterator[tuple[Array, Array | None]]:
    """Yield the values of each chunk that is not empty, and which are valid, if any is not."""
    capsule = column.__arrow_c_stream__()
    address = open_capsule(capsule, b"arrow_array_stream")
    while (
        not (status := _Stream.from_address(address).get_next(address, chunk := _Chunk())) and chunk.release
    ):
        loan = _Loan(chunk)
        if chunk.length:
            yield (
                loan.buffer(1, dtype),
                loan.buffer(0, BOOL) if chunk.null_count and chunk.buffers[0] else None,
            )
    if status:
        raise OSError(status, "a column's Arrow stream could not be read")
