"""Device memory: addresses that the host cannot dereference, each backed by a NumPy array."""

import itertools
from dataclasses import dataclass

import numpy as np

POISON = 0xA5

# Each region has a 1 TiB slot to itself that is never used again, so an overrun or a stale pointer
# cannot land in another region. The first slot is above every address that an x86-64 process has.
SLOT_SHIFT = 40
_slots = itertools.count(1 << 17)


def fresh_address(alignment: int) -> int:
    """An address with exactly this alignment, just below 2**32 in its slot to expose a lost carry."""
    return (next(_slots) << SLOT_SHIFT) + 2**32 - alignment


def poisoned(size: int) -> np.ndarray:
    """Fresh bytes, padded so that they can be viewed as any type."""
    return np.full(-(-size // 8) * 8, POISON, np.uint8)


@dataclass(eq=False)
class Region:
    """`size` bytes at a device address. With a stride, each thread has its own copy in `data`."""

    address: int
    size: int
    data: np.ndarray
    space: str = "global"
    writable: bool = True
    stride: int = 0

    @property
    def slot(self) -> int:
        return self.address >> SLOT_SHIFT

    def holds(self, address: int, size: int) -> bool:
        return self.address <= address and address + size <= self.address + self.size
