"""Checks the rules that every pass and code generator relies on. It runs at the end of every stage."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from gompute_py.core.dtypes import (
    BOOL,
    ELEMENT_TYPES,
    F32,
    I64,
    U16,
    U32,
    DType,
    part_types,
    parts_of,
    short_name,
)
from gompute_py.core.grid import Atomic
from gompute_py.ir.math_functions import Math, result_types
from gompute_py.ir.printer import Printer
from gompute_py.ir.program import (
    COMPARISONS,
    LEAVES,
    Block,
    Branch,
    Interface,
    Jump,
    Memory,
    Node,
    Op,
    Program,
    Return,
    Stage,
    Sweep,
    Update,
)

_REGISTER_TYPES = frozenset(parts_of(dtype)[0] for dtype in ELEMENT_TYPES)
_ROWS_ONLY = (Op.TRAP, Op.SWEEP, Op.FOLD)
_RAW_ONLY = (Op.ATOMIC, Op.BARRIER, Op.SHUFFLE, Op.PRESENT)
_NO_VALUE = (Op.FAIL, Op.UPDATE, Op.TRAP, Op.SWEEP, Op.STORE, Op.BARRIER)

# The operations whose operands all have one type: how many each takes, and the kinds of type it allows.
_UNIFORM: dict[Op, tuple[int, str]] = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.DIV), (2, "iuf")),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR), (2, "biu")),
    **dict.fromkeys((Op.SHL, Op.SHR), (2, "iu")),
    **dict.fromkeys(COMPARISONS, (2, "biuf")),
    **dict.fromkeys((Op.ABS, Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT), (1, "f")),
    Op.ANY: (1, "b"),
    Op.NEG: (1, "iuf"),
    Op.POPCOUNT: (1, "iu"),
    Op.COPYSIGN: (2, "f"),
    Op.FMA: (3, "f"),
}


class InvalidProgram(Exception):
    """A program breaks a rule of the IR. That is a bug in the compiler, and never in the user's kernel."""


def verify(program: Program) -> None:
    """Raise InvalidProgram at the first broken rule. Its functions and other steps are verified apart."""
    for check in (_check_control_flow, _check_operations, _check_uses):
        for block, culprit, problem in check(program):
            printer = Printer(program)
            line = printer.format_node(culprit) if culprit else printer.format_exit(block)
            raise InvalidProgram(
                f"the {program.stage} program of {program.name} is invalid, which is a bug in gompute-py: "
                f"{problem}, in {printer.label(block)} at '{line}'"
            )


# A problem's block, its node or None for the block's exit, and its description.
_Problems = Iterator[tuple[Block, Node | None, str]]


def _check_control_flow(program: Program) -> _Problems:
    graph, entry = program.graph, program.entry
    if entry.params or graph.predecessors[entry]:
        yield entry, None, "the entry block has parameters or predecessors"
    returns = [block for block in graph.order if isinstance(block.exit, Return)]
    if len(returns) != 1:
        yield (returns or graph.order)[-1], None, f"the program has {len(returns)} returns, and needs one"

    outputs = part_types(program.interface.of_program.outputs)
    for block in graph.order:
        given = [arg.dtype for arg in block.exit.args]
        if isinstance(block.exit, Jump):
            wanted = [param.dtype for param in block.exit.target.params]
        elif isinstance(block.exit, Branch):
            wanted = [BOOL]
            if any(side.params or len(graph.predecessors[side]) > 1 for side in block.exit.targets):
                yield block, None, "a branch's target has parameters or another predecessor"
        else:
            wanted = outputs
        if given != wanted:
            yield block, None, f"the exit passes ({_names(given)}) where ({_names(wanted)}) is expected"

    for header in graph.loops:
        sources = graph.predecessors[header]
        latches = [source for source in sources if graph.position[source] >= graph.position[header]]
        if not all(graph.dominates(header, latch) for latch in latches):
            yield header, None, "a loop has a way in that avoids its header"
        if (len(sources), len(latches)) != (2, 1):
            yield header, None, "a loop's header needs one jump from before the loop and one from its end"


def _check_operations(program: Program) -> _Problems:
    rows = program.interface.rows
    for block in program.graph.order:
        for param in block.params:
            if param.op is not Op.MERGED or param.args or param.dtype not in _REGISTER_TYPES:
                yield block, param, "a block's parameter is not a merged value of a register type"
        for node in block.nodes:
            if node.op in LEAVES:
                yield block, node, "a leaf stands among a block's operations"
            elif node.op is Op.MATH and program.stage is Stage.EXPANDED:
                yield block, node, "a math function was not expanded"
            elif node.op in _ROWS_ONLY and not rows:
                yield block, node, "only a kernel that takes rows may use this operation"
            elif (node.op in _RAW_ONLY or (node.op is Op.STORE and not rows)) and not program.interface.raw:
                yield block, node, "only a raw kernel may use this operation"
            elif not _is_well_typed(node):
                yield block, node, f"the operation does not fit ({_names([arg.dtype for arg in node.args])})"


