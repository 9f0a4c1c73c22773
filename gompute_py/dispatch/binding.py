"""Matches a call's arguments to a spec's declaration."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from gompute_py.core.declaration import Declaration, Signature
from gompute_py.core.dtypes import TIME_KINDS, Array, DType, ScalarType, kind_rank, type_of_number
from gompute_py.core.numbers import cast_array
from gompute_py.core.overrides import check_plain_arithmetic
from gompute_py.core.params import MAX_PARAMETER_BYTES, ConstantType, ParamType, byte_size, is_constant
from gompute_py.core.tables import Index
from gompute_py.device.host_arrays import cast_safely
from gompute_py.device.parameters import Leaf, number_fields
from gompute_py.device.reader import Reader
from gompute_py.device.views import View
from gompute_py.dispatch.params import constant_type, flatten, unflatten, with_numpy_time
from gompute_py.ir.layout import can_count
from gompute_py.ir.program import Interface
from gompute_py.plan.values import Int, any_of, attribute, examine, pin, read_integer, select, unpack, watch


class Casts(NamedTuple):
    """The casts that a call asks for: dtypes for some inputs by name, and the `casting` that allows them."""

    dtypes: Mapping[str, DType]
    rule: str | None = None


NO_CASTS = Casts({})


@dataclass(frozen=True, slots=True)
class Arguments:
    """A call's arguments as its kernel takes them. An input that is a Python number may be a leaf."""

    signature: Signature
    arrays: dict[str, View]
    leaves: list[Leaf]
    inputs: dict[str, Any]  # each input as the caller gave it, or its default
    params: dict[str, Any]  # and each parameter
    first_leaves: dict[str, int]  # where each parameter's leaves start
    mask: View | None = None  # the call's `where=`

    @property
    def masked_arrays(self) -> dict[str, View]:
        """The arrays, and then any mask under the name of its keyword."""
        return self.arrays if self.mask is None else self.arrays | {"where": self.mask}

    def operands(self, interface: Interface) -> list[View]:
        """Return the arrays as a kernel takes them. A record gives the columns that the kernel reads."""
        columns = [column for view in self.arrays.values() for column in view.columns()]
        return columns if interface.columns is None else [columns[k] for k in interface.columns]

    def rebuild_params(self, leaves: Sequence[Leaf], table: Callable[[Leaf], Any]) -> dict[str, Any]:
        """Return the parameters as plain Python should get them. `table` gives a leaf's array."""
        return {
            name: unflatten(kind, value, iter(leaves[self.first_leaves[name] :]), table)
            for (name, value), kind in zip(self.params.items(), self.signature.params, strict=True)
        }


def bind(
    reader: Reader,
    kernel: str,
    declared: Declaration,
    inputs: tuple[Any, ...],
    params: Mapping[str, Any],
    fixed: Container[str] = (),
    casts: Casts = NO_CASTS,
) -> Arguments:
    """Check the number, the names and the types of a call's arguments. Those in `fixed` become constants."""
    dtypes = declared.inputs_of(len(inputs)) | dict(casts.dtypes)
    values = dict(zip(dtypes, inputs, strict=False)) | dict(params)
    check_names(kernel, declared, len(inputs), params)
    for name, default in declared.defaults.items():
        if name not in values:  # A default that is no plain value may have changed by the next call.
            is_plain = type_of_number(default) or is_constant(default)
            values[name] = default if is_plain else reader.trace.variable(default)

    arrays, leaves = {}, []
    input_types: list[ScalarType | ConstantType] = []
    for name, dtype in dtypes.items():
        given = examine(values[name])
        # An annotation allows the function's own default, as in `limit: float = None`.
        is_allowed = dtype is None or given is declared.defaults.get(name, ...)
        if name in fixed or (is_constant(given) and is_allowed):
            input_types.append(constant_type(values[name]))
            continue
        operand, kind = read_input(reader, values[name], dtype, f"{kernel}: {name}", casts.rule)
        input_types.append(kind)
        if isinstance(operand, Leaf):
            leaves.append(operand)
        else:
            arrays[name] = operand
    first_leaves = {}
    param_types: list[ParamType] = []
    for name, annotation in declared.params.items():
        first_leaves[name], given = len(leaves), examine(values[name])
        if name in fixed or (is_constant(given) and given is declared.defaults.get(name, ...)):
            param_types.append(constant_type(values[name]))
        else:
            param_types.append(flatten(reader, annotation, values[name], f"{kernel}: {name}", leaves))
    check_size(kernel, param_types)
    signature = Signature(tuple(input_types), tuple(param_types))
    given_inputs, given_params = ({name: values[name] for name in side} for side in (dtypes, declared.params))
    return Arguments(signature, arrays, leaves, given_inputs, given_params, first_leaves)


