"""Builds the nodes and blocks of a program, and folds operations on constants as it goes."""

from collections.abc import Callable, Sequence
from typing import Any

from gompute_py.core.dtypes import BOOL, Array, DType
from gompute_py.ir.folding import fold
from gompute_py.ir.marks import Mark
from gompute_py.ir.program import COMPARISONS, Block, Branch, Fault, Jump, Node, Op, Return

MAX_NODES = 50_000


class ProgramTooLarge(Exception):
    """The program is past a limit on its size. The front end adds the file and line."""


class ProgramBuilder:
    """Appends nodes to `block`. An operation on constants gives a constant, so callers can prune branches."""

    def __init__(self) -> None:
        self.entry = self.block = Block()
        self._failed: list[Block] = []
        self.size = 0
        self.always_fails = False

    @staticmethod
    def constant(value: Any, dtype: DType) -> Node:
        return Node(Op.CONSTANT, dtype, value=dtype.type(value))

    def op(self, op: Op, *operands: Node | float, to: DType | None = None) -> Node:
        """Return the result of an operation. A Python number takes the type of the other operands."""
        args = self._nodes(operands)
        dtype = BOOL if op in COMPARISONS else args[0].dtype if to is None else to
        if op in (Op.CONVERT, Op.BITCAST) and dtype == args[0].dtype:
            return args[0]
        if all(arg.op is Op.CONSTANT for arg in args):
            return Node(Op.CONSTANT, dtype, value=fold(op, dtype, [arg.value for arg in args]))
        if op is Op.DIV and args[1].op is Op.CONSTANT and args[1].value == 1:
            return args[0]
        if dtype == BOOL and op in (Op.AND, Op.OR):
            for known, other in (args, args[::-1]):
                if known.op is Op.CONSTANT:
                    return other if bool(known.value) == (op is Op.AND) else known
        return self.append(Node(op, dtype, args))

    def select(self, condition: Node, then: Node | float, otherwise: Node | float) -> Node:
        args = self._nodes((then, otherwise))
        if condition.op is Op.CONSTANT:
            return args[0 if condition.value else 1]
        return self.append(Node(Op.SELECT, args[0].dtype, (condition, *args)))

    def negated(self, condition: Node) -> Node:
        return self.op(Op.XOR, condition, True)

    def lookup(self, table: Array, index: Node) -> Node:
        if index.op is Op.CONSTANT:
            return self.constant(table[index.value], table.dtype)
        return self.append(Node(Op.LOOKUP, table.dtype, (index,), table))

    def branch(self, condition: Node, *, rare: bool = False) -> tuple[Block, Block]:
        """End the current block with a branch, and return the new blocks for true and for false."""
        sides = Block(), Block()
        self.block.exit = Branch(sides, (condition,), rare)
        return sides

    def either(
        self, condition: Node, then: Callable[[], Sequence[Node]], otherwise: Callable[[], Sequence[Node]]
    ) -> list[Node]:
        """Build `then() if condition else otherwise()` as a branch."""
        joined = Block()
        for side, build in zip(self.branch(condition), (then, otherwise), strict=True):
            self.block = side
            values = tuple(build())
            self.block.exit = Jump(joined, values)
        joined.params, self.block = [Node(Op.MERGED, value.dtype) for value in values], joined
        return list(joined.params)

    def repeat(
        self, count: Node, step: Callable[[Node, list[Node]], Sequence[Node]], values: Sequence[Node] = ()
    ) -> list[Node]:
        """Build `for index in range(count): values = step(index, values)`, and return the last values."""
        first = self.constant(0, count.dtype), *values
        header = Block([Node(Op.MERGED, value.dtype) for value in first])
        self.block.exit, self.block, (index, *carried) = Jump(header, first), header, header.params
        self.block, after = self.branch(self.op(Op.LT, index, count))
        following = step(index, carried)
        self.block.exit = Jump(header, (self.op(Op.ADD, index, 1), *following))
        self.block = after
        return carried

    def fail_if(self, condition: Node, fault: Fault) -> None:
        """End the element at a fault. If it ran on with a made-up value, a loop might never stop."""
        if condition.op is Op.CONSTANT and not condition.value:
            return
        self.block, rest = self.branch(condition)
        self.fail(fault)
        self.block = rest

    def trap_if(self, condition: Node, fault: Fault) -> None:
        """Stop a kernel that takes rows at a fault. Unlike `fail_if`, this makes no branch."""
        if condition.op is not Op.CONSTANT or condition.value:
            self.append(Node(Op.TRAP, BOOL, (condition,), fault))

    def report(self, code: int) -> None:
        """Put a `Fault`, or the code of a notice, in the error word."""
        self.block.nodes.append(Node(Op.FAIL, BOOL, value=code))

    def fail(self, code: int) -> None:
        """End the element at a fault or an exception, and with it the current block."""
        self.report(code)
        self._failed.append(self.block)

    def reopen_failure(self) -> None:
        """Make the last block that failed the current one, for a program in which every path fails."""
        self.block, self.always_fails = self._failed.pop(), True

    def report_if(self, condition: Node, fault: Fault) -> None:
        """Report a fault, and let the element run on."""
        if condition.op is Op.CONSTANT and not condition.value:
            return
        sides, self.block = self.branch(condition, rare=True), Block()
        sides[0].nodes.append(Node(Op.FAIL, BOOL, value=fault))
        for side in sides:
            side.exit = Jump(self.block, ())

    def mark(self, mark: Mark, value: Node, *others: Node) -> Node:
        """Return an integer with a note for `ir.exactness`. A constant needs none."""
        if all(node.op is Op.CONSTANT for node in (value, *others)):
            return value
        self.block.nodes.append(node := Node(Op.MARK, value.dtype, (value, *others), mark))
        return node

    def close(self, results: Sequence[Node]) -> None:
        """End the program with its one `Return`. An element that has failed returns zeros."""
        if self._failed:
            last = Block(params=[Node(Op.MERGED, node.dtype) for node in results])
            self.block.exit = Jump(last, tuple(results))
            for block in self._failed:
                block.exit = Jump(last, tuple(self.constant(0, node.dtype) for node in results))
            self.block, results = last, last.params
        self.block.exit = Return(tuple(results))

    def append(self, node: Node) -> Node:
        """Add a node to the current block as it is, with no folding."""
        self.grow(1)
        self.block.nodes.append(node)
        return node

    def grow(self, operations: int) -> None:
        """Count operations toward the limit on a program's size."""
        self.size += operations
        if self.size > MAX_NODES:
            raise ProgramTooLarge(
                f"the kernel has over {MAX_NODES} operations once its helpers are inlined. "
                "Turn repeated calls into a loop over a range."
            )

    def _nodes(self, operands: tuple[Node | float, ...]) -> tuple[Node, ...]:
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Node))
        return tuple(o if isinstance(o, Node) else self.constant(o, dtype) for o in operands)
