"""The programs of reductions and of scans."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gompute_py.core import tree
from gompute_py.core.dtypes import BOOL, I64, DType
from gompute_py.core.recipes import AGAIN, AXIS, WHERE, Accumulation, Fold, Scan, ScanStart
from gompute_py.frontend import tables
from gompute_py.frontend.accumulators import (
    Accumulator,
    Masked,
    Total,
    make_accumulator,
    nodes_of,
    numbers_of,
)
from gompute_py.frontend.builder import Builder, RowFacts
from gompute_py.frontend.interpreter import Interpreter
from gompute_py.frontend.programs.elements import build_element, input_leaves
from gompute_py.frontend.programs.library import library_program
from gompute_py.frontend.programs.passes import Built, Sweeps, close_program, interpret
from gompute_py.frontend.rows import model, sweeps
from gompute_py.frontend.values import Struct, Value, is_tuple
from gompute_py.ir.program import Node, Op, Program, Reduction


def close_reduction(built: Built) -> Program:
    recipe = built.definition.recipe
    assert isinstance(recipe, Accumulation)
    return _Programs(built).reduction(recipe)


def close_scan(built: Built) -> Program:
    recipe = built.definition.recipe
    assert isinstance(recipe, Scan)
    return _Programs(built).scan(recipe)


class _Programs:
    """Builds one form of a reduction or a scan, from an element that gives the types."""

    def __init__(self, built: Built) -> None:
        self._definition, self._signature, self._environment, self._first, self._element = built
        self._form = built.signature.form.split()

    def _interpret(self, build: Callable[[Interpreter], Value]) -> tuple[Interpreter, Value]:
        return interpret(self._environment, library_program, build, self._first.notices)

    def _program(self, build: Callable[[Interpreter], Value], inputs: Sequence[DType]) -> Program:
        b, result = self._interpret(build)
        return close_program(b, self._definition.name, inputs, result)

    def _start(self, recipe: Accumulation, is_scan: bool = False) -> tuple[DType, ...]:
        """Choose the accumulator, and return the dtypes of the kernel's inputs."""
        accumulator = make_accumulator(
            self._first,
            recipe,
            self._element,
            self._definition.name,
            lambda build: self._interpret(build)[1],
            is_scan,
        )
        self._accumulator: Accumulator = Masked(accumulator) if WHERE in self._form else accumulator
        if AGAIN in self._form:
            return self._accumulator.dtypes
        return (
            *self._signature.column_dtypes,
            *[I64] * accumulator.needs_position,
            *[BOOL] * (WHERE in self._form),
        )

    def _enter(self, b: Builder, items: Sequence[Value]) -> Total:
        """Return the total of one item of each input."""
        if AGAIN in self._form:
            return list(items)
        accumulator, count = self._accumulator, len(self._signature.column_dtypes)
        position = items[count] if accumulator.needs_position else None

        def element() -> Value:
            return build_element(self._definition, self._signature, b, items[:count])

        if isinstance(accumulator, Masked):
            return accumulator.enter_if(b, items[-1].node, element, position)
        return accumulator.enter(b, element(), position)

    def reduction(self, recipe: Accumulation) -> Program:
        inputs = self._start(recipe)
        is_axial = AXIS in self._form
        program = (
            self._program(partial(self._reduce_row, inputs), inputs) if is_axial else self._whole(inputs)
        )
        return replace(program, interface=replace(program.interface, returns_tuple=is_tuple(self._element)))

    def _whole(self, inputs: Sequence[DType]) -> Program:
        accumulator = self._accumulator
        totals, argument = accumulator.dtypes, accumulator.argument
        steps = Reduction(
            self._program(lambda b: _tuple(argument(b, 0)), totals),
            self._program(
                lambda b: _tuple(accumulator.combine(b, argument(b, 0), argument(b, 1))), totals * 2
            ),
            self._program(lambda b: accumulator.shaped(accumulator.finish(b, argument(b, 0))), totals),
        )
        if len(inputs) > len(self._signature.column_dtypes):
            first = self._program(lambda b: _tuple(self._enter(b, input_leaves(b, inputs))), inputs)
        else:
            total = _tuple(accumulator.enter(self._first, self._element))
            first = close_program(self._first, self._definition.name, inputs, total)
        return replace(first, reduction=steps)

    def _reduce_row(self, inputs: Sequence[DType], b: Interpreter) -> Value:
        """Fold rows that are not empty. The outputs are the results and then the total. Only one is stored.

        The launch's words are the length, the tree's lanes, and whether to store the results.
        """
        accumulator = self._accumulator
        outputs = accumulator.results + accumulator.dtypes
        b.rows = RowFacts(len(inputs) + len(outputs), Sweeps(b), results=len(accumulator.results))
        length, lanes, finishes = (model.word(b, k) for k in range(3))
        rows = [model.operand(b, k, dtype, [length]) for k, dtype in enumerate(inputs)]
        if accumulator.needs_position and AGAIN not in self._form:
            k = len(self._signature.column_dtypes)
            rows[k] = model.counted_operand(b, k, length)
        total = sweeps.fold(b, rows, accumulator, self._enter, lanes, length)

        def store(first: int, numbers: Total) -> list[Node]:
            for k, number in enumerate(numbers, len(inputs) + first):
                tables.store(b, tables.addresses(b, model.operand(b, k, number.type.dtype, []), []), number)
            return []

        b.either(
            b.op(Op.NE, finishes, 0),
            lambda: store(0, accumulator.finish(b, total)),
            lambda: store(len(accumulator.results), total),
        )
        return _tuple(input_leaves(b, outputs))

    def scan(self, recipe: Scan) -> Program:
        inputs = self._start(recipe.fold, is_scan=True)
        totals = self._accumulator.dtypes
        return self._program(
            lambda b: self._scan_row(b, inputs, isinstance(recipe.fold, Fold)), inputs + totals
        )

    def _scan_row(self, b: Interpreter, inputs: Sequence[DType], has_identity: bool) -> Value:
        """Scan rows in the order of `tree.scan`. After the rows, the inputs hold the total to start from.

        The launch's words are the length, a `ScanStart`, and whether to store every total or only the last.
        Totals of blocks are scanned one at a time.
        """
        accumulator, dtypes = self._accumulator, self._accumulator.dtypes
        b.rows = RowFacts(len(inputs) + 2 * len(dtypes), Sweeps(b))
        length, start, size = (
            model.word(b, 0),
            model.word(b, 1),
            1 if AGAIN in self._form else tree.SCAN_BLOCK,
        )
        rows = [model.operand(b, k, dtype, [length]) for k, dtype in enumerate(inputs)]
        seeds = [model.operand(b, k, dtype, []) for k, dtype in enumerate(dtypes, len(inputs))]
        outputs = [model.operand(b, k, d, [length]) for k, d in enumerate(dtypes, len(inputs) + len(dtypes))]

        runs = b.op(Op.NE, model.word(b, 2), 0)

        def combined(condition: Node, left: list[Node], right: list[Node]) -> list[Node]:
            totals = numbers_of(left, dtypes), numbers_of(right, dtypes)
            return b.either(condition, lambda: nodes_of(accumulator.combine(b, *totals)), lambda: right)

        def store(at: Node, total: list[Node]) -> list[Node]:
            for row, number in zip(outputs, numbers_of(total, dtypes), strict=True):
                tables.store(b, tables.addresses(b, row, [at]), number)
            return []

        def scan_block(block: Node, before: list[Node]) -> list[Node]:
            first = b.op(Op.MUL, block, size)
            left = b.op(Op.SUB, length, first)
            follows = b.op(Op.OR, b.op(Op.LT, 0, block), b.op(Op.NE, start, ScanStart.NOTHING))

            def add(index: Node, own: list[Node]) -> list[Node]:
                at = b.op(Op.ADD, first, index)
                item = nodes_of(self._enter(b, [tables.element_at(b, row, at) for row in rows]))
                own = combined(b.op(Op.LT, 0, index), own, item)
                b.either(runs, lambda: store(at, combined(follows, before, own)), list)
                return own

            own = b.repeat(b.select(b.op(Op.LT, left, size), left, size), add, before)
            return combined(follows, before, own)

        identity = (has_identity and accumulator.of_nothing(b)) or accumulator.zeros(b)
        before = b.either(
            b.op(Op.EQ, start, ScanStart.SEED),
            lambda: nodes_of([tables.element_at(b, seed) for seed in seeds]),
            lambda: nodes_of(identity),
        )
        total = b.repeat(b.op(Op.DIV, b.op(Op.ADD, length, size - 1), size), scan_block, before)
        b.either(runs, list, lambda: store(b.op(Op.SUB, length, 1), total))
        return accumulator.shaped(input_leaves(b, dtypes))


def _tuple(items: Sequence[Value]) -> Struct:
    return Struct(tuple, tuple(items))