def _is_well_typed(node: Node) -> bool:
    types = tuple(arg.dtype for arg in node.args)
    if node.op in _UNIFORM:
        return _fits_uniform(node.op, node.dtype, types)
    return node.dtype in _REGISTER_TYPES and _fits_special(node.op, node.dtype, types, node.value)


@cache
def _fits_uniform(op: Op, dtype: DType, types: tuple[DType, ...]) -> bool:
    count, kinds = _UNIFORM[op]
    if len(types) != count or len(set(types)) != 1:
        return False
    return types[0].kind in kinds and dtype == (BOOL if op in COMPARISONS else types[0])


def _fits_special(op: Op, dtype: DType, types: tuple[DType, ...], value: Any) -> bool:
    match op, types, value:
        case Op.SELECT, _, _:
            return types == (BOOL, dtype, dtype)
        case Op.CONVERT, [source], _:
            return dtype not in (source, BOOL)
        case Op.BITCAST, [source], _:
            return source.itemsize == dtype.itemsize and BOOL not in (source, dtype)
        case Op.FROM_HALF | Op.FROM_BFLOAT, _, _:
            return (dtype, *types) == (F32, U16)
        case Op.TO_HALF | Op.TO_BFLOAT, _, _:
            return (dtype, *types) == (U16, F32)
        case Op.LOOKUP, [index], np.ndarray():
            return index.kind in "iu" and (value.ndim, value.dtype) == (1, dtype)
        case Op.MATH, _, (Math() as function, int(result)):
            return (result, dtype) in enumerate(result_types(function, types))
        case Op.CALL, _, (Program(interface=callee), int(result)):
            return (
                types == callee.inputs and not callee.slots and (result, dtype) in enumerate(callee.outputs)
            )
        case Op.LOAD, _, Memory():
            return types == (I64,)
        case (Op.FAIL, [], int()) | (Op.BARRIER, [], _):
            return True
        case Op.TRAP, _, int():
            return types == (BOOL,)
        case Op.SWEEP | Op.FOLD, _, (Sweep() as sweep, int(result)):
            others, interface = sweep.split(types).others, sweep.body.interface
            is_total = op is Op.FOLD and (result, dtype) in enumerate(part_types(interface.outputs))
            return (
                set(types[: len(types) - len(others)]) == {I64}
                and tuple(others) == interface.inputs[len(sweep.counts) :]
                and (is_total if sweep.combine else op is Op.SWEEP)
            )
        case Op.UPDATE, [_, _, operand], Update():
            return types == (BOOL, I64, operand if value is Update.STORE else I64)
        case Op.STORE, [address, _], Memory():
            return address == I64
        case Op.ATOMIC, _, (Atomic() as how, Memory()):
            return dtype.itemsize >= 4 and types == (I64, *[dtype] * (2 if how is Atomic.CAS else 1))
        case Op.SHUFFLE, _, _:
            return (dtype, *types) == (U32, U32, U32)
        case Op.PRESENT, _, _:
            return (dtype, *types) == (BOOL, U32)
    return False


def _check_uses(program: Program) -> _Problems:
    """Check that each node is defined once, and on every path to each of its uses."""
    graph, interface = program.graph, program.interface.of_program
    # The order of the blocks puts a dominator first, so a valid operand is here by the time it is used.
    homes: dict[Node, Block] = {}

    def find_problem(args: tuple[Node, ...], block: Block) -> str | None:
        for arg in args:
            home = homes.get(arg)
            if home is None and arg.op in LEAVES and arg.op is not Op.MERGED:
                if not _is_valid_leaf(arg, interface):
                    return f"an operand is not a valid {arg.op.name.lower()} of its type"
            elif home is not block and (home is None or not graph.dominates(home, block)):
                return "an operand is not defined on every path to its use"
            elif arg.op in _NO_VALUE:
                return "an operand is an effect, which has no value"
        return None

    for block in graph.order:
        for node in (*block.params, *block.nodes):
            if problem := "the node is defined twice" if node in homes else find_problem(node.args, block):
                yield block, node, problem
            homes[node] = block
        if problem := find_problem(block.exit.args, block):
            yield block, None, problem


def _is_valid_leaf(leaf: Node, interface: Interface) -> bool:
    if leaf.op is Op.CONSTANT:
        is_scalar = isinstance(leaf.value, np.generic)
        return is_scalar and leaf.value.dtype == leaf.dtype and leaf.dtype in _REGISTER_TYPES
    (source, part), inputs = leaf.value, interface.inputs
    if source not in (range(len(inputs)) if leaf.op is Op.INPUT else interface.slots):
        return False
    dtype, count = parts_of(inputs[source] if leaf.op is Op.INPUT else source.dtype)
    return dtype == leaf.dtype and part in range(count)


def _names(dtypes: list[DType]) -> str:
    return ", ".join(map(short_name, dtypes))
