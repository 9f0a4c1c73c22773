"""The functions that a raw kernel's thread can call.

The compiler knows each of these functions by identity. Their bodies run only in a spec's `reference`.
"""

from contextvars import ContextVar, copy_context
from enum import Enum
from typing import Any, NamedTuple, Protocol, TypeVar

_T = TypeVar("_T")


class Atomic(Enum):
    """An atomic update of 32 or 64 bits. For floats, MIN and MAX are NumPy's, and CAS compares the bits."""

    ADD = "add"
    AND = "and"
    OR = "or"
    XOR = "xor"
    MIN = "min"
    MAX = "max"
    EXCHANGE = "xchg"
    CAS = "cas"


class Dim3(NamedTuple):
    x: int
    y: int
    z: int


class Thread(Protocol):
    """One thread of a grid that runs in plain Python."""

    geometry: tuple[Dim3, Dim3, Dim3, Dim3]  # in the order of `THREAD_INPUTS`

    def shared_array(self, shape: Any, dtype: Any) -> Any: ...
    def barrier(self) -> None: ...
    def shuffle_xor(self, value: Any, mask: Any) -> Any: ...
    def atomic(self, how: Atomic, array: Any, index: Any, value: Any, expected: Any = None) -> Any: ...


CURRENT_THREAD: ContextVar[Thread] = ContextVar("current_thread")


def _thread(name: str) -> Thread:
    if (thread := copy_context().get(CURRENT_THREAD)) is None:
        raise TypeError(f"g.{name} works only inside a @g.raw kernel. Launch one with spec[grid, block](...)")
    return thread


def thread_idx() -> Dim3:
    """Return this thread's index in its block, as `.x`, `.y` and `.z`."""
    return _thread("thread_idx").geometry[0]


def block_idx() -> Dim3:
    """Return this block's index in the grid, as `.x`, `.y` and `.z`."""
    return _thread("block_idx").geometry[1]


def block_dim() -> Dim3:
    """Return the number of threads in a block along each axis, as `.x`, `.y` and `.z`."""
    return _thread("block_dim").geometry[2]


def grid_dim() -> Dim3:
    """Return the number of blocks in the grid along each axis, as `.x`, `.y` and `.z`."""
    return _thread("grid_dim").geometry[3]


GEOMETRY = (thread_idx, block_idx, block_dim, grid_dim)


def shared_array(shape: int | tuple[int, ...], dtype: Any) -> Any:
    """Return an uninitialised array of this shape and dtype, which the threads of a block share.

    The shape must be a constant. A kernel whose shared arrays take more than 48 KiB in all raises
    `CompileError`.
    """
    return _thread("shared_array").shared_array(shape, dtype)


def barrier() -> None:
    """Wait until every thread of the block has reached this call or has returned.

    Afterwards, each thread sees what the others wrote before they reached the call.
    """
    _thread("barrier").barrier()


def shuffle_xor(value: _T, mask: int) -> _T:
    """Return the `value` of the thread whose number in the block is this thread's number XOR `mask`.

    `mask` is from 0 to 31, so the two threads are in the same group of 32. If the other thread has returned
    or does not exist, the run raises `ValueError`.
    """
    result: _T = _thread("shuffle_xor").shuffle_xor(value, mask)
    return result


def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Do `array[index] += value` atomically, and return the element's old value."""
    return _thread("atomic_add").atomic(Atomic.ADD, array, index, value)


def atomic_and(array: Any, index: Any, value: Any) -> Any:
    """Do `array[index] &= value` atomically, and return the element's old value."""
    return _thread("atomic_and").atomic(Atomic.AND, array, index, value)


def atomic_or(array: Any, index: Any, value: Any) -> Any:
    """Do `array[index] |= value` atomically, and return the element's old value."""
    return _thread("atomic_or").atomic(Atomic.OR, array, index, value)


def atomic_xor(array: Any, index: Any, value: Any) -> Any:
    """Do `array[index] ^= value` atomically, and return the element's old value."""
    return _thread("atomic_xor").atomic(Atomic.XOR, array, index, value)


def atomic_min(array: Any, index: Any, value: Any) -> Any:
    """Do `array[index] = np.minimum(array[index], value)` atomically, and return the element's old value."""
    return _thread("atomic_min").atomic(Atomic.MIN, array, index, value)


def atomic_max(array: Any, index: Any, value: Any) -> Any:
    """Do `array[index] = np.maximum(array[index], value)` atomically, and return the element's old value."""
    return _thread("atomic_max").atomic(Atomic.MAX, array, index, value)


def atomic_exchange(array: Any, index: Any, value: Any) -> Any:
    """Do `array[index] = value` atomically, and return the element's old value."""
    return _thread("atomic_exchange").atomic(Atomic.EXCHANGE, array, index, value)


def atomic_cas(array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Compare and swap: atomically store `value` in `array[index]` if that has the bits of `expected`.

    Return the element's old value, whether or not it was replaced.
    """
    return _thread("atomic_cas").atomic(Atomic.CAS, array, index, value, expected)
