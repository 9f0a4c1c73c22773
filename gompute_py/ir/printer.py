"""Writes a program as text, for `gompute inspect` and for the verifier's messages."""

from collections.abc import Iterable
from enum import Enum

import numpy as np

from gompute_py.core.dtypes import parts_of, short_name
from gompute_py.core.slots import Form
from gompute_py.ir.program import EFFECTS, THREAD_INPUTS, Block, Branch, Jump, Node, Op, Program

_THREAD_NAMES = [
    f"{name}.{axis}" for name in ("thread_idx", "block_idx", "block_dim", "grid_dim") for axis in "xyz"
]


def format_program(program: Program) -> str:
    """Return the text of a program, followed by those of its steps, its sweeps and its functions."""
    programs = {program.name: program}
    if (steps := program.reduction) is not None:
        named = {"again": steps.again, "combine": steps.combine, "finish": steps.finish}
        programs |= {f"{program.name}.{name}": step for name, step in named.items()}
    for number, sweep in enumerate(program.sweeps):
        programs |= dict(zip((f"@sweep.{number}", f"@sweep.{number}.combine"), sweep.programs, strict=False))
    titles = _titles(programs.values())
    programs |= {title: function for function, title in titles.items()}
    return "\n\n".join(Printer(each, titles).format(title) for title, each in programs.items())


def _titles(programs: Iterable[Program]) -> dict[Program, str]:
    functions = dict.fromkeys(function for program in programs for function in reversed(program.functions))
    return {function: f"@{function.name}.{number}" for number, function in enumerate(functions)}


class Printer:
    """Numbers the blocks and values of one program. It also prints a program that is not valid."""

    def __init__(self, program: Program, titles: dict[Program, str] | None = None) -> None:
        self._titles = titles or {}
        self._program, self._graph = program, program.graph
        nodes = (node for block in self._graph.order for node in (*block.params, *block.nodes))
        self._numbers = {node: number for number, node in enumerate(filter(_has_value, nodes))}

    def format(self, title: str) -> str:
        interface = self._program.interface
        inputs = ", ".join(f"in{k}: {short_name(dtype)}" for k, dtype in enumerate(interface.inputs))
        outputs = ", ".join(map(short_name, interface.outputs))
        lines = [f"{self._program.stage} {title}({inputs}) -> ({outputs})"]
        for block in self._graph.order:
            params = ", ".join(f"{self._name(param)}: {short_name(param.dtype)}" for param in block.params)
            remark = "  # loop" if block in self._graph.loops else ""
            lines.append(f"{self.label(block)}{f'({params})' if params else ''}:{remark}")
            lines += (f"  {self.format_node(node)}" for node in block.nodes)
            lines.append(f"  {self.format_exit(block)}")
        return "\n".join(lines)

    def label(self, block: Block) -> str:
        return f"b{self._graph.position[block]}"

    def format_node(self, node: Node) -> str:
        text = f"{_mnemonic(node)} {self._names(node.args)}".rstrip()
        if node.op is Op.CALL and node.value:
            function, result = node.value
            text = f"call {self._titles.get(function, '@' + function.name)}({self._names(node.args)})"
            text += f"[{result}]" if len(function.interface.outputs) > 1 else ""
        if node.op in (Op.SWEEP, Op.FOLD) and node.value:
            sweep, result = node.value
            text = f"{_mnemonic(node)} @sweep.{self._program.sweeps.index(sweep)}({self._names(node.args)})"
            text += f"[{result}]" if node.op is Op.FOLD else ""
        return f"{self._name(node)}: {short_name(node.dtype)} = {text}" if _has_value(node) else text

    def format_exit(self, block: Block) -> str:
        end, args = block.exit, self._names(block.exit.args)
        if isinstance(end, Jump):
            return f"jump {self.label(end.target)}{f'({args})' if args else ''}"
        if isinstance(end, Branch):
            then, otherwise = map(self.label, end.targets)
            return f"if {args} {'rarely ' if end.rare else ''}{then} else {otherwise}"
        return f"return {args}".rstrip()

    def _names(self, nodes: tuple[Node, ...]) -> str:
        return ", ".join(map(self._name, nodes))

    def _name(self, node: Node) -> str:
        if node.op is Op.CONSTANT:
            return str(node.value)
        if node.op not in (Op.INPUT, Op.SLOT):
            return f"%{self._numbers.get(node, '?')}"
        (source, part), interface = node.value, self._program.interface
        if node.op is Op.SLOT:
            form = "" if source.form is Form.VALUE else f".{source.form.name.lower()}"
            name = f"param{source.leaf}{form}{source.axis or ''}"
            is_complex = parts_of(source.dtype)[1] == 2
        elif interface.rows:
            return f"row{source}"
        elif interface.raw and source < len(THREAD_INPUTS):
            return _THREAD_NAMES[int(source)]
        else:
            name, is_complex = f"in{source}", any(d.kind == "c" for d in interface.inputs[source:][:1])
        return f"{name}.{'imag' if part else 'real'}" if is_complex else name


def _has_value(node: Node) -> bool:
    return node.op is Op.ATOMIC or node.op not in EFFECTS


def _mnemonic(node: Node) -> str:
    """Return the operation's name with its details, such as `math.exp` or `atomic.add.global`."""
    details = node.value if isinstance(node.value, tuple) else (node.value,)
    words = [word.name.lower() for word in (node.op, *details) if isinstance(word, Enum)]
    if node.op is Op.MATH and details[-1]:
        words.append(str(details[-1]))
    if isinstance(node.value, np.ndarray):
        return f"lookup [{', '.join(map(str, node.value))}]"
    return ".".join(words)
