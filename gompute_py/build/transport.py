"""Turns a program into bytes for a worker process, and back.

Plain `pickle` recurses along every chain of operations, so a long kernel would overflow the stack. Here each
reference to a node or a block is a number, and their fields follow the program one object after another.
"""

import io
import pickle
from typing import IO, Any

from gompute_py.ir.program import Block, Node, Program


class _Writer(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.found: list[Node | Block] = []
        self._numbers: dict[Node | Block, int] = {}

    def persistent_id(self, value: Any) -> tuple[type, int] | None:
        if not isinstance(value, Node | Block):
            return None
        if value not in self._numbers:
            self._numbers[value] = len(self.found)
            self.found.append(value)
        return type(value), self._numbers[value]


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.found: list[Node | Block] = []

    def persistent_load(self, reference: tuple[type, int]) -> Node | Block:
        cls, number = reference
        if number == len(self.found):
            self.found.append(object.__new__(cls))
        return self.found[number]


def dump_program(program: Program) -> bytes:
    writer = _Writer(file := io.BytesIO())
    writer.dump(program)
    done = 0
    while done < len(writer.found):  # writing one object's fields may find more objects
        value = writer.found[done]
        writer.dump([getattr(value, name) for name in value.__slots__])
        done += 1
    return file.getvalue()


def load_program(data: bytes) -> Program:
    reader = _Reader(io.BytesIO(data))
    program: Program = reader.load()
    done = 0
    while done < len(reader.found):
        value = reader.found[done]
        for name, field in zip(value.__slots__, reader.load(), strict=True):
            setattr(value, name, field)
        done += 1
    return program
