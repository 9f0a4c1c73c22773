"""Rewrites the opcodes that numba lacks, or reads in its own way, as opcodes that it reads plainly.

Most become `value[Special(...)]`, which the interpreter recognises. A new instruction gets a fractional
offset after the one that it replaces, so no jump has to move.
"""

import dis
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeAlias

from numba.core import bytecode

from gompute_py.frontend.flow.continues import PREFIX

_NO_PATTERNS = "this kind of pattern is not available in kernels. Match on numbers, strings or enum members."
_NO_SETS = "a set is not available in kernels. Use a tuple."
_REFUSED = {
    "STORE_GLOBAL": "a kernel cannot assign to a global. Return the value instead.",
    "LOAD_BUILD_CLASS": "a kernel cannot define a class. Move it to the top of the module.",
    "MATCH_CLASS": _NO_PATTERNS,
    "MATCH_MAPPING": _NO_PATTERNS,
    "MATCH_SEQUENCE": _NO_PATTERNS,
    "BUILD_SET": _NO_SETS,
    "CHECK_EG_MATCH": "'except*' is not available in kernels. Use a plain 'except'.",
    "RETURN_GENERATOR": "a function with 'yield' is not available in kernels. Return a list instead.",
}
_NONLOCAL = "a kernel cannot assign to a 'nonlocal' variable. Return the value instead."
_JUMP_IF_TRUE = "POP_JUMP_FORWARD_IF_TRUE" if "POP_JUMP_FORWARD_IF_TRUE" in dis.opmap else "POP_JUMP_IF_TRUE"
# Python 3.14 made a subscript one of the binary operators.
_SUBSCRIPT = ("BINARY_SUBSCR", None) if "BINARY_SUBSCR" in dis.opmap else ("BINARY_OP", 26)
_MAX_STEPS = 1024  # the most instructions that can replace one

_New: TypeAlias = tuple[str, Any]  # an opcode's name, and its argument or its constant


@dataclass(frozen=True)
class Special:
    """An operation on one value, for which numba has no expression."""

    name: str
    detail: Any = None


@dataclass(frozen=True, eq=False)
class Handler:
    """The `except` clauses of one `try`."""

    label: float
    classes: tuple[tuple[str, ...], ...] | None  # the dotted names that it catches, or None for everything
    outer: "Handler | None"


class _Instruction(bytecode.ByteCodeInst):  # type: ignore[misc]
    """An instruction whose jump does not depend on its offset."""

    target: float

    def get_jump_target(self) -> float:
        return self.target


def _special(name: str, detail: Any = None) -> list[_New]:
    return [("LOAD_CONST", Special(name, detail)), _SUBSCRIPT]


def _build_constant(value: object) -> list[_New]:
    """Return the instructions that make a constant. Python 3.14 folds slices, which no constant may hold."""
    if isinstance(value, slice):
        return [*(("LOAD_CONST", each) for each in (value.start, value.stop, value.step)), ("BUILD_SLICE", 3)]
    if isinstance(value, tuple):
        items = [new for item in value for new in _build_constant(item)]
        if ("BUILD_SLICE", 3) in items:
            return [*items, ("BUILD_TUPLE", len(value))]
    return [("LOAD_CONST", value)]


def _replacement(old: dis.Instruction, following: list[dis.Instruction], code: CodeType) -> list[_New] | None:
    name, none, is_expression = old.opname, ("LOAD_CONST", None), code.co_name == "<genexpr>"
    match name:
        case "LOAD_CONST" if len(built := _build_constant(old.argval)) > 1:
            return built
        case "LOAD_COMMON_CONSTANT" if following[0].opname == "IS_OP":
            # Python 3.14 inlines `any(x for ...)`, `all` and `tuple`. This skips to the plain call.
            return [("POP_TOP", None), ("JUMP_FORWARD", following[1].argval + PREFIX)]
        case "LOAD_SPECIAL":  # Python 3.14 loads a context's `__exit__`, and then its `__enter__`.
            return [*_special("enter"), ("PUSH_NULL", None)]
        case "RETURN_GENERATOR" if is_expression:
            return [none]
        case "YIELD_VALUE" if is_expression:
            return _special("yield")
        case "BEFORE_WITH":
            return [*_special("enter"), none]
        case "IMPORT_NAME":
            return [("BUILD_TUPLE", 2), *_special("import", old.argval)]
        case "IMPORT_FROM":
            return [("COPY", 1), *_special("import_from", old.argval)]
        case "UNPACK_EX":
            after, before = divmod(old.arg or 0, 256)
            return [*_special("starred", (before, after)), ("UNPACK_SEQUENCE", before + 1 + after)]
        case "LIST_TO_TUPLE" | "CALL_INTRINSIC_1" if name[0] == "L" or old.argrepr.endswith("LIST_TO_TUPLE"):
            return _special("tuple")
        case "LIST_EXTEND" | "DICT_UPDATE" | "DICT_MERGE":
            return [
                ("COPY", (old.arg or 0) + 1),
                ("BUILD_TUPLE", 2),
                *_special(name.lower()),
                ("POP_TOP", None),
            ]
        case "FORMAT_VALUE" | "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":
            flags = (old.arg or 0) if name == "FORMAT_VALUE" else 4 * (name == "FORMAT_WITH_SPEC")
            return [("BUILD_TUPLE", 2 if flags & 4 else 1), *_special("format", flags & 3)]
        case "CONVERT_VALUE":
            return [("BUILD_TUPLE", 1), *_special("format", old.arg)]
        case "BUILD_STRING":
            return [("BUILD_TUPLE", old.arg), *_special("join")]
        case "LOAD_FAST_AND_CLEAR":
            return [none, *_special("save", old.argval)]
        case "PUSH_EXC_INFO":
            return [("COPY", 1)]
        case "CHECK_EXC_MATCH":
            return [("COPY", 2), ("BUILD_TUPLE", 2), *_special("matches")]
        case "POP_EXCEPT":
            return [("POP_TOP", None)]
        case "RERAISE":
            return [("RAISE_VARARGS", 1)]
        case "RAISE_VARARGS" if old.arg == 2:
            return [("POP_TOP", None), ("RAISE_VARARGS", 1)]
    is_nonlocal = name == "STORE_DEREF" and old.argval in code.co_freevars
    # A refusal waits until the kernel reaches it, since a branch on a constant may leave it out.
    if reason := _NONLOCAL if is_nonlocal else _REFUSED.get(name):
        return [none, *_special("refuse", reason), ("RETURN_VALUE", None)]
    return None


