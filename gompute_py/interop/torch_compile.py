"""Keeps `torch.compile` from tracing into our code, and tells it which calls it can put into a graph.

`torch.compiler.disable` would do the first, but it needs torch to be imported, and slows every call. So this
module waits until torch imports its compiler, and then marks our functions in place.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

_COMPILER = "torch._dynamo"


def _functions_of(items: Iterable[Any]) -> Iterator[FunctionType]:
    """Yield each function, and the methods that a caller can reach on each class."""
    for item in items:
        if isinstance(item, type):
            ours = (cls for cls in item.__mro__ if cls.__module__.startswith("gompute_py."))
            yield from _functions_of(
                member.fget if isinstance(member, property) else member
                for cls in ours
                for member in vars(cls).values()
                if not isinstance(member, type)
            )
        elif isinstance(item, FunctionType) and item.__module__.startswith("gompute_py."):
            yield item


def _exclude(items: Iterable[Any]) -> None:
    with suppress(AttributeError, KeyError, TypeError):  # Another version of torch must still import.
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip_with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in _functions_of(items):
            vars(function)["_torchdynamo_disable"] = True  # Its caller's graph ends here.
            frames.set_code_exec_strategy(function.__code__, skip_with_callees)


def _introduce(items: list[Any]) -> None:
    _exclude(items)
    # Another version of torch must still import. Each of our calls is then a graph break.
    with suppress(AttributeError, ImportError, TypeError, ValueError):
        import_module("gompute_py.interop.autodiff.torch_dynamo").register()


class _Watcher:
    """An import finder that leaves the finding to the others, and acts once torch's compiler has loaded."""

    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _COMPILER:
            return None
        others = (
            finder.find_spec(name, path, target) for finder in sys.meta_path if type(finder) is not _Watcher
        )
        if found := next(filter(None, others), None):
            load = (loader := found.loader).exec_module  # type: ignore[union-attr]

            def load_and_introduce(module: ModuleType) -> None:
                load(module)
                if module.__name__ == _COMPILER:
                    _introduce(self._items)

            vars(loader)["exec_module"] = load_and_introduce
        return found


def exclude_from_tracing(items: list[Any]) -> None:
    """Keep `torch.compile` out of these functions and classes, whenever it is first imported."""
    if _COMPILER in sys.modules:
        _introduce(items)
    else:
        sys.meta_path.insert(0, _Watcher(items))
