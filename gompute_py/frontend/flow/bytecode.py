"""Bytecode to basic blocks of simple statements, through numba, which tracks each Python's opcodes."""

import dis
import inspect
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from types import CellType, CodeType, FunctionType
from typing import Any

from numba.core import bytecode, interpreter, ir

from gompute_py.frontend.flow import continues
from gompute_py.frontend.flow.rewriting import Handler, Rewriter, exception_targets
from gompute_py.frontend.flow.rotation import rotate_loops
from gompute_py.frontend.values import Refusal
from gompute_py.ir.graph import Graph

MAX_INSTRUCTIONS = 20_000
EXCEPTION = "$exception"  # the variable that takes an exception to its handler
_PLAIN_OPCODES = bytes(
    dis.opmap.get(name.replace("_BORROW", ""), k) for k, name in enumerate(dis.opname[:256])
)


@dataclass(frozen=True)
class Flow:
    """A function's blocks of numba IR, by label."""

    blocks: dict[int, Any]
    graph: Graph[int]
    live: dict[int, set[str]]  # the variables that may be read at or after a block's start
    assigned: dict[int, set[str]]
    handlers: dict[int, Handler]  # by the id of each statement inside a `try`


class _Reader(interpreter.Interpreter):  # type: ignore[misc]
    """numba's reader, without the renaming and copy propagation that serve its own type inference.

    Each statement then keeps the name of the Python variable, and stays where the bytecode has it.
    """

    def __init__(self, identity: Any, handler_at: dict[int, Handler]) -> None:
        super().__init__(identity)
        self._handler_at = handler_at
        self.handlers: dict[int, Handler] = {}

    def _dispatch(self, inst: Any, keywords: dict[str, Any]) -> None:
        start = len(self.current_block.body)
        super()._dispatch(inst, keywords)
        if handler := self._handler_at.get(int(inst.offset)):
            self.handlers |= dict.fromkeys(map(id, self.current_block.body[start:]), handler)

    def init_first_block(self) -> None:
        """Do nothing, because the caller binds the arguments."""

    def _remove_unused_temporaries(self) -> None:
        """Keep the unused temporaries, which cost nothing here."""

    def get(self, name: str) -> Any:
        return self.current_scope.get_or_define(name, loc=self.loc)

    def store(self, value: Any, name: str, redefine: bool = False) -> Any:
        target = self.get(name)
        self.current_block.append(ir.Assign(value=value, target=target, loc=self.loc))
        self.definitions[name].append(value)
        return target

    def get_global_value(self, name: str) -> Any:
        """Leave a global unresolved, because all functions with this code share one flow."""
        return ir.UNDEFINED

    def op_LOAD_CONST(self, inst: Any, res: str) -> None:
        self.store(ir.Const(self.code_consts[inst.arg], loc=self.loc), res)

    def op_BUILD_CONST_KEY_MAP(
        self, inst: Any, keys: str, keytmps: list[str], values: list[str], res: str
    ) -> None:
        names = self.definitions[keys][0].value
        for name, temporary in zip(names, keytmps, strict=True):
            self.store(ir.Const(name, loc=self.loc), temporary)
        self.op_BUILD_MAP(inst, list(zip(keytmps, values, strict=True)), len(names), res)

    def post_process(self, peepholes: list[Any], function: Any) -> Any:
        return function

    def op_LOAD_CLOSURE(self, inst: Any, res: str) -> None:
        # An inner function finds its cells by name when it is called.
        self.store(ir.Const(None, loc=self.loc), res)

    def op_LOAD_FAST(self, inst: Any, res: str, **options: Any) -> None:
        names = self.code_locals
        if inst.arg >= len(names) or names[inst.arg] in self.code_cellvars:
            self.op_LOAD_CLOSURE(inst, res)  # as Python 3.13 spells it
        else:
            super().op_LOAD_FAST(inst, res, **options)


@lru_cache(maxsize=1024)
def read(code: CodeType) -> Flow:
    code = _without_borrowing(code)
    instructions = list(islice(dis.get_instructions(code), MAX_INSTRUCTIONS + 1))
    if len(instructions) > MAX_INSTRUCTIONS:
        raise Refusal(
            f"{code.co_name} has over {MAX_INSTRUCTIONS} bytecode instructions. "
            "Turn repeated code into a loop over a range."
        )
    cells = tuple(CellType() for _ in code.co_freevars)
    function = FunctionType(_normalised(code, instructions), {}, closure=cells)
    identity = bytecode.FunctionIdentity.from_function(function)
    reader = None
    try:
        decoded = bytecode.ByteCode(identity)
        tops = continues.sent_to_bottoms(decoded, instructions)
        reader = _Reader(identity, Rewriter(code, instructions, decoded).handler_at)
        blocks = reader.interpret(decoded).blocks
    except Exception as error:  # numba has many exception types for bytecode that it does not know
        line = getattr(getattr(error, "loc", None), "line", None) or (reader and reader.loc.line)
        raise Refusal("this syntax is not available in kernels. Use plain statements.", line) from error

    continues.part_from_outer_loops(blocks, tops)
    _bypass_prefixes(blocks)
    handlers = reader.handlers
    if tops:
        rotate_loops(blocks, handlers, _connect(blocks, handlers)[0], tops, instructions)
    graph, catchers = _connect(blocks, handlers)
    read_first, assigned = {}, {}
    for label in graph.order:
        read_first[label], assigned[label] = _reads_and_writes(blocks[label])
    live = {label: set(names) for label, names in read_first.items()}
    pending = list(graph.order)
    while pending:
        label = pending.pop()
        for source in graph.predecessors[label]:
            replaced = set() if label in catchers[source] else assigned[source]
            if passing := live[label] - replaced - live[source]:
                live[source] |= passing
                pending.append(source)
    return Flow(blocks, graph, live, assigned, handlers)


