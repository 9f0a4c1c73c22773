"""One row at a time. The kernel's own code is scalar, and each sweep takes a vector of items at a step."""

from collections.abc import Sequence
from functools import cache

from llvmlite import ir

from gompute_py.codegen.cpu.divergence import Divergence
from gompute_py.codegen.cpu.fold import LaneFolder
from gompute_py.codegen.cpu.polling import polled_body
from gompute_py.codegen.cpu.rows.access import Spaced
from gompute_py.codegen.cpu.staging import prefetch
from gompute_py.codegen.cpu.vector_body import vector_body
from gompute_py.codegen.emit import INT32, Code, IRValue, Word, shuffle, splat
from gompute_py.codegen.fold_tree import Parts
from gompute_py.codegen.operations import call_body
from gompute_py.codegen.row_body import RowBody, Stream, Sweeper
from gompute_py.core.dtypes import DType, parts_of
from gompute_py.core.tree import LANES, RADIX
from gompute_py.ir.layout import LINE
from gompute_py.ir.program import Node, Program

_GROUPS = LANES // RADIX
_PREFETCH_BYTES = 4096


def along_body(module: ir.Module, program: Program, register_bits: int) -> Code:
    return polled_body(_AlongBody(module, program, register_bits), program)


class _AlongBody(RowBody):
    def __init__(self, module: ir.Module, program: Program, register_bits: int) -> None:
        @cache
        def vectors(step: Program, lanes: int = LANES) -> Code:
            return vector_body(module, step, Divergence(step), lanes, register_bits)

        super().__init__(module, program, vectors)
        self.vectors = vectors

    def make_sweeper(self, node: Node, args: Sequence[IRValue]) -> Sweeper:
        return _AlongSweeper(self, node, args, self.compile, self.program)


class _AlongSweeper(Sweeper):
    body: _AlongBody

    def run(self) -> None:
        with self.code.counted_loop(0, self.length, LANES) as at:
            self.store_item(at)

    def fold(self, combine: Code) -> Parts:
        code, b = self.code, self.code.b
        lanes = LaneFolder(code, combine, self.error, self.length).fold_all(code.word(0), LANES, self.item)
        count = splat(b, self.length.min(LANES).cast("trunc", INT32).value, _GROUPS)

        def fold_lanes(vectors: Parts, steps: list[list[int]], size: int) -> Parts:
            """Combine the lanes that each step names. Each of those stands for `size` of the tree's lanes."""
            assert self.sweep.combine
            function = self.body.vectors(self.sweep.combine, _GROUPS)
            total = [shuffle(b, vector, vector, steps[0]) for vector in vectors]
            for chosen in steps[1:]:
                mask = b.icmp_signed("<", ir.Constant(count.type, [lane * size for lane in chosen]), count)
                values = (shuffle(b, vector, vector, chosen) for vector in vectors)
                merged = call_body(code, function, None, self.error, [*total, *values], mask)
                total = [b.select(mask, new, old) for new, old in zip(merged, total, strict=True)]
            return total

        groups = fold_lanes(lanes, [list(range(k, LANES, RADIX)) for k in range(RADIX)], 1)
        totals = fold_lanes(groups, [[k] * _GROUPS for k in range(_GROUPS)], RADIX)
        return [b.extract_element(vector, INT32(0)) for vector in totals]

    def spread(self, value: IRValue) -> IRValue:
        return splat(self.code.b, value, LANES)

    def _spaced(self, stream: Stream, at: Word) -> Spaced:
        return Spaced(self.address(stream, at), self.code.word(stream[1]), self.length - at, LANES)

    def load(self, stream: Stream, at: Word, dtype: DType | None) -> Parts:
        place = self._spaced(stream, at)
        if dtype is None:
            return [place.addresses]
        for line in range(0, LANES * dtype.itemsize, LINE):
            prefetch(place.start + (_PREFETCH_BYTES + line))
        part, count = parts_of(dtype)
        return [place.moved(k * part.itemsize).load(part) for k in range(count)]

    def store(self, stream: Stream, at: Word, dtype: DType, parts: Parts) -> None:
        place, part = self._spaced(stream, at), parts_of(dtype)[0]
        for k, value in enumerate(parts):
            place.moved(k * part.itemsize).store(value, part)
