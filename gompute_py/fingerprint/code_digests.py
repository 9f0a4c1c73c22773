"""Two digests of what a function does. Neither depends on its place, its comments or its docstring.

The bytecode digest needs no source file. The source digest is the same under every version of Python.
"""

import ast
import dis
import hashlib
import inspect
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import MAGIC_NUMBER
from types import CodeType, FunctionType
from typing import Any, TypeAlias

import numpy as np

from gompute_py.core.frozen import source_path

_Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_TAKES_CONSTANT = frozenset(dis.hasconst)
_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_WITHOUT_EFFECT = frozenset({"annotation", "returns", "kind", "type_comment", "type_params"})


def digest(description: object) -> str:
    """Return the digest of a description: strings, small integers and None, nested in lists and tuples."""
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:32]


def describe_constant(value: object) -> str:
    """Return exact text for a constant. 1, 1.0 and True differ, and so do the signs of zero and of NaN."""
    if isinstance(value, float | complex):
        return f"{'float' if isinstance(value, float) else 'complex'} {np.array(value).tobytes().hex()}"
    if isinstance(value, tuple):
        return f"({','.join(map(describe_constant, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(describe_constant, value)))}}}"
    if isinstance(value, CodeType):
        return bytecode_digest(value)
    return hex(value) if isinstance(value, int) and not isinstance(value, bool) else ascii(value)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and then those of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def bytecode_digest(code: CodeType) -> str:
    """Return a digest of the instructions, constants and names, which holds only under this Python."""
    steps: list[tuple[int, int | str]] = []
    extension, raw = 0, code.co_code
    for operation, low in zip(raw[::2], raw[1::2], strict=True):
        argument = extension | low
        extension = argument << 8 if operation == dis.EXTENDED_ARG else 0
        operand = describe_constant(code.co_consts[argument]) if operation in _TAKES_CONSTANT else argument
        steps.append((operation, operand))
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & _FLAGS
    names = code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars
    return digest((MAGIC_NUMBER, counts, names, steps, code.co_exceptiontable))


def source_digest(function: FunctionType) -> str | None:
    """Return a digest of a function's syntax tree.

    Return None if its source cannot be found, or is not what the running code was compiled from.
    """
    with warnings.catch_warnings(action="ignore"):  # importing the module has already shown its warnings
        source = _read_source(function)
        return None if source is None else _digest_definition(source, function.__code__)


def _digest_definition(source: str, code: CodeType) -> str | None:
    if (compiled := _parse_and_compile(source)) is None:
        return None
    tree, module = compiled
    neighbours = [bytecode_digest(other) for other in _code_on_same_line(code, module)]
    if (own := bytecode_digest(code)) not in neighbours or not (nodes := _nodes_on_same_line(code, tree)):
        return None
    if len(nodes) == 1:
        return digest(_describe_definition(nodes[0]))
    # Several lambdas share the line. A marker argument on each shows which node gives which code object.
    for place, node in enumerate(_nodes_on_same_line(code, marked := ast.parse(source))):
        node.args.kwonlyargs.append(ast.copy_location(ast.arg(f"mark {place}"), node))
        node.args.kw_defaults.append(None)
    twins = _code_on_same_line(code, compile(marked, "<source>", "exec", dont_inherit=True))
    if len(twins) != len(neighbours):
        return None
    names = twins[neighbours.index(own)].co_varnames
    matches = [node for place, node in enumerate(nodes) if f"mark {place}" in names]
    return digest(_describe_definition(matches[0])) if matches else None


def _code_on_same_line(code: CodeType, module: CodeType) -> list[CodeType]:
    place = code.co_firstlineno, code.co_name
    return [other for other in with_nested(module) if (other.co_firstlineno, other.co_name) == place]


def _nodes_on_same_line(code: CodeType, tree: ast.Module) -> list[_Definition]:
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, _Definition)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]


def _read_source(function: FunctionType) -> str | None:
    scope = function.__globals__
    with suppress(OSError, SyntaxError, ValueError), tokenize.open(source_path(function.__code__)) as file:
        return file.read()
    with suppress(AttributeError, KeyError, ImportError, OSError, ValueError):
        source: str | None = scope["__loader__"].get_source(scope["__spec__"].name)  # as from a zip file
        return source
    return None


@lru_cache(maxsize=16)
def _parse_and_compile(source: str) -> tuple[ast.Module, CodeType] | None:
    with suppress(SyntaxError, ValueError):
        return ast.parse(source), compile(source, "<source>", "exec", dont_inherit=True)
    return None


def _describe_definition(node: _Definition) -> Any:
    """Describe a function's syntax. Its decorators and defaults are left out, as only their results count."""
    arguments = node.args
    names = arguments.posonlyargs, arguments.args, arguments.vararg, arguments.kwonlyargs, arguments.kwarg
    body = _body_without_docstring(node)
    return _describe_node(list(names)), _describe_node(body), isinstance(node, ast.AsyncFunctionDef)


def _body_without_docstring(node: _Definition) -> Any:
    return node.body if isinstance(node, ast.Lambda) or ast.get_docstring(node) is None else node.body[1:]


def _describe_node(node: Any) -> Any:
    """Describe a syntax tree as plain data. `ast.dump` would not do, as it differs between Pythons."""
    if isinstance(node, list):
        return [_describe_node(item) for item in node]
    if isinstance(node, ast.Constant):
        return describe_constant(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.FunctionDef):
        fields["body"] = _body_without_docstring(node)
    if isinstance(node, ast.Assert) or fields.get("id") == "__debug__":
        fields["debug"] = str(__debug__)  # the same source means something else under -O
    kept = sorted(
        name for name, value in fields.items() if name not in _WITHOUT_EFFECT and value not in (None, [])
    )
    return type(node).__name__, [(name, _describe_node(fields[name])) for name in kept]
