"""A derived spec's call of its source, which leaves the cues that `ir.differentiation` follows."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from gompute_py.core.derived import Rule
from gompute_py.core.dtypes import DType
from gompute_py.core.spec import Spec, definition_of
from gompute_py.frontend import ufuncs
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import convert
from gompute_py.frontend.inner_specs import bind_spec, cast_inputs
from gompute_py.frontend.rows.kernels import call_kernel
from gompute_py.frontend.values import (
    Refusal,
    Scalar,
    Struct,
    Undefined,
    Value,
    describe,
    is_tuple,
    items_of,
    number_type,
    strong,
)
from gompute_py.ir.cues import Seed, Tangent, tangent_type
from gompute_py.ir.program import Node, Op


def call_derived(
    b: Builder,
    spec: Spec,
    rule: str,
    targets: Struct,
    weights: Struct,
    divisor: Value,
    /,
    *args: Value,
    **keywords: Value,
) -> Value:
    """Build `core.derived.derived_result`."""
    given, params = bind_spec(b, spec, args, keywords)
    values: dict[Any, Value] = dict(enumerate(cast_inputs(b, spec, given))) | params

    def build() -> Value:
        inputs = [values[k] for k in range(len(given))]
        with b.inside(spec):
            return call_kernel(b, definition_of(spec), inputs, {name: values[name] for name in params})

    if rule == Rule.VALUE:
        return build()
    b.derivatives = call = b.derivatives + 1
    for direction, target in enumerate(targets.items):
        if target not in values:
            raise Refusal(f"the call has no input {target} to differentiate for. Pass more inputs.")
        name = target if isinstance(target, str) else given[target][0]
        values[target] = b.cue(Seed(call, direction), _real(b, name, values[target]))
    outer, b.is_differentiating = b.is_differentiating, True
    try:
        result = build()
    finally:
        b.is_differentiating = outer

    dtypes = [values[target].type.dtype for target in targets.items]
    made = _apply(b, Rule(rule), call, items_of(result), dtypes, [(w, divisor) for w in weights.items])
    return Struct(tuple, tuple(made)) if len(made) > 1 or is_tuple(result) else made[0]


def _real(b: Builder, name: str, value: Value) -> Scalar:
    """Return an argument to differentiate for, in registers. A Python float stays weak."""
    if (kind := number_type(value)) is None or kind.kind != "f":
        fix = "Pass a float" if kind and kind.kind in "biu" else "Differentiate for a real number"
        raise Undefined(f"there is no derivative for {name}, which is {describe(value)}. {fix}.")
    return Scalar(kind, convert(b, value, kind.dtype).parts)


def _apply(
    b: Builder,
    rule: Rule,
    call: int,
    results: Sequence[Scalar],
    dtypes: list[DType],
    weights: Sequence[tuple[Value, Value]],
) -> list[Scalar]:
    """Return what a rule makes of the results. `dtypes` are the targets', and a weight is a quotient."""
    is_weighted, directions = rule in (Rule.PULLBACK, Rule.PUSHFORWARD), range(len(dtypes))
    for result in results:
        if result.type.kind == "c" or (result.type.kind != "f" and not is_weighted):
            raise Undefined(f"a result of type {result.type} has no derivative. Return only real floats.")
    # A mean of integers is a float to its caller, who so has a weight for it.
    floats = [y if y.type.kind == "f" else b.number(np.float32(0)) for y in results]

    def term(result: Scalar, direction: int, weight: tuple[Value, Value] = (1, 1)) -> Scalar:
        dtype = tangent_type(result.node.dtype)
        factor, divisor = (convert(b, part, dtype).node for part in weight)
        # The divisor's reciprocal is the same for all elements, and so costs nothing.
        if divisor.op is not Op.CONSTANT:
            factor = b.op(Op.MUL, factor, b.op(Op.DIV, 1, divisor))
        operands = result.node, factor
        return strong(b.append(Node(Op.CUE, dtype, operands, Tangent(call, direction))))

    def total(terms: list[Scalar], dtype: DType) -> Scalar:
        return convert(b, reduce(partial(ufuncs.apply, b, np.add), terms), dtype)

    if rule is Rule.PULLBACK:
        pairs = list(zip(floats, weights, strict=True))
        return [total([term(y, k, weight) for y, weight in pairs], dtypes[k]) for k in directions]
    if rule is Rule.PUSHFORWARD:
        return [total([term(y, k, weights[k]) for k in directions], y.type.dtype) for y in floats]
    # A value may come back to this call in a loop, and must not bring a derivative with it.
    kept = [b.cue(Seed(call), y) for y in floats if rule is Rule.VALUE_AND_GRAD]
    return kept + [total([term(y, k)], y.type.dtype) for y in floats for k in directions]
