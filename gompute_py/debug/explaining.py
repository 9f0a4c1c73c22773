"""`explain`: everything that keeps a function from being a kernel."""

from collections.abc import Callable
from typing import Any

from gompute_py.api.specs import KernelSpec, Options, callers_scope
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import F64, WEAK_FLOAT, ScalarType
from gompute_py.core.params import ParamType, is_concrete
from gompute_py.core.records import input_type_named
from gompute_py.core.spec import definition_of
from gompute_py.dispatch.operation import Operation
from gompute_py.ops.map import Map


def explain(function: Callable[..., Any], /, *dtypes: Any) -> str:
    """Return a text that lists everything that keeps a function from compiling, each with its line and a fix.

    Args:
        function: A plain function or a spec.
        *dtypes: The types of the unannotated inputs in order, or one type for all of those that have no
            default. If none is given, the type is f64. Any other input takes its default value. A parameter
            with no annotation and no default counts as a Python float.
    """
    try:
        options = Options(None, 256, None, callers_scope())
        spec = function if isinstance(function, KernelSpec) else KernelSpec(Map, function, options)
    except TypeError as error:
        return _report(getattr(function, "__name__", "the function"), [f"{error}."])
    operation = definition_of(spec)
    signature = (
        _signature(operation, dtypes) if operation.has_elements else operation.choose_signature(dtypes)
    )
    return _report(spec.__name__, operation.builds.obstacles(signature))


def _signature(operation: Operation, dtypes: tuple[Any, ...]) -> Signature:
    declared = operation.declaration
    given = [input_type_named(dtype) for dtype in dtypes] or [F64]
    generic = operation.generic
    required = [name for name in generic if name not in declared.defaults]
    given *= max(len(required), 1) if len(given) == 1 else 1
    if len(given) < len(required) or (len(dtypes) > len(generic) and not declared.rest):
        raise TypeError(
            f"{operation.name} needs one dtype, or one each for {', '.join(generic) or 'no input'}, "
            f"not {len(dtypes)}"
        )
    chosen = dict(zip(generic, given, strict=False))
    plain = operation.signature([chosen.get(name, F64) for name in generic])
    defaulted = operation.with_defaults(plain)
    inputs = [
        own if name in chosen else default
        for name, own, default in zip(declared.inputs, plain.inputs, defaulted.inputs, strict=True)
    ]
    inputs += map(ScalarType, given[len(generic) :] if declared.rest else ())
    params: list[ParamType] = [kind if is_concrete(kind) else WEAK_FLOAT for kind in defaulted.params]
    signature = Signature(tuple(inputs), tuple(params))
    return operation.settle(signature) if chosen.keys() <= set(required) else signature


def _report(name: str, obstacles: list[str]) -> str:
    if not obstacles:
        return f"{name} has no obstacles, and compiles as it is."
    heading = f"{name} has {len(obstacles)} obstacle{'s' * (len(obstacles) > 1)}."
    return "\n\n".join([heading, *obstacles])
