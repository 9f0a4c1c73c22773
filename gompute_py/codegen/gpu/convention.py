"""What a GPU entry point and the host that launches it agree on. This module needs no compiler.

The arguments are `begin, end, error, arrays..., words, params`. The `words` are a layout (see `ir.layout`)
with room for `max_rank` axes. In convention 1, which bundles of format 1 have, they end there. In convention
2 these follow:

- For each axis but the last, `RECIPROCAL_SCALE // extent`, so that a kernel never divides.
- The patterns. Bit k says that every group of operand k is contiguous, and is aligned as its first is. Bit
  `REPEATED + k` says that every group of it is one element, repeated. A group is `lanes` successive elements.
- For a reduction, the size of a span, whether to finish, and the address of the workspace.
- For a kernel that takes rows, the `Way`, the number of threads or blocks that take rows, and for each
  scratch row the distance from one worker's to the next.
"""

from collections.abc import Sequence

from gompute_py.core import tree
from gompute_py.core.dtypes import DType
from gompute_py.ir.layout import MAX_SHARED_BYTES, layout_words
from gompute_py.ir.program import Entry

ACCESS_BYTES = 16  # the widest load or store
ARGUMENT_BYTES = 4096  # the least that any supported driver allows a launch
RECIPROCAL_SCALE = 2**63 - 1
REPEATED = 32
COUNT_BYTES = 4  # of a bin in shared memory

# A block folds one chunk at a time, of which each thread takes tiles. Its workspace has a row of lanes for
# each tile, for each eight tiles, for each level of the tree above a chunk, and for the last lanes.
TILE_DEPTH, CHUNK_DEPTH, MAX_DEPTH = 1, 3, 19
WORKSPACE_ROWS = tree.RADIX**2, tree.RADIX, MAX_DEPTH - CHUNK_DEPTH + 1, 1

_MAX_RANK = 4
_MAX_GROUPED_OPERANDS = 24  # each holds four registers, and more would spill
_MAX_HELD = 4 * _MAX_GROUPED_OPERANDS  # elements, since AMD gives even a byte a whole register
_MAX_FOLDED_LANES, _MAX_FOLDED_BYTES = 8, 64  # the accumulators that one thread holds
_FOLD_WORDS, _ROW_WORDS = 3, 2


class Convention:
    """The sizes that one entry point of a kernel is built for."""

    def __init__(self, entries: Sequence[Entry], number: int = 0) -> None:
        self.interface = interface = entries[number].interface
        self.is_current, self.folds = entries[number].gpu_convention > 1, len(entries) > 1
        # These are the operands that lie as the layout says. A reduction's outputs are its lanes.
        self.elements: tuple[DType, ...] = interface.inputs if self.folds else interface.operands
        self.is_grouped = len(self.elements) in range(1, _MAX_GROUPED_OPERANDS + 1) and not interface.rows

        accumulator = sum(dtype.itemsize for dtype in entries[0].interface.outputs) * self.folds
        self.lanes = self._choose_lanes(accumulator) if self.is_grouped else 1

        # These two are for one block. What does not fit its shared memory is in global memory.
        self.workspace_bytes = sum(WORKSPACE_ROWS) * tree.LANES * accumulator
        self.has_shared_workspace = self.workspace_bytes <= MAX_SHARED_BYTES
        self.has_shared_bins = self.is_current and 0 < interface.bins * COUNT_BYTES <= MAX_SHARED_BYTES

        # The index range, the error word, the arrays, and the parameter block with its padding.
        fixed = 8 * (3 + len(interface.operands)) + sum(slot.dtype.itemsize for slot in interface.slots) + 8
        ranks = range(1, _MAX_RANK + 1)
        # It is 0 if the kernel cannot be launched.
        self.max_rank = sum(fixed + 8 * self._words_for(rank) <= ARGUMENT_BYTES for rank in ranks)
        self.words = self._words_for(self.max_rank)
        self.first_reciprocal = layout_words(self.max_rank, len(interface.operands))
        self.patterns = self.first_reciprocal + self.max_rank - 1

    def _choose_lanes(self, accumulator: int) -> int:
        """Return the size of a group, which makes the widest access 16 bytes if the registers allow."""
        most = min(ACCESS_BYTES // max(d.itemsize for d in self.elements), _MAX_HELD // len(self.elements))
        if accumulator:
            most = min(most, _MAX_FOLDED_LANES, max(1, _MAX_FOLDED_BYTES // accumulator))
        return 1 << most.bit_length() - 1

    def _words_for(self, rank: int) -> int:
        rows = self.interface.rows
        added = rank + _FOLD_WORDS * self.folds + (_ROW_WORDS + len(rows.scratch) if rows else 0)
        return layout_words(rank, len(self.interface.operands)) + added * self.is_current