def _connect(
    blocks: dict[Any, Any], handlers: dict[int, Handler]
) -> tuple[Graph[Any], dict[Any, list[float]]]:
    """Return the blocks' graph, and the handlers that each may go to, as any statement in a `try` may."""
    catchers = {
        label: list(dict.fromkeys(handlers[id(each)].label for each in block.body if id(each) in handlers))
        for label, block in blocks.items()
    }
    graph: Graph[Any] = Graph(
        min(blocks),
        lambda label: list(dict.fromkeys([*blocks[label].terminator.get_targets(), *catchers[label]])),
    )
    return graph, catchers


def iterator_of(block: Any) -> str | None:
    """Return the variable that holds the cursor, if the block is the head of a `for`."""
    first = getattr(block.body[0], "value", None)
    return str(first.value.name) if isinstance(first, ir.Expr) and first.op == "iternext" else None


def _bypass_prefixes(blocks: dict[int, Any]) -> None:
    """Make the head of each `for` its loop's header.

    In a long loop the opcode has a prefix, to which numba gives a block of its own.
    """
    for label, prefix in blocks.items():
        *copies, last = prefix.body
        is_prefix = (
            isinstance(last, ir.Jump) and last.target == label + 2 and iterator_of(blocks[last.target])
        )
        if not (is_prefix and all(isinstance(getattr(copy, "value", None), ir.Var) for copy in copies)):
            continue
        for block in blocks.values():
            for side in ("target", "truebr", "falsebr"):
                if getattr(block.terminator, side, None) == label:
                    setattr(block.terminator, side, last.target)
                    block.body[-1:-1] = copies


def _reads_and_writes(block: Any) -> tuple[set[str], set[str]]:
    """Return the variables that a block reads before it assigns them, and those that it assigns."""
    reads: set[str] = set()
    writes: set[str] = set()
    for statement in block.body:
        source = statement.value if isinstance(statement, ir.Assign) else statement
        used = source.list_vars() if isinstance(source, ir.Inst) else [source]
        reads |= {variable.name for variable in used if isinstance(variable, ir.Var)} - writes
        if isinstance(statement, ir.Raise) and statement.exception is None:
            reads.add(EXCEPTION)
        if isinstance(statement, ir.Assign | ir.Del):
            writes.add(statement.value if isinstance(statement, ir.Del) else statement.target.name)
    return reads, writes


def _without_borrowing(code: CodeType) -> CodeType:
    """Spell each load of a variable one way. Python 3.14 has a second, which spares a reference count."""
    raw = bytearray(code.co_code)
    raw[::2] = raw[::2].translate(_PLAIN_OPCODES)
    return code.replace(co_code=bytes(raw))


def _normalised(code: CodeType, instructions: list[dis.Instruction]) -> CodeType:
    """Undo the copying of a short `return y + 1` into each branch before it, which Python 3.12 began.

    Types promote where branches meet. Left as they are, the copies would never meet, and a kernel's
    result would depend on the Python version. A `barrier()` at a function's end would become several.
    """
    copies: dict[object, list[int]] = defaultdict(list)
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("RETURN_VALUE", "RETURN_CONST"):
            copies[instruction.positions].append(index)

    targets = exception_targets(code)

    def identity(each: dis.Instruction) -> object:
        """Copies of a `finally` look alike too, but their jumps and their exceptions may lead elsewhere."""
        argument = each.argval if each.opcode in dis.hasjrel else each.arg
        return each.opcode, argument, each.positions, targets.get(each.offset)

    def shared_length(early: int, late: int) -> int:
        length = 0
        while True:
            a, b = instructions[early - length], instructions[late - length]
            if identity(a) != identity(b):
                # An instruction is never parted from the prefix that holds its argument's high bits.
                return length - ("EXTENDED_ARG" in (a.opname, b.opname))
            length += 1
            if a.is_jump_target or b.is_jump_target:
                return length

    raw = bytearray(code.co_code)
    for returns in copies.values():
        for position, early in enumerate(returns[:-1]):
            length, late = max((shared_length(early, late), late) for late in returns[position + 1 :])
            if length > 1:
                start, end = instructions[early - length + 1].offset, instructions[early].offset + 2
                high, low = divmod((instructions[late - length + 1].offset - start - 4) // 2, 256)
                jump = bytes([dis.opmap["EXTENDED_ARG"], high, dis.opmap["JUMP_FORWARD"], low])
                raw[start:end] = jump + bytes([dis.opmap["NOP"], 0]) * ((end - start - 4) // 2)
    # `Rewriter` takes the place of the exception table, and makes a generator expression a plain function.
    return code.replace(
        co_code=bytes(raw), co_exceptiontable=b"", co_flags=code.co_flags & ~inspect.CO_GENERATOR
    )
