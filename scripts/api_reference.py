"""A Griffe extension that shows mkdocstrings the API as a user sees it. `mkdocs.yml` loads it.

Read from the source, `g.sum` is a variable and `spec.compile` belongs to an internal class. So this takes
signatures and docstrings from the live objects, and files them under the names in docs/reference.md.
"""

import inspect
import re
import textwrap
from typing import Any

import griffe

import gompute_py as g

_RAW = g.raw(lambda: None)
# What each word before a dot stands for. A raw spec and an `AutoKernel` have the most methods of their kinds.
_OWNERS = {
    "g": g,
    "spec": type(_RAW),
    "launcher": type(_RAW[1]),
    "kernel": g.AutoKernel,
    "array": g.DeviceArray,
    "stream": g.Stream,
    "event": g.Event,
    "graph": g.Graph,
    "rng": g.Random,
}
_OPERATORS = {"__call__": "{}({})", "__getitem__": "{}[key]", "__setitem__": "{}[key] = source"}
_LINE_LENGTH = 80


def _format_parameters(function: Any, is_method: bool) -> str:
    """Return the parameters without their annotations, which name internal types."""
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]
    return re.sub(r"<class 'numpy\.([if])[a-z]+(\d+)'>", r"g.\1\2", text)


def _format_usage(word: str, name: str, value: Any) -> str | None:
    """Return the code that calls a value, or None if a user does not call it."""
    if isinstance(value, type):
        if value in (g.Array, g.Backend, g.DeviceArray) or issubclass(value, Exception):
            return None
    elif not callable(value):
        return None
    parameters = _format_parameters(value, is_method=word != "g")
    if name in _OPERATORS:
        return _OPERATORS[name].format(word, parameters)
    start = f"{word}.{name}("
    return textwrap.fill(f"{start}{parameters})", _LINE_LENGTH, subsequent_indent=" " * len(start))


def _describe(word: str, name: str, value: Any, loader: griffe.GriffeLoader) -> griffe.Object:
    text = inspect.cleandoc(value.__doc__ or "")
    if usage := _format_usage(word, name, value):
        # mkdocstrings' own signatures leave out the owner, and a `/` at the end.
        parameters = map(griffe.Parameter, inspect.signature(value).parameters)
        entry = griffe.Function(f"{word}.{name}", parameters=griffe.Parameters(*parameters))
        text = f"```python\n{usage}\n```\n\n{text}"
    else:
        entry = griffe.Attribute(f"{word}.{name}")
    entry.docstring = griffe.Docstring(
        text, parent=entry, parser=loader.docstring_parser, parser_options=loader.docstring_options
    )
    return entry


class PublicNames(griffe.Extension):
    """Adds a module for each word in `_OWNERS`, once the page's first entry has loaded the package."""

    def on_package(self, *, loader: griffe.GriffeLoader, **_: Any) -> None:
        for word, owner in _OWNERS.items():
            loader.modules_collection[word] = module = griffe.Module(word)
            for name in g.__all__ if owner is g else dir(owner):
                if not name.startswith("_") or name in _OPERATORS:
                    module.members[name] = _describe(word, name, getattr(owner, name), loader)
