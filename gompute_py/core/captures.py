"""The values that a kernel reads from outside itself, fixed when its spec is first used."""

import builtins
import dis
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from gompute_py.core.spec import Spec


class Captures:
    """Answers every read of a global, a closure value or an attribute with what it first found.

    A generic spec is compiled again for each new dtype, perhaps much later. All of its kernels
    must see the same constants.
    """

    def __init__(self, function: FunctionType) -> None:
        # Each entry holds its owner, so that the id in its key is never reused.
        self._found: dict[tuple[int, str], tuple[object, Any]] = {}
        self._visited: dict[int, object] = {}
        self._pending: list[Any] = [function]
        while self._pending:
            self._visit(self._pending.pop())

    def global_value(self, function: FunctionType, name: str) -> Any:
        """Raises KeyError if the name is not defined."""
        scope = function.__globals__
        return self._once(scope, name, lambda: scope[name] if name in scope else vars(builtins)[name])

    def closure_value(self, function: FunctionType, name: str) -> Any:
        """Raises ValueError if the enclosing function has not assigned the name."""
        cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
        return self._once(cell, name, lambda: cell.cell_contents)

    def attribute(self, owner: object, name: str) -> Any:
        return self._once(owner, name, lambda: getattr(owner, name))

    def _once(self, owner: object, name: str, read: Callable[[], Any]) -> Any:
        key = id(owner), name
        if key not in self._found:
            self._found[key] = owner, read()
        return self._found[key][1]

    def _visit(self, value: Any) -> None:
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, Spec):
            self._pending.append(value._function)
        elif isinstance(value, MethodType):
            self._pending.append(value.__func__)
        elif isinstance(value, partial):
            self._pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, tuple):
            self._pending += value
        elif isinstance(value, FunctionType):
            self._pending += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            for code in _with_nested(value.__code__):
                self._visit_code(value, code)

    def _visit_code(self, function: FunctionType, code: CodeType) -> None:
        top: list[Any] = []  # the captured value on top of the stack, if there is one
        for instruction in dis.get_instructions(code):
            if instruction.opname == "EXTENDED_ARG":
                continue
            name, owner, top = instruction.argval, top, []
            # A read that fails is reported with its line by the front end, if the kernel reaches it.
            with suppress(Exception):
                if instruction.opname == "LOAD_GLOBAL":
                    top = [self.global_value(function, name)]
                elif instruction.opname == "LOAD_DEREF" and name in code.co_freevars:
                    top = [self.closure_value(function, name)]
                elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and owner:
                    top = [self.attribute(owner[0], name)]
            self._pending += top


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
