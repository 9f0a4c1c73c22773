"""The rules that each kind of spec gives, and what all kinds share: binding a call, and finding its code."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from enum import Enum, auto
from inspect import Parameter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gompute_py.artifacts.artifact import Artifact
from gompute_py.artifacts.builds import Builds, Summary
from gompute_py.artifacts.lookup import BundleLookup, constructing_scopes
from gompute_py.core.declaration import Declaration, Signature
from gompute_py.core.dtypes import BOOL
from gompute_py.core.host import processor_family
from gompute_py.core.params import is_concrete
from gompute_py.core.recipes import WHERE, Cores, Recipe
from gompute_py.core.spec import Definition, Spec
from gompute_py.core.targets import Target
from gompute_py.device.reader import Reader
from gompute_py.device.views import View
from gompute_py.dispatch.binding import (
    NO_CASTS,
    Arguments,
    Casts,
    bind,
    broadcast_shape,
    check_size,
    read_input,
)
from gompute_py.dispatch.call import Call
from gompute_py.dispatch.signatures import TypedDefinition
from gompute_py.fingerprint.captures import Captures
from gompute_py.ir.program import Entry, Program
from gompute_py.plan.values import examine, pin

# Set while a reference runs, so that a spec which its function calls stays in plain Python too.
IN_REFERENCE: ContextVar[bool] = ContextVar("in_reference", default=False)
# NumPy's complaints when code that was written for arrays stores into a scalar.
_NEEDS_ARRAYS = re.compile(r"^'numpy\.\w+' object does not support item assignment|must be of ArrayType")


class Aligned(NamedTuple):
    """The arrays of a call by name, each with the same first axes. A call on a box of those runs only it."""

    shape: tuple[int, ...]
    arrays: dict[str, View]
    options: Mapping[str, Any] = {}  # those that such a call must repeat


class Split(Enum):
    """How a call can be cut into chunks."""

    NEVER = auto()  # It writes in place.
    ELEMENTS = auto()  # Each result depends on one element of each input.
    ROWS = auto()  # A chunk must hold the whole of each core axis.
    OVERLAP = auto()  # A chunk needs a `halo` of its neighbours' elements.
    COMBINE = auto()  # Each chunk gives a part, and the parts merge into the result.
    CARRY = auto()  # Each chunk resumes from the merged parts of those before it.


class Core(NamedTuple):
    """An axis that does not broadcast. A name that is an integer is its size."""

    name: str | int
    nth: int = 0  # It tells apart the axes of one array that have the same name.

    @classmethod
    def of(cls, names: Sequence[str | int]) -> list["Core"]:
        """Return the core axes of one array, given their names in a signature."""
        return [cls(name, names[:k].count(name)) for k, name in enumerate(names)]


class Kept(NamedTuple):
    """An axis of one element, which `keepdims` leaves in place of another."""

    axis: int | Core


Axis: TypeAlias = int | Core | Kept  # An integer counts among the axes that broadcast.
Key: TypeAlias = int | str  # an input's position, or an option's name


class Axes(NamedTuple):
    """How the axes of a call's arrays correspond, as `np.einsum` says it with letters."""

    inputs: dict[Key, tuple[Axis, ...]]
    results: list[tuple[Axis, ...]]  # One entry may stand for all the results.
    along: tuple[int, ...] = ()  # the axes along which chunks combine or carry
    flattens: bool = False  # whether the call first ravels its inputs, so that `results` says nothing

    @classmethod
    def broadcasting(cls, ranks: Mapping[Key, int]) -> "Axes":
        """Return those of arrays that broadcast together, and whose results have the same shape."""
        ndim = max(ranks.values(), default=0)
        return cls({key: tuple(range(ndim - n, ndim)) for key, n in ranks.items()}, [tuple(range(ndim))])

    def of_result(self, k: int) -> tuple[Axis, ...]:
        return self.results[min(k, len(self.results) - 1)]


class Halo(NamedTuple):
    depths: dict[int, int]  # how far a result looks along each axis, to either side
    wraps: bool  # whether it looks past one end of an axis to the other


