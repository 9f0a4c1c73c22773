"""The spec that every constructor gives."""

import functools
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, NamedTuple, cast

from gompute_py.api import introspection
from gompute_py.api.plugins import service, try_adapters
from gompute_py.artifacts.artifact import Artifact
from gompute_py.core.declaration import Declaration, declare
from gompute_py.core.derived import GENERATED_FILES
from gompute_py.core.dtypes import DType
from gompute_py.core.numbers import whole_number
from gompute_py.core.recipes import Recipe, unchanged
from gompute_py.core.spec import Definition, Spec, definition_of
from gompute_py.core.targets import parse_target
from gompute_py.device.arrays import to_host
from gompute_py.dispatch.dispatcher import CALL
from gompute_py.dispatch.operation import Operation
from gompute_py.dispatch.runner import SpecRunner
from gompute_py.fingerprint.origins import wrapped_attribute, wrapper_casts
from gompute_py.ir.layout import MAX_BLOCK_SIZE
from gompute_py.plan.cache import native_call


class Options(NamedTuple):
    """What every constructor takes. A string annotation may name something in `scope`."""

    name: str | None
    block_size: int
    dtypes: Iterable[Any] | None
    scope: Mapping[str, Any]


def callers_scope() -> Mapping[str, Any]:
    """Return the locals of whoever called the constructor that calls this."""
    return sys._getframe(2).f_locals


def unwrap(function: Any) -> tuple[FunctionType, tuple[DType | None, ...]]:
    """Return the Python function inside an object such as numba's `njit` gives, and that object's casts."""
    casts = wrapper_casts(function)
    while attribute := wrapped_attribute(function):
        function = getattr(function, attribute)
    if not isinstance(function, FunctionType):
        raise TypeError(
            f"a spec needs a Python function, not {function!r}. Wrap the call in a def or a lambda"
        )
    return function, casts


