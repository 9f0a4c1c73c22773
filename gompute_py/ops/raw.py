"""`raw`: a function that is one thread of a grid."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from types import FunctionType
from typing import Any, NoReturn, overload

from gompute_py.api.specs import KernelSpec, Options, callers_scope
from gompute_py.core.declaration import Signature, declare, read_signature
from gompute_py.core.dtypes import DType
from gompute_py.core.errors import CompileError
from gompute_py.core.params import ArrayType
from gompute_py.core.recipes import Raw
from gompute_py.device.reader import Reader
from gompute_py.dispatch.binding import Arguments, check_names
from gompute_py.dispatch.call import Call
from gompute_py.dispatch.dispatcher import Mode
from gompute_py.dispatch.job import Job
from gompute_py.dispatch.operation import Operation
from gompute_py.dispatch.runner import Runner
from gompute_py.ops.geometry import Geometry
from gompute_py.ops.raw_arrays import arrange, changeable, table_as
from gompute_py.plan.values import read_integer, unpack, watch

# A raw kernel has no `out`, so in these modes the six extents of its grid and its block take that place.
_RUN_GRID, _LAUNCH_GRID = Mode("plan_grid"), Mode("plan_grid", waits=False)


class RawKernel(Operation):
    """All of its arguments are parameters. The generic ones are those by position with no annotation."""

    constructor = "raw"
    recipe: Raw
    tunable = has_elements = False

    @cached_property
    def positional(self) -> list[str]:
        return list(self.declaration.params)[: self.recipe.positional]

    @property
    def generic(self) -> list[str]:
        return [name for name in self.positional if self.declaration.params[name] is None]

    def untyped_params(self) -> list[str]:
        return [name for name in super().untyped_params() if name not in self.generic]

    def signature(self, dtypes: Sequence[DType]) -> Signature:
        arrays = dict(zip(self.generic, map(ArrayType, dtypes), strict=True))
        return Signature((), tuple((self.param_types() | arrays).values()))

    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> NoReturn:
        raise TypeError(f"{self.name} is a raw kernel, and needs a grid. Give it as kernel[grid, block]")

    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> NoReturn:
        raise TypeError(
            f"{self.name} is a raw kernel, and needs a grid. Call {self.name}[grid, block].reference(...)"
        )

    def index(self, owner: Any, runner: Runner, key: Any) -> "Launcher":
        return Launcher(self, owner, runner, key)

    def name_arguments(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that the caller gave, by name."""
        names = self.positional
        if len(args) > len(names):
            raise TypeError(
                f"{self.name} takes {len(names)} by position ({', '.join(names)}), and got {len(args)}. "
                "Parameters go by keyword"
            )
        if twice := [name for name in names[: len(args)] if name in keywords]:
            raise TypeError(f"{self.name} got {twice[0]!r} both by position and by keyword")
        if "stream" in keywords:
            raise TypeError(
                f"{self.name}: this call waits. For a stream, use kernel[grid, block].launch(...)"
            )
        return dict(zip(names, args, strict=False)) | keywords

    def all_arguments(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """Return every argument by name, in the kernel's order, with the defaults."""
        check_names(self.name, self.declaration, 0, given := self.name_arguments(args, keywords))
        given = self.declaration.defaults | given
        return {name: given[name] for name in self.declaration.params}

    def bind(self, reader: Reader, inputs: tuple[Any, ...], out: Any, params: Mapping[str, Any]) -> Arguments:
        return super().bind(reader, (), None, self.name_arguments(inputs, dict(params)))

    def plan_grid(self, call: Call, args: tuple[Any, ...], extents: Any, params: dict[str, Any]) -> None:
        arguments = self.bind(call, args, None, params)
        kernel = call.load(arguments.signature)
        x, y, z, width, height, depth = sizes = [watch(read_integer(extent)) for extent in unpack(extents)]
        with arrange(call, arguments.leaves, kernel.interface.written) as leaves:
            grid = (x, y, z), (width, height, depth)
            call.run(kernel, Job((math.prod(sizes),), (), (), [leaves], self.block_size, grid=grid))

    def reference_grid(self, geometry: Geometry, args: tuple[Any, ...], params: dict[str, Any]) -> None:
        from gompute_py.ops.raw_reference import KernelArray, run_grid  # It imports a thread pool.

        arguments, count = self.bind(reader := Reader(), args, None, params), len(self.positional)
        try:
            written: Sequence[int] = self.entries(arguments.signature)[0].interface.written
        except CompileError:
            # The function may be here to print, which no kernel can. Then any array that can change may.
            stop = [*arguments.first_leaves.values(), len(arguments.leaves)][count]
            written = list(changeable(reader, arguments.leaves[:stop]))
        with arrange(reader, arguments.leaves, written) as leaves:
            values = list(arguments.rebuild_params(leaves, partial(table_as, KernelArray)).items())
            body = partial(self.function, *dict(values[:count]).values(), **dict(values[count:]))
            run_grid(self.name, body, *geometry.of(arguments.params))
        reader.trace.run_steps()


class Launcher:
    """What `spec[grid, block]` and `kernel[grid, block]` give. It may be kept, and called many times."""

    def __init__(self, operation: RawKernel, owner: Any, runner: Runner, key: Any) -> None:
        self._owner, self._runner, self._key, self._operation = owner, runner, key, operation
        self._geometry = Geometry(operation.name, key, operation.block_size, len(operation.positional))

    def _extents(self, args: tuple[Any, ...], params: dict[str, Any]) -> tuple[int, ...]:
        grid, block = self._geometry.fixed or self._geometry.of(self._operation.all_arguments(args, params))
        return grid + block

    def __call__(self, /, *args: Any, **params: Any) -> None:
        """Run the grid on host arrays or on device arrays, wait for it, and return None.

        The arguments are those of the kernel's function. Raise `IndexError` if a thread indexed an array out
        of bounds.
        """
        self._runner.run(_RUN_GRID, args, self._extents(args, params), params)

    def launch(self, /, *args: Any, stream: Any = None, **params: Any) -> None:
        """Queue the grid on a stream, without waiting and without copying any array.

        The arrays must be device arrays, and `stream` is as for `kernel.launch`. A fault, such as an
        `IndexError`, is raised by the next `synchronize`. Only a handle's launcher can launch, and a spec's
        raises `TypeError`.
        """
        if self._owner is self._operation.spec:
            raise TypeError(
                f"{self._operation.name}: launch needs a handle to synchronize. "
                "Use g.Kernel(spec, backend)[grid, block].launch(...)"
            )
        self._runner.run(_LAUNCH_GRID, args, self._extents(args, params), params, stream)

    def reference(self, /, *args: Any, **params: Any) -> None:
        """Run the grid in plain Python, one thread at a time, so that `print` and a debugger work."""
        self._operation.reference_grid(self._geometry, args, params)

    def __repr__(self) -> str:
        return f"<launcher of {self._operation.name}, with blocks of {self._geometry.block}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._owner, self._key)


def internals_of(launcher: Launcher) -> tuple[RawKernel, Geometry]:
    return launcher._operation, launcher._geometry  # noqa: SLF001 (the one door to a launcher's internals)


class RawSpec(KernelSpec):
    _definition: RawKernel

    def __getitem__(self, key: Any) -> Launcher:
        """Return a raw kernel's launcher for `spec[grid, block]`. It runs where its arrays are.

        `grid` counts blocks and `block` counts threads. Each is an integer or a tuple of up to three, with
        `x` first. `grid` may also be a function that computes the grid from the kernel's arguments.
        `spec[grid]` uses the spec's `block_size`. Only a spec from `g.raw` can be indexed.
        """
        return Launcher(self._definition, self, self._runner, key)

    def __iter__(self) -> Iterator[NoReturn]:
        # Python would otherwise count through `__getitem__` for ever.
        raise TypeError(f"{self.__name__} is a kernel, and cannot be iterated over")


def _spec(function: Any, options: Options) -> RawSpec:
    if not isinstance(function, FunctionType):
        return RawSpec(RawKernel, function, options)  # which refuses it
    declaration = declare(function, options.name or function.__name__, options.scope, raw=True)
    parameters = read_signature(function).parameters.values()
    recipe = Raw(sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters))
    return RawSpec(RawKernel, function, options, recipe, declaration)


@overload
def raw(
    function: Callable[..., None],
    /,
    *,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> RawSpec: ...
@overload
def raw(
    *, name: str | None = None, block_size: int = 256, dtypes: Iterable[Any] | None = None
) -> Callable[[Callable[..., None]], RawSpec]: ...
def raw(
    function: Callable[..., None] | None = None,
    /,
    *,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> RawSpec | Callable[[Callable[..., None]], RawSpec]:
    """Make a spec whose function runs once in each thread of a grid, as a CUDA kernel does.

    This works as a decorator, with or without options. Run the spec as `spec[grid, block](...)`.

    Args:
        function: The kernel. It may write to the arrays among its positional arguments.
        name: The name in messages and profilers. The default is the function's name.
        block_size: The number of threads in a block when a launch gives only `spec[grid]`.
        dtypes: The element types of the unannotated arrays to compile ahead, as for `g.map`.
    """
    options = Options(name, block_size, dtypes, callers_scope())
    return (lambda function: _spec(function, options)) if function is None else _spec(function, options)
