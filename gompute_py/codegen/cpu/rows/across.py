"""Several rows at a time, one in each lane. The lanes go through their rows in step wherever they can."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from typing import TypeAlias

from llvmlite import ir

from gompute_py.codegen.cpu.divergence import Divergence
from gompute_py.codegen.cpu.polling import Poller
from gompute_py.codegen.cpu.rows.access import Repeated, Scattered, Spaced
from gompute_py.codegen.cpu.staging import prefetch
from gompute_py.codegen.cpu.vector_body import Masked, vector_body
from gompute_py.codegen.cpu.vector_operations import VectorBody
from gompute_py.codegen.emit import INT64, Code, IRValue, Word, splat, type_suffix
from gompute_py.codegen.fold_tree import Folder, Parts
from gompute_py.codegen.operations import Callee, call_body, from_memory, to_memory
from gompute_py.codegen.row_body import Compile, Stream, Sweeper, stop
from gompute_py.core.dtypes import I64, DType, parts_of
from gompute_py.core.rows import Way
from gompute_py.core.tree import LANES
from gompute_py.ir.layout import LINE, row_lanes
from gompute_py.ir.program import Block, Branch, Node, Op, Program, Sweep

Place: TypeAlias = Repeated | Spaced | Scattered
_ITEMS_AHEAD = 4
_TOUCH_MEMORY = (Op.LOAD, Op.STORE, Op.SWEEP, Op.FOLD, Op.TRAP)


def across_body(module: ir.Module, program: Program, way: Way, register_bits: int) -> Code:
    """Return a body that takes each operand's first address, each one's pitch, and the number of rows.

    Only `Way.ACROSS` takes fewer rows than it has lanes. In `Way.DENSE`, each pitch is an element's size.
    """
    operands, lanes = program.interface.operands, row_lanes(program.interface)[way]
    interface = replace(program.interface.of_program, inputs=(I64,) * (2 * len(operands) + 1))
    form = Callee("rows.body", True, {}, [False] * len(interface.inputs), [])
    body = _AcrossBody(module, replace(interface, has_loops=False), lanes, register_bits, form)
    *words, count = body.code.args[2:-1]
    real = None if way is Way.APART else count
    body.given = [Spaced(*pair, real, lanes) for pair in zip(words, words[len(operands) :], strict=False)]
    pairs = zip(body.given, operands, strict=True)
    body.rows = (
        [replace(row, step=dtype.itemsize) for row, dtype in pairs] if way is Way.DENSE else body.given
    )
    body.way = way

    @cache
    def vectors(step: Program) -> Code:
        return vector_body(module, step, Divergence(step), lanes, register_bits)

    _Across(body, program, lanes, vectors).emit(program)
    return body.code


def _touch_memory(blocks: list[Block]) -> bool:
    return any(node.op in _TOUCH_MEMORY for block in blocks for node in block.nodes)


class _AcrossBody(VectorBody):
    given: list[Spaced]  # An index has no memory, so its pitch may be anything even if the rows are dense.
    rows: list[Spaced]
    way: Way

    def leaf(self, node: Node) -> IRValue:
        return self.given[node.value[0]].addresses if node.op is Op.INPUT else super().leaf(node)


class _Across(Masked):
    _body: _AcrossBody

    def __init__(self, body: _AcrossBody, program: Program, lanes: int, compile: Compile) -> None:
        super().__init__(body, Divergence(program), lanes, Poller(body.code, program))
        self._program, self._compile = program, compile
        self._totals: dict[Sweep, Parts] = {}

    def _is_costly(self, blocks: list[Block]) -> bool:
        """An operand that a launch does not use has no memory, so code that no lane takes must not run."""
        return _touch_memory(blocks) or super()._is_costly(blocks)

    def _keeps_lanes(self, source: Block, side: list[Block]) -> bool:
        is_uniform = isinstance(source.exit, Branch) and not self._analysis.varies(
            source.exit.args[0], source
        )
        return is_uniform and self._is_costly(side)

    def _skippable(self, mask: IRValue, blocks: list[Block]) -> AbstractContextManager[None]:
        """Most branches that touch memory are the usual path, so they are not marked as rare."""
        if _touch_memory(blocks):
            return self._code.when(self._any(mask))
        return super()._skippable(mask, blocks)

    def _spaced(self, address: Node, block: Block) -> Spaced | None:
        """Return where the lanes are, if each is at the same offset in its own row."""
        if address.op is Op.INPUT:
            return self._body.rows[int(address.value[0])]
        if address.op is not Op.ADD or self._analysis.is_captured(address, block):
            return None
        start, offset = address.args
        if self._analysis.varies(offset, block) or (place := self._spaced(start, block)) is None:
            return None
        return place.moved(self._code.word(self._read(offset, block)))

    def _place(self, address: Node, block: Block) -> Place:
        if not self._analysis.varies(address, block):
            return Repeated(self._code.word(self._read(address, block)), self._lanes)
        return self._spaced(address, block) or Scattered(self._code, self._vector(address, block))

    def _node(self, node: Node, block: Block, mask: IRValue) -> None:
        b, args = self._b, node.args
        if node.op in (Op.LOAD, Op.STORE) and self._body.way is Way.APART and self._analysis.loop_of[block]:
            self._fetch_next_rows(args[0], block)
        if node.op is Op.LOAD and node in self._analysis.varying:
            self._define(
                node, from_memory(b, self._place(args[0], block).load(node.dtype, mask), node.dtype), mask
            )
        elif node.op is Op.STORE:
            value = to_memory(b, self._vector(args[1], block), args[1].dtype)
            self._place(args[0], block).store(value, args[1].dtype, mask)
        elif node.op is Op.TRAP:
            condition = self._read(args[0], block)
            if self._analysis.varies(args[0], block):
                condition = self._any(b.and_(mask, self._widened(condition))).value
            with b.if_then(condition, likely=False):
                stop(self._body, node)
        elif node.op in (Op.SWEEP, Op.FOLD):
            self._sweep(node, block, mask)
        else:
            super()._node(node, block, mask)

    def _fetch_next_rows(self, address: Node, block: Block) -> None:
        """Fetch the rows that come after these, from first to last, in the time that these take."""
        if (place := self._spaced(address, block)) is not None:
            while address.op is Op.ADD:
                address = address.args[0]
            first = self._body.rows[address.value[0]].start
            prefetch(first + (place.start - first + place.step) * place.lanes, 2)

    def _sweep(self, node: Node, block: Block, mask: IRValue) -> None:
        sweep, result = node.value
        if sweep not in self._totals:
            operands = sweep.split(node.args)
            starts = range(2, 2 + 2 * len(operands.reads + operands.writes), 2)
            args = [
                self._place(x, block) if k in starts else self._read(x, block)
                for k, x in enumerate(node.args)
            ]
            sweeper = _AcrossSweeper(self._body, node, args, self._compile, self._program)
            self._totals[sweep] = sweeper.emit_under(mask)
        if node.op is Op.FOLD:
            total = from_memory(self._b, self._totals[sweep][result], node.dtype)
            if node not in self._analysis.varying:  # It is the same in all the lanes that have computed it.
                bits = self._b.bitcast(mask, ir.IntType(self._lanes))
                lane = self._code.call(f"llvm.cttz.i{self._lanes}", bits, ir.IntType(1)(1), result=bits.type)
                total = self._b.extract_element(total, lane.value)
            self._define(node, total, mask)


class _MaskedFolder(Folder):
    def __init__(
        self, code: Code, combine: Code, error: Word, stop: Word, mask: Callable[[Word], IRValue]
    ) -> None:
        super().__init__(code, combine, error, stop)
        self._mask = mask

    def combined(self, total: Parts, value: Parts, at: Word) -> Parts:
        mask = self._mask(at)
        merged = call_body(self._code, self._combine, None, self._error, [*total, *value], mask)
        return [self._code.b.select(mask, new, old) for new, old in zip(merged, total, strict=True)]


class _AcrossSweeper(Sweeper):
    """Each stream starts at a `Place`. If the rows' lengths differ, the loops run to the longest."""

    def emit_under(self, mask: IRValue) -> Parts:
        b, self._mask, self._lengths = self.code.b, mask, None
        if isinstance(self.length.value.type, ir.VectorType):
            self._lengths = b.select(mask, self.length.value, ir.Constant(self.length.value.type, None))
            self.length = self.code.call(
                f"llvm.vector.reduce.smax.{type_suffix(self._lengths.type)}", self._lengths
            )
        return self.emit()

    def folder(self, combine: Code, stop: Word) -> Folder:
        return _MaskedFolder(self.code, combine, self.error, stop, self.mask)

    def spread(self, value: IRValue) -> IRValue:
        is_vector = isinstance(value.type, ir.VectorType)
        return value if is_vector else splat(self.code.b, value, self._mask.type.count)

    def mask(self, at: Word) -> IRValue:
        if self._lengths is None:
            return self._mask
        return self.code.b.icmp_signed("<", self.spread(at.value), self._lengths)

    def _place(self, stream: Stream, at: Word) -> Place:
        b, (start, stride) = self.code.b, stream
        if self._lengths is None and stride.type == INT64:
            place: Place = start.moved(at * self.code.word(stride))
            return place
        # A lane that has no item here stays at its first, which keeps a counter inside its table.
        positions = self.spread(at.value)
        positions = b.select(self.mask(at), positions, ir.Constant(positions.type, None))
        return Scattered(self.code, b.add(start.addresses, b.mul(positions, self.spread(stride))))

    def _ahead(self, at: Word) -> Word:
        """Return how far it is to an item that the sweep will soon reach."""
        if not self.sweep.combine:
            return self.code.word(_ITEMS_AHEAD)
        # A fold takes the items of one of the tree's lanes, and then starts again with the next lane.
        lanes = self.tree_lanes()
        whole = (self.length + (LANES - 1)) // LANES * LANES
        leap = whole.min(lanes * _ITEMS_AHEAD)
        return (at + leap < whole).pick(leap, leap - whole + 1)

    def load(self, stream: Stream, at: Word, dtype: DType | None) -> Parts:
        place = self._place(stream, at)
        if dtype is None:
            return [place.addresses]
        if isinstance(place, Spaced) and isinstance(place.step, int):
            ahead = self._ahead(at) * self.code.word(stream[1])
            for line in range(0, place.lanes * place.step, LINE):
                prefetch(place.start + ahead + line, 2)
        part, count = parts_of(dtype)
        return [place.moved(k * part.itemsize).load(part, self.mask(at)) for k in range(count)]

    def store(self, stream: Stream, at: Word, dtype: DType, parts: Parts) -> None:
        place, part = self._place(stream, at), parts_of(dtype)[0]
        for k, value in enumerate(parts):
            place.moved(k * part.itemsize).store(value, part, self.mask(at))
