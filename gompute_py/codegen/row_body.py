"""A kernel that takes rows, for one row at a time. Its sweeps are plain loops by default."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from llvmlite import ir

from gompute_py.codegen.emit import Code, IRValue, Word
from gompute_py.codegen.fold_tree import Folder, Parts
from gompute_py.codegen.operations import Body, call_body, from_memory, to_memory
from gompute_py.core import tree
from gompute_py.core.dtypes import DType, parts_of
from gompute_py.ir.program import Node, Op, Program, Sweep

Stream = tuple[IRValue, IRValue]  # an address and a stride
Compile = Callable[[Program], Code]


class Sweeper:
    """Emits one sweep in a body, an item at a time. `args` are its operands' values."""

    def __init__(
        self, body: Body, node: Node, args: Sequence[IRValue], compile: Compile, kernel: Program
    ) -> None:
        self.body, self.code, self.error = body, body.code, body.code.args[1]
        self.sweep: Sweep = node.value[0]
        self.operands, self._types = (
            self.sweep.split(args),
            self.sweep.split([arg.dtype for arg in node.args]),
        )
        self.length: Word = self.code.word(self.operands.length)
        program = self.sweep.body
        self._element = compile(
            replace(program, interface=replace(program.interface, slots=kernel.interface.slots))
        )
        self._compile = compile

    def emit(self) -> Parts:
        """Return the parts of a fold's total, in memory form. A sweep that stores has none."""
        if self.sweep.combine:
            return self.fold(self._compile(self.sweep.combine))
        self.run()
        return []

    def run(self) -> None:
        with self.code.counted_loop(0, self.length) as at:
            self.store_item(at)

    def tree_lanes(self) -> Word:
        """With one item in each of the tree's lanes, those are folded just as the items of one lane are."""
        return (self.length <= tree.LANES).pick(1, self.code.word(self.operands.lanes))

    def fold(self, combine: Code) -> Parts:
        lanes = self.tree_lanes()
        items, totals = self.folder(combine, self.length), self.folder(combine, self.length.min(lanes))
        return totals.fold(self.code.word(0), 1, 2, lambda lane: items.fold_all(lane, lanes, self.item))

    def folder(self, combine: Code, stop: Word) -> Folder:
        return Folder(self.code, combine, self.error, stop)

    def item(self, at: Word) -> Parts:
        streams = zip(self.operands.reads, self.sweep.counts, self.sweep.body.interface.inputs, strict=False)
        parts = [
            part for stream, counts, d in streams for part in self.load(stream, at, None if counts else d)
        ]
        pairs = zip(self.operands.others, self._types.others, strict=True)
        parts += (self.spread(to_memory(self.code.b, value, dtype)) for value, dtype in pairs)
        return call_body(self.code, self._element, self.code.args[0], self.error, parts, self.mask(at))

    def store_item(self, at: Word) -> None:
        parts = iter(self.item(at))
        for stream, dtype in zip(self.operands.writes, self.sweep.body.interface.outputs, strict=True):
            self.store(stream, at, dtype, [next(parts) for _ in range(parts_of(dtype)[1])])

    def spread(self, value: IRValue) -> IRValue:
        """Return a value of the kernel's in the form in which the sweep's body takes it."""
        return value

    def mask(self, at: Word) -> IRValue:
        """Return the lanes that have an item here, or None if all do."""
        return None

    def address(self, stream: Stream, at: Word) -> Word:
        return self.code.word(stream[0]) + at * self.code.word(stream[1])

    def load(self, stream: Stream, at: Word, dtype: DType | None) -> Parts:
        """Return the parts of a stream's item or, with no `dtype`, its address."""
        address = self.address(stream, at)
        if dtype is None:
            return [address.value]
        part, count = parts_of(dtype)
        return [self.body.load((address + k * part.itemsize).value, part) for k in range(count)]

    def store(self, stream: Stream, at: Word, dtype: DType, parts: Parts) -> None:
        address, part = self.address(stream, at), parts_of(dtype)[0]
        for k, value in enumerate(parts):
            self.body.store((address + k * part.itemsize).value, value, part)


def stop(body: Body, trap: Node) -> None:
    """Report a trap's fault, and leave the body."""
    body.fail(trap)
    body.b.ret(ir.Constant(body.code.function.ftype.return_type, None))


class RowBody(Body):
    """`compile` gives the function of a sweep's program, in the form that `make_sweeper` needs."""

    def __init__(self, module: ir.Module, program: Program, compile: Compile, address_space: int = 0) -> None:
        super().__init__(module, program.interface.of_program, None, address_space)
        self.program, self.compile = program, cache(compile)
        self._totals: dict[Sweep, Parts] = {}

    def make_sweeper(self, node: Node, args: Sequence[IRValue]) -> Sweeper:
        return Sweeper(self, node, args, self.compile, self.program)

    def compute(self, node: Node, args: Sequence[IRValue]) -> IRValue:
        if node.op is Op.STORE:
            return self.store(args[0], to_memory(self.b, args[1], node.args[1].dtype), node.args[1].dtype)
        if node.op is Op.TRAP:
            with self.b.if_then(args[0], likely=False):
                stop(self, node)
            return None
        if node.op not in (Op.SWEEP, Op.FOLD):
            return super().compute(node, args)
        sweep, result = node.value
        if sweep not in self._totals:
            self._totals[sweep] = self.make_sweeper(node, args).emit()
        return from_memory(self.b, self._totals[sweep][result], node.dtype) if node.op is Op.FOLD else None