def exception_targets(code: CodeType) -> dict[int, int]:
    """Return, for each offset in a protected range, the offset to which an exception there jumps."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return {offset: entry.target for entry in entries for offset in range(entry.start, entry.end)}


class Rewriter:
    """Changes numba's table of a function's instructions. The table must have no exception entries."""

    def __init__(self, code: CodeType, instructions: list[dis.Instruction], decoded: Any) -> None:
        self._decoded, self._instructions = decoded, instructions
        self._targets = exception_targets(code)
        self._indices = {instruction.offset: k for k, instruction in enumerate(instructions)}
        self._handlers: dict[int, Handler] = {}
        self._forked: set[Handler] = set()
        self._constants = list(decoded.co_consts)
        self._labels = set(decoded.labels)
        self.handler_at: dict[int, Handler] = {}  # by the whole part of an instruction's offset

        opcodes = [old for old in instructions if old.opname != "EXTENDED_ARG"]
        for index, old in enumerate(opcodes):
            # From Python 3.13, numba files an opcode under the offset of its prefix.
            offset = getattr(old, "start_offset", old.offset) + PREFIX
            if offset not in decoded.table or decoded[offset].opname != old.opname:
                continue  # It was in a copy of a `return`, which has become a jump.
            new = _replacement(old, opcodes[index + 1 : index + 3], code)
            if handler := self._handler_of(old.offset):
                if forks := self._fork_to(handler):
                    new = forks + (new or [self._as_new(decoded[offset])])
                self.handler_at[offset] = handler
            if new:
                self._write(offset, new, decoded[offset].next, decoded[offset].lineno)
        decoded.co_consts, decoded.labels = tuple(self._constants), frozenset(self._labels)

    def _fork_to(self, handler: Handler | None) -> list[_New]:
        """Return a branch that is never taken for each `try` that starts here, as several may in Python 3.14.

        It leads numba to the handler, with the stack as it is at the `try`.
        """
        if handler is None or handler in self._forked:
            return []
        self._forked.add(handler)
        return [("LOAD_CONST", False), (_JUMP_IF_TRUE, handler.label), *self._fork_to(handler.outer)]

    def _as_new(self, old: Any) -> _New:
        if old.opname == "LOAD_CONST":
            return old.opname, self._constants[old.arg]
        return old.opname, old.get_jump_target() if old.is_jump else old.arg

    def _write(self, offset: float, new: list[_New], following: float, line: int) -> None:
        offsets = [offset, *(offset + k / _MAX_STEPS for k in range(1, len(new))), following]
        for (name, argument), here, after in zip(new, offsets, offsets[1:], strict=False):
            self._decoded.table[here] = instruction = _Instruction(here, dis.opmap[name], argument, after)
            instruction.lineno = line
            if name == "LOAD_CONST":
                instruction.arg = len(self._constants)
                self._constants.append(argument)
            elif instruction.is_jump:
                instruction.target = argument
                self._labels.add(argument)

    def _handler_of(self, offset: int) -> Handler | None:
        """Return the `except` or `finally` that takes an exception at an offset, past any clean-ups."""
        target = self._targets.get(offset)
        if target is None or target in self._handlers:
            return self._handlers.get(target or -1)
        rest = self._instructions[self._indices[target] :]
        if rest[0].opname != "PUSH_EXC_INFO" or rest[1].opname == "WITH_EXCEPT_START":
            return self._handler_of(next(each.offset for each in rest if each.opname == "RERAISE"))
        label = target + PREFIX - 0.5
        self._handlers[target] = handler = Handler(label, self._classes(target), self._handler_of(target))
        arrival: list[_New] = [("LOAD_CONST", None), *_special("caught"), ("JUMP_FORWARD", target + PREFIX)]
        self._write(label, arrival, target + PREFIX, self._decoded[target + PREFIX].lineno)
        return handler

    def _classes(self, target: int) -> tuple[tuple[str, ...], ...] | None:
        """Return the names in a handler's clauses, or None if it has a clause that names none plainly."""
        names: list[tuple[str, ...]] = []
        index = self._indices[target] + 1
        while (each := self._instructions[index]).opname != "RERAISE":
            index += 1
            if each.opname == "LOAD_GLOBAL":
                names.append((each.argval,))
            elif each.opname == "LOAD_ATTR" and names:
                names[-1] += (each.argval,)
            elif each.opname == "CHECK_EXC_MATCH":
                index = self._indices[
                    next(j.argval for j in self._instructions[index:] if "JUMP" in j.opname)
                ]
            elif each.opname not in ("BUILD_TUPLE", "EXTENDED_ARG"):
                return None
        return tuple(names)
