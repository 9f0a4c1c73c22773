"""How shapes and strides reach an entry point, and the sizes that code and caller agree on.

A layout is a run of 64-bit words: the rank, then for each axis, fastest first, its extent and the
byte stride of every operand. Inputs come before outputs.
"""

from gompute_py.core.program import Interface

LINE = 64  # bytes in a CPU's cache line
GPU_ACCESS_BYTES = 16
GPU_ARGUMENT_BYTES = 4096  # the least that any supported driver allows a launch
GPU_MAX_RANK = 4
MAX_BLOCK_SIZE = 1024
_MAX_WIDE_OPERANDS = 24  # each holds four registers, and more would spill


def axis_words(operands: int) -> int:
    return 1 + operands


def layout_words(rank: int, operands: int) -> int:
    return 1 + rank * axis_words(operands)


def gpu_lanes(interface: Interface) -> int:
    """How many elements a GPU thread takes at once, which makes the widest access 16 bytes."""
    if len(interface.operands) > _MAX_WIDE_OPERANDS:
        return 1
    return GPU_ACCESS_BYTES // max(dtype.itemsize for dtype in interface.operands)


def gpu_rank(interface: Interface) -> int:
    """How many axes the launch arguments have room for. Below 1, the kernel cannot be launched."""
    operands = len(interface.operands)
    block = sum(slot.dtype.itemsize for slot in interface.slots)
    # The index range, the error word, the arrays, the rank, and the block with its padding.
    fixed = 8 * (3 + operands + 1) + block + 8
    return min(GPU_MAX_RANK, (GPU_ARGUMENT_BYTES - fixed) // (8 * axis_words(operands)))
