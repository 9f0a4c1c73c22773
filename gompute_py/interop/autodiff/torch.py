"""Takes over the calls on tensors that torch must know about. A call on plain tensors needs no adapter.

The modules that record a call need a recent torch and register an operator, so a plain call imports none.
"""

from typing import Any

import torch

from gompute_py.core.recipes import as_tuple
from gompute_py.device.tensors import is_tensor
from gompute_py.interop.autodiff.calls import has_number_params, make_step
from gompute_py.interop.autodiff.steps import no_derivative
from gompute_py.interop.autodiff.torch_modes import DETACH, is_differentiated, is_traced, is_transformed
from gompute_py.interop.request import Request, each


def _detached(value: Any) -> Any:
    return value.detach() if is_tensor(value) else value


def call(request: Request) -> Any:
    if torch._C._is_tracing():
        return NotImplemented  # The ordinary checks refuse `torch.jit.trace`, which cannot hold the operator.
    values = request.arguments
    given = *(request.operation.declaration.defaults | values).values(), *as_tuple(request.out)
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    needs_gradient = not is_transformed() and is_differentiated(tensors)
    is_recorded = needs_gradient or is_transformed() or is_traced(tensors)
    is_returned = request.out is None and request.method is None

    if is_returned and request.operation.is_traceable:
        if is_recorded or _has_parameters(request, tensors):
            return _call_as_step(request, needs_gradient)
    elif needs_gradient and not request.operation.is_differentiable:
        raise no_derivative(request.spec, DETACH)
    elif needs_gradient and request.method != "reference":
        raise TypeError(
            f"{request.name}: a tensor requires grad, and autograd cannot follow a write in place. "
            "Use the result of a plain call, or write under torch.no_grad()"
        )
    if is_recorded:
        return NotImplemented  # The ordinary checks refuse each tensor that would lose something.
    return _call_without_gradients(request, values, tensors)


def _call_as_step(request: Request, needs_gradient: bool) -> Any:
    from gompute_py.interop.autodiff.torch_plans import can_record, run_and_record
    from gompute_py.interop.autodiff.torch_rules import TORCH

    step, given = make_step(request, torch.Tensor)
    results = step.results(TORCH, tensors := list(given.values()))
    if needs_gradient and can_record(request):
        return run_and_record(request, step, list(given), results)
    return results.arrange(TORCH.apply(step, tensors))


def _has_parameters(request: Request, tensors: list[Any]) -> bool:
    """Return whether a call that records no gradient still has a model's parameters among its arguments."""
    return any(each.requires_grad for each in tensors) or has_number_params(request, torch.Tensor)


def _call_without_gradients(request: Request, values: dict[Any, Any], tensors: list[Any]) -> Any:
    """Run a call under `torch.no_grad`, where even a leaf may be written to, as an optimiser does."""
    if not _has_parameters(request, tensors):
        return NotImplemented
    from gompute_py.interop.autodiff.torch_runs import AT_ONCE

    values = {key: _detached(value) for key, value in values.items()}
    for name in request.operation.declaration.params.keys() & values.keys():
        if is_tensor(value := values[name]) and not value.shape:
            values[name] = AT_ONCE.dtype_of(value).type(value.item())
    plain = request.replaced(values)
    result = request.function(*plain.inputs, out=each(request.out, _detached), **plain.params)
    return result if request.out is None or result is None else request.out
