"""How shapes and strides reach an entry point, and the sizes that code and caller agree on.

A layout is a run of 64-bit words: the rank, then for each axis, fastest first, its extent and the
byte stride of every operand. Inputs come before outputs.

An input from `g.index` has no memory. Its address has the top bit set, which no real one has, and each
element's value is in the other bits of its address. So it broadcasts and strides as any array does.
"""

from gompute_py.core.dtypes import DType, is_half
from gompute_py.core.rows import Way
from gompute_py.core.slots import Form
from gompute_py.ir.program import Interface

LINE = 64  # bytes in a CPU's cache line
CAN_POLL = 1 << 32  # the 64 bits at a CPU entry's `error`, if the address of a poll function follows them
SCRATCH_SUFFIX = "_scratch"  # of the function that says how much memory a block needs on the CPU
MAX_BLOCK_SIZE = 1024
MAX_GRID, MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
MAX_SHARED_BYTES = 48 << 10  # what NVIDIA lets a kernel declare. AMD has more.
SHUFFLE_LANES = 32  # an NVIDIA warp, and a whole or a half AMD wave
INDEX_ADDRESS = -(1 << 63)
INDEX_STRIDE = 32  # larger than any element, so that an index is never taken for a contiguous array
MAX_INDEX = (1 << 63) // INDEX_STRIDE
ASSUMED_TRIPS = 16  # of each loop and each sweep, in an interface's estimate of its operations
ROW_SHARES = 32  # The CPU's pool counts a row as this many elements, so that a few long rows can wake it.
SHARING_THREADS = 256  # the most that share a row on a GPU

_STRIP_BYTES = 256
_WIDER_STRIPS = {16 * ASSUMED_TRIPS: 1024, 32 * ASSUMED_TRIPS: 512}  # by the most operations of a loop
_STREAMING_OPERATIONS = 40 * ASSUMED_TRIPS * ASSUMED_TRIPS
_STREAMS = 4  # With more rows, each read and written, the ways of a cache set run out.


def can_count(dtype: DType) -> bool:
    """Whether an input of this type may come from `g.index`."""
    return dtype.kind in "iuf" and not is_half(dtype)


def cpu_fold_depth(interface: Interface) -> int:
    """A span is the least that a thread takes, so a costly kernel has short ones."""
    return 3 if interface.operations < 100 and not interface.has_loops else 1


def row_lanes(interface: Interface) -> dict[Way, int]:
    """Return the ways in which the CPU can run a kernel that takes rows, and the rows in a step of each.

    A loop down dense rows reads a strip of the array, and only a wide strip lets memory keep up.
    """
    assert interface.rows
    size = min(8, max(4, *(dtype.itemsize for dtype in interface.inputs or interface.outputs)))
    lanes = {Way.ALONG: 1, Way.ACROSS: LINE // size}
    is_edge = interface.rows.reach and any(slot.form is Form.WORD for slot in interface.slots)
    if not (is_edge or any(dtype.kind == "c" for dtype in interface.operands)):
        wider = _WIDER_STRIPS if interface.has_loops and not interface.rows.scratch else {}
        fitting = (strip for most, strip in wider.items() if interface.operations <= most)
        lanes[Way.DENSE] = max(fitting, default=_STRIP_BYTES) // size
    if interface.has_loops and not interface.rows.can_share and interface.operations <= _STREAMING_OPERATIONS:
        lanes[Way.APART] = _STREAMS
    return lanes


def axis_words(operands: int) -> int:
    return 1 + operands


def layout_words(rank: int, operands: int) -> int:
    return 1 + rank * axis_words(operands)
