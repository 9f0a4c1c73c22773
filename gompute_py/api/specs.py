"""`map`, and the spec that it makes."""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any, overload

from gompute_py.api.binding import Binding
from gompute_py.api.definition import Definition
from gompute_py.api.inspection import report
from gompute_py.api.reference import IN_REFERENCE, Reference
from gompute_py.core.artifact import Artifact
from gompute_py.core.declaration import Signature, declare
from gompute_py.core.layout import MAX_BLOCK_SIZE
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.spec import Spec
from gompute_py.core.targets import Backend, parse_target
from gompute_py.runtime.backend import Shortcut, no_shortcut


def whole_number(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


class MapSpec(Spec):
    """A scalar function as an elementwise kernel. `map` makes one, and compiles nothing."""

    def __init__(
        self,
        function: Any,
        name: str | None,
        block_size: int,
        dtypes: Iterable[Any] | None,
        scope: Mapping[str, Any],
    ) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(
                f"map needs a Python function, not {function!r}. Wrap the call in a def or a lambda"
            )
        if name is not None and not (isinstance(name, str) and name):
            raise (ValueError if name == "" else TypeError)(f"name must be a non-empty string, not {name!r}")
        if not 1 <= whole_number(block_size, "block_size") <= MAX_BLOCK_SIZE:
            raise ValueError(f"block_size must be from 1 to {MAX_BLOCK_SIZE}, not {block_size}")
        if dtypes is not None and (isinstance(dtypes, str) or not isinstance(dtypes, Iterable)):
            raise TypeError(f"dtypes must be a list, such as [g.f32, g.f64], not {dtypes!r}")
        functools.update_wrapper(self, function, updated=())
        name = name or function.__name__
        super().__init__(function, name, declare(function, name, scope))
        self._definition = Definition(self, int(block_size), dtypes)
        self._on_cpu: Binding | None = None
        self._shortcut: Shortcut = no_shortcut

    def __call__(self, /, *inputs: Any, out: Any = None, **params: Any) -> Any:
        """Maps host arrays on the CPU. Returns new arrays, or fills and returns `out`."""
        result = self._shortcut(inputs, out, params, True)
        if result is not NotImplemented:
            return result
        if (
            IN_REFERENCE.get()
            and out is None
            and not (call := Reference(self._definition, inputs, params)).shape
        ):
            return call.scalars()
        return self._cpu().call(inputs, out, params, True)

    def _cpu(self) -> Binding:
        if self._on_cpu is None:
            with COMPILE_LOCK:
                self._on_cpu = self._on_cpu or Binding(self._definition, Backend.CPU, 0)
                self._shortcut = self._on_cpu.device.shortcut
        return self._on_cpu

    def compile(self, target: str, /, *dtypes: Any) -> Artifact:
        """Builds the kernel for "native", "x86-64-v3", "sm_75", "gfx1100" or the like. It needs no GPU.

        `dtypes` names the generic inputs' types: one for them all, or one each.
        """
        parsed = parse_target(target)
        return self._definition.artifact(self._signature(dtypes), parsed)

    def reference(self, /, *inputs: Any, **params: Any) -> Any:
        """The same call in plain Python, element by element, where `print` and a debugger work."""
        return Reference(self._definition, inputs, params).arrays()

    def inspect(self, *dtypes: Any) -> str:
        """Each variable's type, any f64 use among narrower floats, and the CPU loop's width."""
        return report(self._definition.program(self._signature(dtypes)))

    def _signature(self, dtypes: tuple[Any, ...]) -> Signature:
        definition = self._definition
        if untyped := definition.untyped_params():
            raise TypeError(
                f"{self.__name__}: the parameter {untyped[0]} needs an annotation to be built ahead"
            )
        if dtypes:
            return definition.signature(definition.generic_dtypes(dtypes))
        declared = definition.declared_signatures()
        if len(declared) != 1:
            raise TypeError(
                f"{self.__name__} is generic in {', '.join(definition.generic)}. Name a dtype, such as g.f32"
            )
        return declared[0]

    def __repr__(self) -> str:
        return f"<gompute_py.map {self.__name__}>"


@overload
def map(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> MapSpec: ...
@overload
def map(
    *, name: str | None = None, block_size: int = 256, dtypes: Iterable[Any] | None = None
) -> Callable[[Callable[..., Any]], MapSpec]: ...
def map(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> MapSpec | Callable[[Callable[..., Any]], MapSpec]:
    """Makes a scalar function an elementwise kernel. It works as a decorator, with or without options.

    Positional arguments are elements, and keyword-only ones are parameters. `block_size` is the
    threads in a GPU block. `dtypes` lists the types of unannotated inputs to build ahead.
    """
    # A string annotation may name a local of the function that defines the kernel.
    scope = sys._getframe(1).f_locals
    if function is None:
        return lambda function: MapSpec(function, name, block_size, dtypes, scope)
    return MapSpec(function, name, block_size, dtypes, scope)
