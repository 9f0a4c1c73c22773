"""Runs the expanded program of a map in plain Python, which is the reference of a derivative."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gompute_py.core.dtypes import Array, parts_of
from gompute_py.core.slots import Slot
from gompute_py.ir.folding import fold
from gompute_py.ir.program import Branch, Fault, Jump, Node, Op, Program


def evaluate(program: Program, inputs: Sequence[Array], slots: Mapping[Slot, Array]) -> list[Any]:
    """Return the parts of one element's results, given each input and each slot as an array of one item."""
    values: dict[Node, Any] = {}

    def read(node: Node) -> Any:
        if node.op in (Op.INPUT, Op.SLOT):
            source = (inputs if node.op is Op.INPUT else slots)[node.value[0]]
            return source.view(parts_of(source.dtype)[0])[node.value[1]]
        return node.value if node.op is Op.CONSTANT else values[node]

    block = program.entry
    while True:
        for node in block.nodes:
            values[node] = _apply(program.name, node, list(map(read, node.args)))
        passed = list(map(read, block.exit.args))
        if isinstance(block.exit, Jump):
            block = block.exit.target
            values.update(zip(block.params, passed, strict=True))
        elif isinstance(block.exit, Branch):
            block = block.exit.targets[0 if passed[0] else 1]
        else:
            return passed


def _apply(name: str, node: Node, args: list[Any]) -> Any:
    match node.op:
        case Op.SELECT:
            return args[1] if args[0] else args[2]
        case Op.LOOKUP:
            return node.value[args[0]]
        case Op.CALL:
            return evaluate(node.value[0], [np.array([arg]) for arg in args], {})[node.value[1]]
        case Op.LOAD:
            return np.frombuffer(ctypes.string_at(int(args[0]), node.dtype.itemsize), node.dtype)[0]
        case Op.FAIL if isinstance(node.value, Fault):
            raise node.value.exception(name)
        case Op.FAIL:  # The function has already run in plain Python, and so has raised or warned itself.
            return None
    return fold(node.op, node.dtype, args)
