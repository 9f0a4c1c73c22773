"""Runs a kernel on batches of whole thread blocks, a basic block at a time.

The threads that are waiting at the earliest basic block run it together, so each instruction is one
NumPy operation. A value that is the same for all of them is an array of one element.
"""

import math
import operator
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ..errors import Code, Refusal, require
from ..memory import POISON, Region
from ..schedule import shuffled
from ..standin import Launch
from . import flow
from .forms import STORAGE
from .spaces import Memory, per_thread, read_only
from .syntax import SPECIAL_REGISTERS, Function, InvalidPtx, Module, Register, Variable, parameter_bytes

# Enough threads to hide Python's overhead, and few enough that their registers stay in cache.
_BATCH = 16384
# LLVM reads undefined registers where the value cannot matter, so they are poisoned and not refused.
_UNDEFINED = {bits: np.full(8, POISON, np.uint8).view(np.uint64).astype(STORAGE[bits]) for bits in STORAGE}


@dataclass(frozen=True)
class Program:
    entries: dict[str, flow.Block]
    tables: list[Region]
    private_variables: list[Variable]


def link(module: Module, parameter_limit: int) -> list["PtxKernel"]:
    functions = {function.name: function for function in module.functions}
    kernels = [function for function in module.functions if function.is_kernel]
    for kernel in kernels:
        if (size := parameter_bytes(kernel)) > parameter_limit:
            raise InvalidPtx(
                f"{kernel.name} has {size} bytes of parameters, and the limit is {parameter_limit}"
            )
    private = [variable for function in module.functions for variable in function.variables]
    for function in module.functions:
        if not function.is_kernel:
            private += function.parameters + function.results
    program = Program(
        entries={name: flow.build(function, functions) for name, function in functions.items()},
        tables=[read_only(table, table.initial) for table in module.tables],
        private_variables=private,
    )
    return [PtxKernel(kernel, program) for kernel in kernels]


class PtxKernel:
    def __init__(self, function: Function, program: Program):
        self._parameters, self._program = function.parameters, program
        self.name = function.name
        self.argument_sizes = [parameter.size for parameter in function.parameters]
        self.required_block = function.directives.get("reqntid")
        self.max_threads = math.prod(self.required_block or function.directives.get("maxntid", [1024]))

    def run(self, launch: Launch, allocations: dict[int, Region], accesses: Counter) -> None:
        program = self._program
        constants = [*program.tables, *map(read_only, self._parameters, launch.arguments)]
        block_size, block_count = math.prod(launch.block), math.prod(launch.grid)
        blocks_per_batch = _BATCH // block_size
        starts = range(0, block_count, blocks_per_batch)
        for first in (starts[at] for at in shuffled(len(starts))):
            threads = np.arange(min(blocks_per_batch, block_count - first) * block_size)
            private = [per_thread(variable, threads.size) for variable in program.private_variables]
            memory = Memory(allocations, constants + private, accesses)
            with np.errstate(all="ignore"):
                Machine(program, memory, launch, first, threads).run(self.name, threads)


class Machine:
    """One batch of threads, numbered from 0."""

    def __init__(
        self, program: Program, memory: Memory, launch: Launch, first_block: int, threads: np.ndarray
    ):
        self.memory = memory
        self._program, self._launch = program, launch
        self._first_block, self._threads = first_block, threads
        self._registers: dict[Register, np.ndarray] = {}
        self._running: set[str] = set()

    def run(self, function_name: str, threads: np.ndarray) -> None:
        """Runs some of the batch's threads through a function, until all have returned."""
        require(function_name not in self._running, Code.NOT_SUPPORTED, "recursion is not modelled")
        self._running.add(function_name)
        waiting = {self._program.entries[function_name]: [threads]}
        while waiting:
            block = min(waiting, key=operator.attrgetter("rank"))
            groups = waiting.pop(block)
            threads = groups[0] if len(groups) == 1 else np.sort(np.concatenate(groups))
            for successor, group in self._run_block(block, threads):
                waiting.setdefault(successor, []).append(group)
        self._running.remove(function_name)

    def _run_block(self, block: flow.Block, threads: np.ndarray) -> list[tuple[flow.Block, np.ndarray]]:
        frame = Frame(self, threads)
        for step, text in block.steps:
            try:
                step(frame)
            except Refusal as refusal:
                raise Refusal(refusal.code, f"{refusal.reason}, at `{text}`") from None
        for register in block.kept:
            self._write(register, threads, frame[register])
        if block.choose is None:
            return [(successor, threads) for successor in block.successors]
        choice = block.choose(frame)
        if choice.size == 1 or not np.count_nonzero(choice != choice[0]):
            return [(block.successors[int(choice[0])], threads)]
        groups = [(successor, threads[choice == at]) for at, successor in enumerate(block.successors)]
        return [(successor, group) for successor, group in groups if group.size]

    def read(self, register: Register, threads: np.ndarray) -> np.ndarray:
        if register not in self._registers:
            is_special = register.name in SPECIAL_REGISTERS
            self._registers[register] = self._special(register) if is_special else _UNDEFINED[register.bits]
        values = self._registers[register]
        return values if values.size in (1, threads.size) else values[threads]

    def _write(self, register: Register, threads: np.ndarray, values: np.ndarray) -> None:
        if threads.size < self._threads.size:
            # Another register may share the old array, so it is never changed in place.
            merged = np.empty(self._threads.size, values.dtype)
            merged[:] = self._registers.get(register, _UNDEFINED[register.bits])
            merged[threads] = values
            values = merged
        self._registers[register] = values

    def _special(self, register: Register) -> np.ndarray:
        kind, axis = register.name[1:-2], "xyz".index(register.name[-1])
        shape = self._launch.block if kind in ("tid", "ntid") else self._launch.grid
        if kind in ("ntid", "nctaid"):
            return np.array([shape[axis]], np.uint32)
        block, thread = np.divmod(self._threads, math.prod(self._launch.block))
        linear = thread if kind == "tid" else block + self._first_block
        return (linear // math.prod(shape[:axis]) % shape[axis]).astype(np.uint32)


class Frame(dict):
    """The registers of the threads that are running one basic block, fetched as they are needed."""

    def __init__(self, machine: Machine, threads: np.ndarray):
        self.machine, self.memory, self.threads = machine, machine.memory, threads

    def __missing__(self, register: Register) -> np.ndarray:
        self[register] = values = self.machine.read(register, self.threads)
        return values
