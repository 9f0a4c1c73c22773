"""One thread of a raw kernel: a scalar body that also stores to memory and updates it atomically."""

from collections.abc import Sequence

from llvmlite import ir

from gompute_py.codegen.atomics import Cell
from gompute_py.codegen.emit import IRValue, Word
from gompute_py.codegen.operations import Body, to_memory
from gompute_py.ir.program import Memory, Node, Op, Program


class RawBody(Body):
    """The operations that a raw kernel has on every target. A GPU's subclass adds the rest."""

    adds_floats = False  # whether the hardware's atomic float add can be used

    def __init__(self, module: ir.Module, program: Program, address_space: int = 0) -> None:
        super().__init__(module, program.interface.of_program, None, address_space)

    def compute(self, node: Node, args: Sequence[IRValue]) -> IRValue:
        if node.op is Op.STORE:
            dtype = node.args[1].dtype
            value = self.code.word(to_memory(self.b, args[1], dtype))
            return self.place(node.value, args[0]).store(value, self._alignment(dtype))
        if node.op is Op.ATOMIC:
            how, memory = node.value
            cell = Cell(self.code, self.place(memory, args[0]).value, node.dtype, self.scope(memory))
            return cell.update(how, *args[1:], adds_floats=self.adds_floats)
        return super().compute(node, args)

    def place(self, memory: Memory, address: IRValue) -> Word:
        """Return the pointer to an i64 address in this kind of memory."""
        return self._pointer(address)

    def scope(self, memory: Memory) -> str | None:
        """Return LLVM's name for the threads that share this memory, or None if all threads do."""
        return None