class Operation(TypedDefinition):
    """Each module of `ops` has a subclass. Other code calls these rules, and never asks which one it has."""

    constructor: str  # the public function that makes it
    named = False  # whether the user chose its name. Default names may repeat in a bundle.
    split = Split.NEVER
    whole_inputs = 0  # how many of its first inputs it takes whole, and not element by element
    fusable = False  # whether it may be the last stage of `fuse`
    is_stage = False  # whether `fuse` can call the spec itself, and so may put maps after it
    tunable = True  # whether its block size is ours to choose
    options: tuple[str, ...] = ()  # the keywords that a call may give beside the function's own
    takes_records = True
    takes_chunks = True  # whether Dask can run it as its `split` says
    parent: Any = None  # the spec that has this one as a method
    skips_missing = False  # whether the user asked it to leave out the elements that are missing

    def __init__(
        self, spec: Spec, definition: Definition, block_size: int, dtypes: Iterable[Any] | None
    ) -> None:
        super().__init__(definition, dtypes)
        self.spec, self.block_size = spec, block_size
        check_size(self.name, [kind for kind in self.declaration.params.values() if is_concrete(kind)])
        self.builds = Builds(spec)
        self.scopes = constructing_scopes()
        self.bundled_as = spec, ""  # A bundle lists it under that spec's name, with this suffix.
        self.pickled: tuple[Captures, Any] | None = None  # its last pickle by value, and the captures in it

    # The rules of a call.

    def bind(self, reader: Reader, inputs: tuple[Any, ...], out: Any, params: Mapping[str, Any]) -> Arguments:
        """Return the caller's arguments as the kernel takes them."""
        return self.bind_casting(reader, inputs, params, NO_CASTS)

    def bind_casting(
        self, reader: Reader, inputs: tuple[Any, ...], params: Mapping[str, Any], casts: Casts
    ) -> Arguments:
        if self.has_dim(params):
            raise TypeError(f"{self.name}: dim= names an xarray dimension, and no input has any. Pass axis=")
        options = self.options_among(params)
        params = {name: value for name, value in params.items() if name not in options}
        arguments = bind(reader, self.name, self.declaration, inputs, params, (), casts)
        for name, view in () if self.takes_records else arguments.arrays.items():
            reader.array(view, None, f"{self.name}: {name}")
        flags = self.flags_among(arguments.inputs | arguments.params)
        if flags and not self.compiles(arguments.signature):
            arguments = bind(reader, self.name, self.declaration, inputs, params, flags, casts)
        given = examine(where := options.get("where"))
        if given is None or (isinstance(given, bool) and pin(where)):
            return arguments
        mask, _ = read_input(reader, where, BOOL, f"{self.name}: where")
        assert isinstance(mask, View)
        return replace(arguments, signature=replace(arguments.signature, form=WHERE), mask=mask)

    def options_among(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that a call gives. An input of the same name wins."""
        return {
            name: params[name] for name in self.options if name in params and name not in self.input_names
        }

    def has_dim(self, params: Mapping[str, Any]) -> bool:
        """Return whether a call gives its axes by name. The function's own `dim` wins."""
        is_own = "dim" in self.declaration.params or "dim" in self.declaration.inputs
        return "dim" in params and "axis" in self.options and not is_own

    def align(self, reader: Reader, arguments: Arguments, params: Mapping[str, Any]) -> Aligned | None:
        """Return a call's arrays, in which to search for the element that has raised, or None."""
        shape = broadcast_shape(arrays := arguments.masked_arrays, [], self.name)
        options = {name: params[name] for name in self.options_among(params).keys() & {"dtype", "casting"}}
        return Aligned(shape, {name: view.broadcast_to(shape) for name, view in arrays.items()}, options)

    def evaluate(self, inputs: Sequence[Any], params: Mapping[str, Any]) -> Any:
        """Return what the function gives for one element in plain Python."""
        token = IN_REFERENCE.set(True)
        try:
            with np.errstate(all="ignore"):
                try:
                    return self.function(*inputs, **params)
                except (TypeError, IndexError) as error:
                    if not _NEEDS_ARRAYS.search(str(error)):
                        raise
                arrays = (np.array([x]) if isinstance(x, np.generic) else x for x in inputs)
                return self.function(*arrays, **params)
        finally:
            IN_REFERENCE.reset(token)

    @abstractmethod
    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        """Check a call, whose arguments may be traced, and add its steps.

        Return None, `out`, or the result as a `View` or a `Scalar`, or as a tuple of those.
        """

    @abstractmethod
    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        """Return the result of the same call in plain Python."""

    def call_from_reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        """Return what a kernel would get from this call if a reference is running, or else NotImplemented."""
        return NotImplemented

    def index(self, owner: Any, runner: Any, key: Any) -> Any:
        """Return `owner[key]` for a spec or a handle whose calls go through this runner."""
        raise TypeError(f"{self.name} chooses its own grid, so call it without [grid, block]")

    def method(self, name: str) -> Any:
        """Return the spec that is a ufunc's method `reduce` or `accumulate`."""
        raise AttributeError(f"{self.name} is no map of elements, so it has no {name}")

    def outer_inputs(self, first: Any, second: Any) -> tuple[Any, Any]:
        """Return the inputs of the call that gives a ufunc's `outer`."""
        raise TypeError(f"{self.name} is no map of elements, so it has no outer")

    def fused_recipe(self, first: Declaration | None, last: Declaration | None) -> Recipe:
        """Return the recipe of a fused spec, given those of any maps that come first and last in it."""
        return self.recipe

    def describe(self) -> tuple[str, list[Parameter]]:
        """Return the docstring and the parameters that a spec shows if its function is the library's own."""
        return "Gives its input as it is.", [Parameter("x", Parameter.POSITIONAL_ONLY)]

    # The rules that adapters follow, to keep labels and to work a chunk at a time.

    @property
    def cores(self) -> Cores | None:
        """The core axes of its inputs and results, if it takes rows."""
        return None

    def find_axes(self, ranks: Mapping[Key, int], params: Mapping[str, Any]) -> Axes:
        """Return the axes of a call whose arrays have these ranks, or raise if its options are bad."""
        return Axes.broadcasting(ranks)

    def result_dtypes(self, signature: Signature, empty: bool) -> Any:
        """Return the result's dtype, or a tuple of them of the result's class.

        Raise if it has no result when the axes that it works along are `empty`.
        """
        result = self.entries(signature)[-1].interface
        return tuple(result.outputs) if result.returns_tuple else result.outputs[0]

    def delivered_dtypes(self, signature: Signature, empty: bool, params: Mapping[str, Any]) -> Any:
        """Return `result_dtypes` after any cast that a call's options ask for."""
        return self.result_dtypes(signature, empty)

    def fewest_elements(self, params: Mapping[str, Any]) -> int:
        """Return how many elements a result must combine to have a value."""
        return 0

    def halo(self, signature: Signature, ndim: int, params: Mapping[str, Any]) -> Halo:
        """Return what a chunk needs of the chunks around it."""
        return Halo({}, False)

    @property
    def is_traceable(self) -> bool:
        """Whether torch and JAX can record a call. If so, the operation is an `ops.derived.Derivable`."""
        return False

    @property
    def is_differentiable(self) -> bool:
        """Whether its results are those of its function, or their sums or means, and so have a derivative."""
        return False

    # Code.

    def snapshot(self) -> Captures:
        """Return the values that the kernel reads from outside itself, which its first use fixes."""
        return self.builds.captures()

    def program(self, signature: Signature) -> Program:
        """Return the kernel's IR. This imports numba, which `entries` and `artifact` avoid where they can."""
        return self.builds.program(signature)

    def artifact(self, signature: Signature, target: Target) -> Artifact:
        return self.builds.artifact(signature, target)

    def entries(self, signature: Signature) -> tuple[Entry, ...]:
        """Return what a call of this signature takes and gives, with no need of a device."""
        return self.summary(signature).entries

    def summary(self, signature: Signature) -> Summary:
        if not self.builds.knows(signature):
            self.find_bundle().variant(signature)
        return self.builds.summary(signature)

    def find_bundle(self) -> BundleLookup:
        """Look at the module's bundle anew, as each handle does."""
        self.snapshot()
        return BundleLookup(*self.bundled_as, self.scopes, self.builds, self.declared_signatures())

    def check_and_find_bundle(self) -> BundleLookup:
        """Refuse the platform or the function before any backend is tried, since neither is its fault."""
        processor_family()
        for signature in self.declared_signatures():
            self.settle(signature)
        lookup = self.find_bundle()
        for signature in self.declared_signatures():
            self.builds.summary(signature)
        return lookup


class CombiningOperation(Operation):
    """An operation that combines elements along some axes, and can take those a chunk at a time.

    A `runner` is the `Runner` of a handle. The parts of successive chunks merge in any grouping.
    """

    fusable = True
    split = Split.COMBINE

    @property
    def needs_position(self) -> bool:
        """Whether a chunk's part depends on where the chunk is, and so must go through `place`."""
        return False

    @abstractmethod
    def reduce_chunk(self, runner: Any, inputs: tuple[Any, ...], params: dict[str, Any]) -> Any:
        """Return one chunk's part of the result, in host memory."""

    def place(self, part: Any, box: Sequence[range], extents: Sequence[int]) -> Any:
        """Return the part of a chunk that is this box of the axes that it works along."""
        return part

    @abstractmethod
    def merge(self, runner: Any, signature: Signature, parts: Sequence[Any], finish: bool) -> Any:
        """Return one part for several or, to `finish`, the result as a plain tuple or a single value.

        That result has no axes of the kind `Kept`.
        """


class CarryingOperation(CombiningOperation):
    """An operation whose result for each element combines all those up to it along one axis."""

    split = Split.CARRY

    @abstractmethod
    def resume(
        self, runner: Any, signature: Signature, before: Any, inputs: tuple[Any, ...], params: dict[str, Any]
    ) -> Any:
        """Return a chunk's result, given the part of all the chunks before it, or None if there are none."""
