"""Reads and writes the caller's memory, which a stand-in knows only by address."""

import ctypes

from .errors import Code, require


def checked(address: int) -> int:
    require(address, Code.INVALID_VALUE, "a pointer argument is null")
    require(address < 2**56, Code.INVALID_VALUE, f"{address:#x} is not a host address")
    return address


def read(address: int, size: int) -> bytes:
    return ctypes.string_at(checked(address), size)


def read_text(address: int) -> str:
    return ctypes.string_at(checked(address)).decode("latin-1")


def array(address: int, ctype: type, count: int) -> ctypes.Array:
    return (ctype * count).from_address(checked(address)) if count else (ctype * 0)()


def write_int(address: int, value: int) -> None:
    ctypes.c_int.from_address(checked(address)).value = value


def write_pointer(address: int, value: int) -> None:
    ctypes.c_uint64.from_address(checked(address)).value = value


def write_text(address: int, capacity: int, text: str) -> int:
    """Writes as much as fits with its terminator, and returns that length."""
    data = text.encode()[: capacity - 1]
    ctypes.memmove(checked(address), data + b"\0", len(data) + 1)
    return len(data)
