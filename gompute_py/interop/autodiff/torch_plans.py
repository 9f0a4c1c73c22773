"""Records a plan for an eager call that needs a gradient, so that its repeats go straight to autograd."""

from operator import getitem
from typing import Any

import torch

from gompute_py.api.specs import runner_of_spec
from gompute_py.device.tensors import is_eager, is_plain_tensor
from gompute_py.dispatch.dispatcher import CALL
from gompute_py.interop.autodiff.steps import SCALARS, Results, Step
from gompute_py.interop.autodiff.torch_rules import InMemory, has_old_batch
from gompute_py.interop.request import Request
from gompute_py.plan.trace import Trace
from gompute_py.plan.values import apply, attribute, examine, pin, pin_equal

_MAX_PLANS = 16  # A plan holds to its numbers, so one that changes in every call must not fill the cache.
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
# The public method only adds a look for `torch.func` and its tensors, which a plan's guards rule out.
_apply = super(torch.autograd.Function, InMemory).apply


def can_record(request: Request) -> bool:
    """Return whether a call is one that a plan can tell from all others by a few cheap guards."""
    return (
        request.function is request.spec
        and len(request.operation.input_names) <= request.given  # Otherwise the plan would be another call's.
        and len(runner_of_spec(request.spec).plans[CALL].plans) < _MAX_PLANS
        and is_eager(Trace())
        and all(map(_is_simple, request.arguments.values()))
        and all(
            name in request.params or type(x) in SCALARS
            for name, x in request.operation.declaration.defaults.items()
        )
    )


def _is_simple(value: Any) -> bool:
    if is_plain_tensor(value):
        return not (value.is_meta or has_old_batch(value) or _is_wrapped(value))
    # A float zero equals the zero of the other sign.
    return (
        type(value) in SCALARS and value == value and not (isinstance(value, float | complex) and value == 0)
    )


def run_and_record(request: Request, step: Step, places: list[Any], results: Results) -> Any:
    """Return the result of a call whose tensors are at these places."""

    def checked_path(trace: Trace) -> Any:
        inputs, _, params, _ = trace.arguments(request.inputs, None, request.params, None)
        values = dict(enumerate(inputs)) | params
        for value in values.values():
            if not isinstance(examine(value), torch.Tensor):
                pin_equal(value)
                continue
            for name in ("requires_grad", "dtype", "ndim", "is_meta"):
                pin(attribute(value, name))
            for test in (has_old_batch, _is_wrapped):
                pin(apply(test, value))
        pin(trace.call(torch.is_grad_enabled))
        is_eager(trace)
        trace.commit()
        arrays = trace.call(_apply, step, *(values[key] for key in places))
        return (
            apply(results.arrange, arrays) if isinstance(results.dtypes, tuple) else apply(getitem, arrays, 0)
        )

    return runner_of_spec(request.spec).plans[CALL].record(checked_path)
