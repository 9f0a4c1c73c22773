"""A map's `dtype=` and `casting=`.

NumPy looks among a ufunc's loops for one that gives the dtype. A map has a loop for any types that it
compiles for, so it tries a few casts of its unannotated inputs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import (
    C64,
    NUMBER_KINDS,
    DType,
    ScalarType,
    dtype_kind,
    kind_rank,
    short_name,
    spelled_dtype,
)
from gompute_py.device.host_arrays import CASTING_RULES, can_cast, check_cast
from gompute_py.dispatch.binding import Arguments
from gompute_py.dispatch.operation import Operation
from gompute_py.plan.values import examine, peek, pin, pin_equal


def read_dtype(name: str, options: Mapping[str, Any]) -> DType | None:
    if examine(given := options.get("dtype")) is None:
        return None
    named = pin(given) if isinstance(peek(given), type) else pin_equal(given)
    if (dtype := spelled_dtype(named)) is None or dtype_kind(dtype) not in NUMBER_KINDS:
        raise TypeError(f"{name}: dtype must be a type of number, such as g.f32, not {named!r}")
    return dtype


def read_casting(name: str, options: Mapping[str, Any]) -> str | None:
    """Return the call's rule for casts. It has none unless it gives `casting=` or `dtype=`."""
    if "casting" not in options:
        return None if examine(options.get("dtype")) is None else "same_kind"
    if not isinstance(examine(given := options["casting"]), str):
        raise TypeError(f"{name}: casting must be a string, not {peek(given)!r}")
    if (rule := pin_equal(given)) not in CASTING_RULES:
        raise ValueError(
            f"{name}: casting must be one of {', '.join(map(repr, CASTING_RULES))}, not {rule!r}"
        )
    return str(rule)


def _family(dtype: DType) -> str:
    return "i" if dtype.kind == "u" else dtype_kind(dtype)


def _candidates(open_inputs: Mapping[str, ScalarType], dtype: DType) -> Iterator[dict[str, DType]]:
    """Yield the casts to try: of every input, of those that are of the dtype's own kind, and of none."""
    if dtype.kind == "b":  # A comparison gives bools from inputs of any type.
        yield {}
    yield dict.fromkeys(open_inputs, dtype)
    alike = {_family(dtype): dtype}
    if dtype_kind(dtype) in "fc":
        alike |= {"f": np.finfo(dtype).dtype, "c": np.promote_types(dtype, C64)}
    yield {
        name: alike[_family(kind.dtype)] for name, kind in open_inputs.items() if _family(kind.dtype) in alike
    }
    yield {}


def choose_casts(operation: Operation, plain: Arguments, dtype: DType, rule: str) -> dict[str, DType]:
    """Return the dtypes to take some inputs as, so that the results are of this dtype or cast to it."""
    name, kinds = operation.name, dict(zip(plain.inputs, plain.signature.inputs, strict=True))
    declared = operation.declaration.inputs_of(len(plain.inputs))
    open_inputs = {
        key: kind
        for key, kind in kinds.items()
        if isinstance(kind, ScalarType) and kind.kind in NUMBER_KINDS and declared[key] is None
    }
    refusals: list[tuple[DType, DType, str]] = []

    def results(casts: Mapping[str, DType]) -> tuple[DType, ...]:
        """Return the dtypes that the kernel gives after these casts, or none if they are not possible."""
        for key, wanted in casts.items():
            given = plain.arrays[key].dtype if key in plain.arrays else open_inputs[key].dtype
            adapts = open_inputs[key].weak and kind_rank(given) <= kind_rank(wanted)
            if not (adapts or can_cast(given, wanted, rule)):
                refusals.append((given, wanted, f"{name}: {key}"))
                return ()
        inputs = tuple(ScalarType(casts[key]) if key in casts else kind for key, kind in kinds.items())
        signature = Signature(inputs, plain.signature.params)
        return operation.entries(signature)[0].interface.outputs if operation.compiles(signature) else ()

    tried = []
    for casts in _candidates(open_inputs, dtype):
        if set(found := results(casts)) == {dtype}:
            return casts
        tried.append((casts, found))
    for casts, found in tried:
        if found and all(_family(each) == _family(dtype) and can_cast(each, dtype, rule) for each in found):
            return casts
    for given, wanted, path in refusals[:1]:
        check_cast(given, wanted, rule, path)
    own = operation.entries(replace(plain.signature, form=""))[0].interface.outputs  # It may not compile.
    raise TypeError(
        f"{name} gives {', '.join(map(short_name, own))}, and no cast of its inputs makes it give "
        f"{short_name(dtype)}. To cast the result, pass out= with casting='unsafe'"
    )
