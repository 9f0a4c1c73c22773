"""A program for many elements at once, with its branches and loops turned into masks.

LLVM's loop vectoriser gives up on a body that holds a loop, and runs both sides of every branch. Here
a loop repeats while any lane is in it, and a costly branch is skipped when no lane takes it. Every
operation is defined for any operands, so an idle lane can safely compute rubbish.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

from llvmlite import ir

from gompute_py.codegen.cpu.divergence import Divergence
from gompute_py.codegen.cpu.polling import Poller
from gompute_py.codegen.cpu.vector_operations import VectorBody
from gompute_py.codegen.emit import INT1, Code, IRValue, Variable, Word, register_type, splat
from gompute_py.codegen.operations import Callee
from gompute_py.ir.layout import LINE
from gompute_py.ir.nesting import Loop
from gompute_py.ir.program import Block, Branch, Jump, Node, Op, Program

# A branch with fewer operations costs less to run than to test for, once mispredictions are counted.
_WORTH_SKIPPING = 12
# With a large region marked as rare, LLVM's code generator takes many times as long.
_MAX_RARE_BLOCKS = 16
_MAX_ORED = 4

# A step yields each step that it would call. Branches may nest deeper than Python's stack allows.
_Steps: TypeAlias = Iterator["_Steps"]


def vector_body(
    module: ir.Module, program: Program, analysis: Divergence, lanes: int, register_bits: int
) -> Code:
    body = VectorBody(module, program.interface, lanes, register_bits)
    Masked(body, analysis, lanes, Poller(body.code, program)).emit(program)
    return body.code


def _gathers_lanes(analysis: Divergence, block: Block) -> bool:
    """Return whether a block's mask builds up over several ways in, or over a loop's iterations."""
    if block in analysis.graph.loops:
        return block in analysis.divergent
    sources = analysis.graph.predecessors[block]
    is_shared = len(sources) > 1 or any(analysis.loop_of[s] is not analysis.loop_of[block] for s in sources)
    return is_shared and not analysis.always_follows(block)


class Masked:
    """Emits a program under masks. A raw kernel's subclass overrides `_node` and `_skippable`."""

    def __init__(self, body: VectorBody, analysis: Divergence, lanes: int, poller: Poller) -> None:
        self._body, self._analysis, self._lanes, self._poller = body, analysis, lanes, poller
        self._code, self._b = body.code, body.b
        self._values: dict[Node, IRValue] = {}
        self._loop_ends: dict[Block, Any] = {}
        self._calls: dict[tuple[Block, Program, tuple[Node, ...]], list[IRValue]] = {}
        self._written: set[Block] = set()
        order = analysis.graph.order
        no_lanes = self._code.word(self._as_mask(ir.Constant(ir.VectorType(INT1, lanes), None)))
        self._masks = {b: self._code.variable(no_lanes) for b in order if _gathers_lanes(analysis, b)}
        self._sides: dict[Block, IRValue] = {}  # the masks of the other blocks, each of which has one way in
        self._params = {p: self._zeroed(p, p in analysis.varying) for block in order for p in block.params}
        self._captures = {
            node: self._zeroed(node, True) for node in analysis.home if node in analysis.captured
        }

    def _zeroed(self, node: Node, vector: bool) -> Variable:
        kind = register_type(node.dtype)
        return self._code.variable(
            self._code.word(ir.Constant(ir.VectorType(kind, self._lanes) if vector else kind, None))
        )

    def emit(self, program: Program) -> None:
        stack = [self.region(program.entry, None, self._as_mask(self._code.args[-1].value))]
        while stack:
            if (step := next(stack[-1], None)) is None:
                stack.pop()
            else:
                stack.append(step)

    def region(self, unit: Block, loop: Loop, mask: IRValue) -> _Steps:
        """Emit a unit and those that it dominates, for the lanes in `mask`."""
        analysis = self._analysis
        if is_block := unit is loop or unit not in analysis.graph.loops:
            self._block(unit, loop, mask)
        else:
            yield self._loop(unit, mask)
        children = list(analysis.children[unit, loop])
        under = {child: analysis.blocks_under(child) for child in children}
        # The later side of a branch blends its results into the earlier's. Skipped, it saves that too.
        if is_block and set(children[:2]) == set(unit.successors()):
            children[:2] = sorted(children[:2], key=lambda child: self._is_costly(under[child]))
        for child in children:
            if analysis.always_follows(child):
                yield self.region(child, loop, mask)
                continue
            taken = self._masks[child].get().value if child in self._masks else self._sides[child]
            with self._skippable(taken, under[child]):
                has_all = is_block and child in unit.successors() and self._keeps_lanes(unit, under[child])
                yield self.region(child, loop, mask if has_all else taken)

    def _keeps_lanes(self, source: Block, side: list[Block]) -> bool:
        """Return whether a side of a block's branch is known to have all of the block's lanes, if it runs."""
        return False

    def _skippable(self, mask: IRValue, blocks: list[Block]) -> AbstractContextManager[None]:
        """Return the context in which to emit blocks that perhaps no lane takes."""
        return self._if_any(mask, len(blocks)) if self._is_costly(blocks) else nullcontext()

    def _is_costly(self, blocks: list[Block]) -> bool:
        """Return whether the blocks are worth skipping when no lane takes them.

        A loop or a call always is. A lockstep loop that started with no lanes might never end.
        """
        operations = 0
        for block in blocks:
            operations += len(block.nodes)
            if operations >= _WORTH_SKIPPING or block in self._analysis.graph.loops or block.calls():
                return True
        return False

    @contextmanager
    def _if_any(self, mask: IRValue, blocks: int = 1) -> Iterator[None]:
        """Emit code that runs only if some lane is in `mask`.

        The code is marked as rare, so that LLVM spills registers inside it, and not on the usual path.
        """
        any_lane, before = self._any(mask), self._b.block
        with self._code.when(any_lane):
            if blocks <= _MAX_RARE_BLOCKS:
                before.terminator.set_weights([1000, 1])
            yield

    def _loop(self, header: Block, mask: IRValue) -> _Steps:
        divergent = header in self._analysis.divergent
        if divergent:
            self._masks[header].set(self._code.word(mask))
        with self._code.loop() as loop:
            self._loop_ends[header] = loop
            active = self._masks[header].get().value if divergent else mask
            members = self._analysis.blocks_in(header)
            for block in members:
                if block in self._masks:
                    self._masks[block].clear()
                # Otherwise they would hold a register from one iteration to the next.
                for param in block.params if block is not header else ():
                    self._params[param].clear()
            yield self.region(header, header, active)
            if divergent:
                loop.leave_if(~self._any(self._masks[header].get().value))
            carried = [self._params[param] for param in header.params]
            carried += (
                self._captures[n] for b in members for n in (*b.params, *b.nodes) if n in self._captures
            )
            values = self._poller.end_iteration(header, [variable.get().value for variable in carried])
            for variable, value in zip(carried, values, strict=True):
                variable.set(self._code.word(value))

    def _block(self, block: Block, loop: Loop, mask: IRValue) -> None:
        b = self._b
        for param in block.params:
            self._define(param, self._params[param].get().value, mask)
        for node in block.nodes:
            self._node(node, block, mask)

        if isinstance(block.exit, Jump):
            self._jump(block, block.exit, mask)
        elif not isinstance(block.exit, Branch):
            # A kernel's own results are always vectors.
            read = self._vector if self._analysis.inputs is None else self._read
            self._body.give(block.exit.args, [read(arg, block) for arg in block.exit.args])
        elif block is self._analysis.lockstep_test(loop):
            assert loop is not None
            condition = Word(self._code, self._read(block.exit.args[0], block))
            stays = block.exit.targets[0] in self._analysis.graph.loops[loop]
            self._loop_ends[loop].leave_if(~condition if stays else condition)
        else:
            taken = self._as_mask(self._read(block.exit.args[0], block))
            for target, side in zip(block.exit.targets, (taken, b.not_(taken)), strict=True):
                self._admit(target, b.and_(mask, side))

    def _node(self, node: Node, block: Block, mask: IRValue) -> None:
        if node.op is Op.FAIL:
            with self._if_any(mask):
                self._body.fail(node)
        elif node.op is Op.UPDATE:
            condition, addresses, values = (self._vector(arg, block) for arg in node.args)
            self._body.update_lanes(node, self._b.and_(mask, condition), addresses, values)
        elif node.op is Op.CALL:
            self._define(node, self._call(node, block, mask)[node.value[1]], mask)
        elif node in self._analysis.varying and (parts := self._body.strided_parts(node)):
            start, position, stride = parts
            uniform = (self._read(each, block) for each in (start, stride))
            self._define(node, self._body.load_strided(node, self._vector(position, block), *uniform), mask)
        else:
            read = self._vector if node in self._analysis.varying else self._read
            self._define(node, self._body.compute(node, [read(arg, block) for arg in node.args]), mask)

    def _call(self, node: Node, block: Block, mask: IRValue) -> list[IRValue]:
        """Return all the results of a call, which is made for the first node that needs one."""
        function, body = node.value[0], self._body
        if (key := (block, function, node.args)) not in self._calls:
            analysis = self._analysis.callee(node, block)
            if analysis not in body.functions:
                form = Callee(function.name, False, body.functions, analysis.inputs, analysis.outputs)
                callee = VectorBody(
                    self._code.module, function.interface, self._lanes, body.register_bits, form
                )
                callee.code.function.attributes.alignstack = LINE  # or a spill would straddle two cache lines
                Masked(callee, analysis, self._lanes, Poller(callee.code, function)).emit(function)
                body.functions[analysis] = callee.code
            args = [self._read(arg, block) for arg in node.args]
            lanes = self._as_condition(mask)
            self._calls[key], finished = body.call(function, body.functions[analysis], args, lanes)
            self._poller.end_call(finished)
        return self._calls[key]

    def _jump(self, block: Block, jump: Jump, mask: IRValue) -> None:
        # Lanes that have not reached the target yet hold nothing of value there, nor do those that
        # have left a loop, so those writes need no mask.
        blend = jump.target in self._written and jump.target not in self._analysis.graph.loops
        self._written.add(jump.target)
        for param, arg in zip(jump.target.params, jump.args, strict=True):
            varying = param in self._analysis.varying
            value = self._vector(arg, block) if varying else self._read(arg, block)
            if blend:
                chosen = self._as_condition(mask) if varying else self._any(mask).value
                value = self._b.select(chosen, value, self._params[param].get().value)
            self._params[param].set(self._code.word(value))
        self._admit(jump.target, mask)

    def _admit(self, block: Block, mask: IRValue) -> None:
        if block in self._masks:
            # No lane comes twice, so XOR serves too. LLVM is slow to search a long OR for implied conditions.
            is_long = len(self._analysis.graph.predecessors[block]) > _MAX_ORED
            join = self._b.xor if is_long else self._b.or_
            self._masks[block].set(self._code.word(join(self._masks[block].get().value, mask)))
        else:
            self._sides[block] = mask

    def _define(self, node: Node, value: IRValue, mask: IRValue) -> None:
        self._values[node] = value
        if kept := self._captures.get(node):
            kept.set(self._code.word(self._b.select(mask, self._widened(value), kept.get().value)))

    def _read(self, node: Node, user: Block) -> IRValue:
        if self._analysis.is_captured(node, user):
            return self._captures[node].get().value
        return self._values[node] if node in self._values else self._body.leaf(node)

    def _vector(self, node: Node, user: Block) -> IRValue:
        return self._widened(self._read(node, user))

    def _widened(self, value: IRValue) -> IRValue:
        return value if isinstance(value.type, ir.VectorType) else splat(self._b, value, self._lanes)

    def _as_mask(self, condition: IRValue) -> IRValue:
        """Return a condition in the form that masks have, which for a raw kernel is an integer's bits."""
        return self._widened(condition)

    def _as_condition(self, mask: IRValue) -> IRValue:
        return mask

    def _any(self, mask: IRValue) -> Word:
        return self._code.word(self._b.bitcast(mask, ir.IntType(self._lanes))).differs(0)
