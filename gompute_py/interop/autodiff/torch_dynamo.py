"""Lets `torch.compile` put a call of a map or a reduction into its graph, with no break.

Dynamo traces the functions below in place of a spec's or a handle's `__call__`. It leaves `_in_graph` to the
next stage of the compiler, which runs it on fake tensors, as if it were eager code.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch

from gompute_py.api.kernels import Handle, runner_of
from gompute_py.api.specs import KernelSpec
from gompute_py.core.spec import definition_of

_SPECS: WeakValueDictionary[int, KernelSpec] = WeakValueDictionary()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_traceable(owner: Any) -> bool:
    spec = runner_of(owner).opening.spec if isinstance(owner, Handle) else owner
    _SPECS[id(owner)] = spec
    # A graph would keep a default that is an array as it is now, or take a tensor for a fake one.
    operation = definition_of(spec)
    return bool(operation.is_traceable and _is_plain(tuple(operation.declaration.defaults.values())))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(number: int, inputs: tuple[Any, ...], params: dict[str, Any]) -> Any:
    return _SPECS[number](*inputs, **params)


@torch.compiler.disable(reason="A graph takes only maps and reductions of tensors and numbers, with no out=.")  # type: ignore[untyped-decorator]
def _outside_graph(owner: Any, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
    return owner(*inputs, out=out, **params)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_plain(item) for item in value)
    return value is None or type(value) in (bool, int, float, str)


def _traced(self: Any, /, *inputs: Any, out: Any = None, **params: Any) -> Any:
    values = [*inputs, *params.values()]
    others = [value for value in values if not isinstance(value, torch.Tensor)]
    if out is None and len(others) < len(values) and _is_plain(tuple(others)) and _is_traceable(self):
        return _in_graph(id(self), inputs, params)  # `id` makes the graph's guard on the object
    return _outside_graph(self, inputs, out, params)


def register() -> None:
    descriptor, dynamo = vars(KernelSpec)["__call__"], torch._dynamo
    substitute = torch.compiler.substitute_in_graph(descriptor.__wrapped__, skip_signature_check=True)(
        _traced
    )
    # That public way reaches neither a descriptor, as a spec's `__call__` is, nor a plain method.
    vars(Handle.__call__).update(_torchdynamo_inline=_traced, _torchdynamo_disable=False)
    dynamo.variables.PolyfilledFunctionVariable._get_polyfill_handlers()[descriptor] = substitute
    dynamo.trace_rules._polyfilled_function_ids.add(id(descriptor))
