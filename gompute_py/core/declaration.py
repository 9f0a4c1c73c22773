"""Reads what a kernel function's signature and annotations declare."""

import inspect
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, SimpleNamespace
from typing import Any, TypeGuard

import numpy as np
import numpy.typing as npt

from gompute_py.core.dtypes import SUPPORTED_NAMES, DType, ScalarType, is_generic, named_type, unaliased
from gompute_py.core.params import ConstantType, ParamType, declared_type
from gompute_py.core.records import columns_of, input_type_named
from gompute_py.core.tables import Array
from gompute_py.core.tags import tagged

RESERVED_NAMES = frozenset(
    (
        "out",
        "where",
        "axis",
        "keepdims",
        "dtype",
        "casting",
        "order",
        "initial",
        "device",
        "stream",
        "block_size",
    )
)


# What a string annotation means by the usual names, which a module may import only for type checkers.
_ARRAYS = dict.fromkeys(("Series", "DataFrame", "DataArray", "Dataset", "Tensor", "Array"), np.ndarray)
_FOR_CHECKERS = {
    **{name: getattr(typing, name) for name in ("Any", "Literal", "Optional", "Union")},
    **{"np": np, "numpy": np, "npt": npt, "ArrayLike": npt.ArrayLike, "NDArray": npt.NDArray},
    **dict.fromkeys(("pd", "pandas", "xr", "xarray", "torch", "jax", "da"), SimpleNamespace(**_ARRAYS)),
    **{name: cls for name, cls in _ARRAYS.items() if name != "Array"},
}


@tagged("Signature", "inputs", "params")
@dataclass(frozen=True)
class Signature:
    """The types that one compiled kernel takes. A weak input is a Python number, not an array.

    An operation that needs several kernels for the same types tells them apart by their `form`.
    """

    inputs: tuple[ScalarType | ConstantType, ...]
    params: tuple[ParamType, ...]
    form: str = ""

    @property
    def array_dtypes(self) -> list[DType]:
        return [kind.dtype for kind in self.inputs if is_array_input(kind)]

    @property
    def column_dtypes(self) -> list[DType]:
        """The dtypes of the arrays, with each record's columns in its place."""
        return [column.dtype for dtype in self.array_dtypes for column in columns_of(dtype)]


def is_array_input(kind: ScalarType | ConstantType) -> TypeGuard[ScalarType]:
    return isinstance(kind, ScalarType) and not kind.weak


@dataclass(frozen=True)
class Declaration:
    """The inputs, parameters, defaults and result types that a kernel function declares."""

    inputs: dict[str, DType | None]  # a generic input has None
    params: dict[str, ParamType]
    defaults: dict[str, Any]
    returns: DType | tuple[DType | None, ...] | None
    rest: tuple[str, DType | None] | None = None  # the name and the dtype of `*args`
    unnamed: int = 0  # how many of the first inputs can only be passed by position

    def with_casts(self, casts: Sequence[DType | None]) -> "Declaration":
        """Return it with these dtypes, if there are any, for its inputs and then for its result."""
        if not casts:
            return self
        inputs = {
            name: dtype for name, dtype in zip(self.inputs, casts[:-1], strict=False) if dtype is not None
        }
        returns = self.returns if casts[-1] is None else casts[-1]
        return replace(self, inputs=self.inputs | inputs, returns=returns)

    def inputs_of(self, count: int) -> dict[str, DType | None]:
        """Return the inputs of a call that passes so many by position."""
        if self.rest is None:
            return self.inputs
        return self.inputs | {f"{self.rest[0]}[{k}]": self.rest[1] for k in range(count - len(self.inputs))}