def check_names(kernel: str, declared: Declaration, count: int, params: Mapping[str, Any]) -> None:
    """Raise TypeError unless the inputs, the parameters and the defaults are exactly the arguments."""
    names = list(declared.inputs)
    by_name = names[max(count, declared.unnamed) :]
    if unknown := [name for name in params if name not in declared.params and name not in by_name]:
        if unknown[0] in names[:count]:
            raise TypeError(f"{kernel} got the input {unknown[0]} both by position and by name")
        if unknown[0] in names:
            raise TypeError(f"{kernel}: {unknown[0]} is an input, so pass it by position")
        if unknown[0] == "stream":
            raise TypeError(f"{kernel}: this call waits for its result. Only kernel.launch takes stream=")
        known = f"Its parameters are: {', '.join(declared.params)}" if declared.params else "It has none"
        inputs = f". Its other inputs are: {', '.join(by_name)}" if by_name else ""
        raise TypeError(f"{kernel} has no parameter {unknown[0]!r}. {known}{inputs}")
    absent = [name for name in names[count:] if name not in params and name not in declared.defaults]
    if absent or (count > len(names) and declared.rest is None):
        wanted = f"{len(names)} input{'s' * (len(names) != 1)} ({', '.join(names)})"
        hint = f". Pass {absent[0]} too" if absent else ". Parameters and out= go by keyword"
        got = count + sum(name in params for name in names)
        raise TypeError(f"{kernel} takes {wanted}, and got {got}{hint}")
    if missing := [name for name in declared.params if name not in params and name not in declared.defaults]:
        raise TypeError(f"{kernel} is missing the parameter {missing[0]!r}. Pass it as {missing[0]}=...")


def read_input(
    reader: Reader, value: Any, declared: DType | None, path: str, casting: str | None = None
) -> tuple[View | Leaf, ScalarType]:
    """Return an input and the type that the kernel takes it as.

    A Python number with no annotation is a leaf.
    """
    given = examine(value := with_numpy_time(value, path))
    if kind := type_of_number(given):
        if declared is None:
            check_plain_arithmetic(given, path)
        if kind.weak and declared is None:
            return Leaf(path, value, kind), kind
        if declared is None or kind.is_time != (declared.kind in TIME_KINDS) or declared.names:
            stored = dtype = cast_safely(kind.dtype, declared, path)
        elif kind.is_time or (
            kind.weak and (casting is None or kind_rank(kind.dtype) <= kind_rank(declared))
        ):
            stored = dtype = declared  # The value itself must fit.
        else:
            dtype = cast_safely(kind.dtype, declared, path, casting)
            stored = dtype if casting is None else kind.dtype
        fields = number_fields(Leaf(path, value, ScalarType(stored)), stored)
        return View.dense(reader.trace.pack(fields), (), stored), ScalarType(dtype)
    if isinstance(given, Index):
        own, (length,) = pin(attribute(value, "dtype")), unpack(attribute(value, "shape"))
        dtype = cast_safely(own, declared, path, casting)
        # An f32 index has been rounded, which counting in a wider type would undo.
        counted = dtype if can_count(dtype) and own.kind != "f" and np.can_cast(own, dtype) else own
        return View.index((watch(read_integer(length)),), counted), ScalarType(dtype)
    view = reader.array(value, None if casting == "unsafe" else declared, path, records=True)
    return view, ScalarType(cast_safely(view.dtype, declared, path, casting))


def in_python(view: View, dtype: DType) -> Array:
    """Return a copy of an input, whose elements are what plain Python should get for the kernel's dtype."""
    array: Array = view.array()
    return np.array(array.view(np.recarray)) if dtype.names else cast_array(array, dtype)


def check_size(kernel: str, params: list[ParamType]) -> None:
    if (size := sum(map(byte_size, params))) > MAX_PARAMETER_BYTES:
        raise ValueError(f"{kernel}: the parameters take {size} bytes, and at most {MAX_PARAMETER_BYTES} fit")


def broadcast_shape(inputs: Mapping[str, Any], outputs: Sequence[Any], kernel: str) -> tuple[Int, ...]:
    """Return the shape of a call on arrays that have a `shape`.

    The outputs' may be larger than the inputs'.
    """
    shape: tuple[Int, ...] = ()
    # np.broadcast_shapes stops at 32 axes, and arrays at 64.
    for extents in zip_longest(*(array.shape[::-1] for array in inputs.values()), fillvalue=1):
        common = extents[0]
        for extent in extents[1:]:
            common = select(extent == 1, common, extent)
        if not broadcasts_to(extents, (common,) * len(extents)):
            shapes = ", ".join(f"{name} is {array.shape}" for name, array in inputs.items())
            raise ValueError(f"{kernel}: the shapes do not broadcast: {shapes}")
        shape = common, *shape
    for output in outputs:
        if len(shape) > len(output.shape) or not broadcasts_to(shape, output.shape):
            raise ValueError(f"{kernel}: out has shape {output.shape}, and the result has shape {shape}")
        if output.shape != outputs[0].shape:
            raise ValueError(f"{kernel}: the arrays in out have shapes {outputs[0].shape} and {output.shape}")
    return tuple(outputs[0].shape) if outputs else shape


def broadcasts_to(shape: Sequence[Int], wanted: Sequence[Int]) -> bool:
    pairs = zip_longest(shape[::-1], wanted[::-1], fillvalue=1)
    return not any_of((extent != other) & (extent != 1) for extent, other in pairs)