class KernelSpec(Spec):
    """A kernel's definition, as `map` and the other constructors give it. Making one compiles nothing."""

    def __init__(
        self,
        kind: type[Operation],
        function: Any,
        options: Options,
        recipe: Recipe = None,
        declaration: Declaration | None = None,
    ) -> None:
        name, block_size, dtypes, scope = options
        function, casts = unwrap(function)
        if name is not None and not (isinstance(name, str) and name):
            raise (ValueError if name == "" else TypeError)(f"name must be a non-empty string, not {name!r}")
        if not 1 <= whole_number(block_size, "block_size") <= MAX_BLOCK_SIZE:
            raise ValueError(f"block_size must be from 1 to {MAX_BLOCK_SIZE}, not {block_size}")
        if dtypes is not None and (isinstance(dtypes, str) or not isinstance(dtypes, Iterable)):
            raise TypeError(f"dtypes must be a list, such as [g.f32, g.f64], not {dtypes!r}")
        functools.update_wrapper(self, function, updated=())
        self.__name__ = name or function.__name__
        declaration = declaration or declare(function, self.__name__, scope).with_casts(casts)
        definition = Definition(function, self.__name__, declaration, recipe)
        self._definition: Operation = kind(self, definition, int(block_size), dtypes)
        chosen = name not in (None, kind.constructor)
        self._definition.named = chosen and function.__code__.co_filename not in GENERATED_FILES
        self._runner = SpecRunner(self._definition)
        self._calls = self._runner.plans[CALL]
        self._plans = self._calls.plans
        introspection.hide_internals(self, self._definition)

    @introspection.replaceable
    def __call__(self, /, *inputs: Any, out: Any = None, **params: Any) -> Any:
        """Run the kernel on the device that holds the arrays, which is the CPU for host arrays.

        Return the result, or fill `out` and return it. `params` are the function's keyword-only arguments. A
        map also takes `where`, `dtype` and `casting`. A reduction takes `axis`, `keepdims` and `where`, a row
        kernel takes `axis` and `keepdims`, and a scan or a stencil takes `axis`. Raise `CompileError` if the
        function cannot be compiled.
        """
        if (result := self._calls.replay(inputs, out, params, None)) is NotImplemented:
            return self._check(inputs, out, params)
        self._call = native_call(self)
        return result

    def _check(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        """Return the result of a call that no plan has taken."""
        result = try_adapters(self, self, inputs, out, params)
        if result is NotImplemented:
            result = self._definition.call_from_reference(inputs, out, params)
        return self._runner.check(CALL, inputs, out, params) if result is NotImplemented else result

    @functools.cached_property
    def reduce(self) -> "KernelSpec":
        """This spec folds an array from the left with a map of two inputs, as a ufunc's `reduce` does.

        A call takes one array, and `axis`, `dtype`, `keepdims`, `initial`, `where`, `out` and the map's
        parameters by keyword. The default axis is 0.
        """
        return cast(KernelSpec, self._definition.method("reduce"))

    @functools.cached_property
    def accumulate(self) -> "KernelSpec":
        """This spec gives every total that `reduce` passes through, as a ufunc's `accumulate` does.

        A call takes one array, and `axis`, `dtype`, `out` and the map's parameters by keyword.
        """
        return cast(KernelSpec, self._definition.method("accumulate"))

    def outer(self, first: Any, second: Any, /, **keywords: Any) -> Any:
        """Apply a map of two inputs to every pair of an element of `first` and an element of `second`.

        The result has the axes of `first`, and then those of `second`. The keywords are those of a call.
        """
        return self(*self._definition.outer_inputs(first, second), **keywords)

    def compile(self, target: str, /, *dtypes: Any) -> Artifact:
        """Compile the kernel for a target, which needs no GPU, and return the compiled code.

        The result has four attributes. `code` is the bytes of an object file, PTX or an HSACO, and `assembly`
        is that code as text. `llvm_ir` is the LLVM IR, and `target` is the name that you gave.

        Args:
            target: The name of an arch, such as `"native"`, `"x86-64-v3"`, `"sm_75"` or `"gfx1100"`. An
                unknown name raises `ValueError`.
            *dtypes: The types of the unannotated inputs. Give one for all of them, or one for each.
        """
        parsed = parse_target(target)
        return self._definition.builds.compiled(self._definition.choose_signature(dtypes), parsed)

    def reference(self, /, *inputs: Any, out: Any = None, **params: Any) -> Any:
        """Make the same call in plain Python, one element at a time, so that `print` and a debugger work.

        For a raw kernel, call `spec[grid, block].reference(...)` instead.
        """
        result = try_adapters(self.reference, self, inputs, out, params)
        if result is not NotImplemented:
            return result
        return self._definition.reference(to_host(inputs), out, {k: to_host(v) for k, v in params.items()})

    def inspect(self, *dtypes: Any) -> str:
        """Return a text that describes how the kernel compiles. `dtypes` is as for `compile`.

        The text gives each variable's type, the lines that use f64 in a kernel of narrower floats, and the
        width of the CPU's loop.
        """
        return str(service("inspect")(self._definition, self._definition.choose_signature(dtypes)))

    def __repr__(self) -> str:
        return introspection.represent(self, self._definition)

    def __reduce__(self) -> tuple[Any, ...]:
        if parent := self._definition.parent:
            return getattr, (parent, self.__name__.rpartition(".")[2])
        return tuple(service("pickle")(self))

    def __deepcopy__(self, memo: object = None) -> "KernelSpec":
        return self  # as for a function

    __copy__ = __deepcopy__

    def __dask_tokenize__(self) -> object:
        return service("tokenize")(self)


class BareSpec(KernelSpec):
    """A spec with no function of its own. It takes its input as it is, or decorates a function."""

    def __init__(self, kind: type[Operation], options: Options, recipe: Recipe) -> None:
        # `dtypes` may be meant for a function with more inputs, if this is to be a decorator.
        dtypes = fitting = options.dtypes
        if isinstance(dtypes, Iterable):
            dtypes = list(dtypes)
            fitting = [entry for entry in dtypes if not isinstance(entry, tuple) or len(entry) == 1]
        name = kind.constructor if options.name is None else options.name
        super().__init__(kind, unchanged, options._replace(name=name, dtypes=fitting), recipe)
        # Locals are kept only as far as they are types, since a spec must not keep its maker's arrays alive.
        types = {name: value for name, value in options.scope.items() if isinstance(value, type)}
        self._options = options._replace(dtypes=dtypes, scope=types)

    def _check(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        is_alone = len(inputs) == 1 and out is None and not params
        if is_alone and (isinstance(inputs[0], FunctionType | KernelSpec) or wrapped_attribute(inputs[0])):
            return over_elements(type(self._definition), inputs[0], self._options, self._definition.recipe)
        return super()._check(inputs, out, params)


def runner_of_spec(spec: KernelSpec) -> SpecRunner:
    return spec._runner  # noqa: SLF001 (the one door to a spec's runner)


def inherit_dtypes(options: Options, source: KernelSpec) -> Options:
    """A spec that takes another's inputs also takes its `dtypes`, unless it has its own."""
    return options._replace(dtypes=definition_of(source).dtypes) if options.dtypes is None else options


def over_elements(kind: type[Operation], function: Any, options: Options, recipe: Recipe) -> KernelSpec:
    """Return a spec that works on the results of a function or of a map. With None, it works on its input."""
    if function is None:
        return BareSpec(kind, options, recipe)
    if isinstance(function, KernelSpec) and definition_of(function).inlines:
        own = inherit_dtypes(options._replace(name=options.name or function.__name__), function)
        spec = KernelSpec(
            kind, definition_of(function).function, own, recipe, definition_of(function).declaration
        )
        definition_of(spec).named = options.name is not None
        return spec
    return KernelSpec(kind, function, options, recipe)