def read_signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Return `inspect.signature`, even if an annotation names something that only type checkers import."""
    if sys.version_info >= (3, 14):  # It evaluates annotations when they are read.
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def call_signature(function: Any) -> inspect.Signature:
    """Return a function's signature. A wrapper has the one that it wraps, but with its own defaults."""
    signature = read_signature(function)
    if not hasattr(function, "__wrapped__") or hasattr(function, "__signature__"):
        return signature
    own = read_signature(function, follow_wrapped=False).parameters
    positional = [p for p in own.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    parameters = []
    for k, parameter in enumerate(call_signature(function.__wrapped__).parameters.values()):
        by_position = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and k < len(positional)
        outer = positional[k] if by_position else own.get(parameter.name)
        overrides = outer is not None and outer.default is not outer.empty
        parameters.append(parameter.replace(default=outer.default) if outer and overrides else parameter)
    return inspect.Signature(
        parameters, return_annotation=signature.return_annotation, __validate_parameters__=False
    )


def declare(
    function: FunctionType, name: str, scope: Mapping[str, Any], *, raw: bool = False, rows: bool = False
) -> Declaration:
    """Return a function's declaration. String annotations are looked up in `scope`, then in its globals.

    A `raw` kernel takes no elements, so its positional arguments are its first parameters. A kernel that
    takes `rows` may annotate its inputs and results as arrays.
    """
    original = inspect.unwrap(function)

    def resolve(annotation: Any, path: str) -> Any:
        if annotation is inspect.Signature.empty:
            return Any
        holder = type("Holder", (), {"__annotations__": {"it": annotation}})
        try:
            names = _FOR_CHECKERS | getattr(original, "__globals__", {})
            return typing.get_type_hints(holder, names, dict(scope))["it"]
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise TypeError(f"the annotation {annotation!r} of {path} cannot be read: {error}") from None

    def element_dtype(annotation: Any, path: str) -> DType | None:
        if rows and Array in (annotation, typing.get_origin(annotation)):
            annotation = next(iter(typing.get_args(annotation)), Any)
        return _element_dtype(annotation, path)

    signature = call_signature(function)
    inputs: dict[str, DType | None] = {}
    params: dict[str, ParamType] = {}
    rest = None
    for argument in signature.parameters.values():
        path = f"{name}: {argument.name}"
        by_position = argument.kind is not argument.KEYWORD_ONLY
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            if raw:
                raise TypeError(f"{name} takes {argument}, and a raw kernel must name each of its arguments")
            if argument.kind is argument.VAR_POSITIONAL:
                rest = argument.name, element_dtype(resolve(argument.annotation, path), path)
        elif by_position and not raw:
            inputs[argument.name] = element_dtype(resolve(argument.annotation, path), path)
        elif argument.name in (("stream",) if by_position else RESERVED_NAMES):
            raise TypeError(f"{path} is a reserved name. Give the parameter another")
        else:
            params[argument.name] = declared_type(resolve(argument.annotation, path), path)

    path = f"{name}: the result"
    result = resolve(signature.return_annotation, path)
    returns: DType | tuple[DType | None, ...] | None
    if raw:
        if result not in (Any, type(None)):
            raise TypeError(f"{path} is annotated, and a raw kernel returns nothing. Store it in an array")
        returns = None
    elif typing.get_origin(result) is tuple or isinstance(result, tuple):
        items = result if isinstance(result, tuple) else typing.get_args(result)
        returns = None if ... in items else tuple(element_dtype(item, path) for item in items) or None
    elif isinstance(result, type) and issubclass(result, tuple):
        returns = tuple(element_dtype(item, path) for item in typing.get_type_hints(result).values()) or None
    else:
        returns = element_dtype(result, path)
    if any(
        dtype is not None and dtype.names for dtype in (returns if isinstance(returns, tuple) else [returns])
    ):
        raise TypeError(f"{path} is annotated as a record, which a kernel cannot give. Return a tuple")
    defaults = {a.name: a.default for a in signature.parameters.values() if a.default is not a.empty}
    unnamed = sum(a.kind is a.POSITIONAL_ONLY for a in signature.parameters.values())
    return Declaration(inputs, params, defaults, returns, rest, unnamed)


def _element_dtype(annotation: Any, path: str) -> DType | None:
    """Return the dtype that an input's or a result's annotation names, or None if it is generic."""
    annotation = unaliased(annotation)
    if typing.get_origin(annotation) is np.ndarray and (dtypes := typing.get_args(annotation)[1:]):
        scalar = named_type(next(iter(typing.get_args(dtypes[0])), None))  # as in NDArray[np.float32]
        return scalar.dtype if scalar else None
    if isinstance(annotation, np.dtype) and annotation.names:
        return input_type_named(annotation)
    if is_generic(annotation):
        return None
    if scalar := named_type(annotation):
        return scalar.dtype
    shown = annotation.__name__ if isinstance(annotation, type) else annotation
    raise TypeError(f"{path} is annotated {shown}. It is one element, so use one of: {SUPPORTED_NAMES}")
