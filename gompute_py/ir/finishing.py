"""The steps that end every stage: remove dead code, verify, and estimate the cost."""

from collections import Counter
from dataclasses import replace

from gompute_py.ir.dead_code import remove_unused
from gompute_py.ir.graph import reachable
from gompute_py.ir.layout import ASSUMED_TRIPS
from gompute_py.ir.program import Block, Branch, Jump, Memory, Node, Op, Program
from gompute_py.ir.verifier import verify

_MAX_COUNTED_DEPTH = 3
_OPERATIONS_PER_ATOMIC = 200  # about what it takes to fetch a cache line from another core


def finish(program: Program) -> Program:
    """Return a newly built program without its dead code, and with the facts that its code decides.

    Those facts are the interface's `can_fail`, `operations`, `has_loops` and `contended`.
    """
    graph = program.graph
    remove_unused(graph)
    verify(program)
    depths = Counter(block for members in graph.loops.values() for block in members)
    trips = {block: ASSUMED_TRIPS ** min(depths[block], _MAX_COUNTED_DEPTH) for block in graph.order}
    usual = reachable([program.entry], _usual_successors)
    operations = sum(_operations_in(block) * trips[block] for block in usual)
    atomics = sum(trips[block] for block in graph.order for node in block.nodes if _may_contend(node))
    interface = replace(
        program.interface,
        can_fail=any(node.can_fail for block in graph.order for node in block.nodes),
        operations=operations,
        has_loops=any(b in graph.loops or _loops_in(b) for b in usual),
        contended=operations < atomics * _OPERATIONS_PER_ATOMIC,
    )
    return replace(program, interface=interface)


def longest_chain(program: Program) -> int:
    """Return the most float operations that follow from one another, on the paths that are not rare."""
    usual, lengths = reachable([program.entry], _usual_successors), Counter[Node]()
    for block in filter(usual.__contains__, program.graph.order):
        for node in block.nodes:
            is_slow = node.dtype.kind == "f" and node.op is not Op.BITCAST
            lengths[node] = is_slow + max((lengths[arg] for arg in node.args), default=0)
        if isinstance(block.exit, Jump):
            for param, arg in zip(block.exit.target.params, block.exit.args, strict=True):
                lengths[param] = max(lengths[param], lengths[arg])
    return max(lengths.values(), default=0)


def _may_contend(node: Node) -> bool:
    """Return whether a node is an atomic that other CPU cores can reach. A block runs on just one."""
    return node.op is Op.ATOMIC and node.value[1] is Memory.GLOBAL


def _operations_in(block: Block) -> int:
    own = sum(node.op is not Op.CALL for node in block.nodes)
    swept = sum(each.interface.operations + 1 for sweep in block.sweeps() for each in sweep.programs)
    return own + sum(function.interface.operations for function in block.calls()) + swept * ASSUMED_TRIPS


def _loops_in(block: Block) -> bool:
    return bool(block.sweeps()) or any(function.interface.has_loops for function in block.calls())


def _usual_successors(block: Block) -> tuple[Block, ...]:
    rare = isinstance(block.exit, Branch) and block.exit.rare
    return block.successors()[1:] if rare else block.successors()
