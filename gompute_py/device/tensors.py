"""What torch keeps beside a tensor's memory: gradients, tangents, tracers and a count of its writes.

A kernel works on the memory behind torch's back, so it must refuse a tensor whose other parts would be
lost, and tell torch of each write.
"""

import sys
from operator import attrgetter
from typing import Any

from gompute_py.plan.trace import Trace
from gompute_py.plan.values import apply, attribute, examine, peek, pin

# Each of these functions of `torch._C` gives 0 or False unless a tracer or a transform may be at work.
_MODE_QUERIES = attrgetter(
    "_is_torch_function_mode_enabled",
    "_len_torch_dispatch_stack",
    "_is_tracing",
    "_are_functorch_transforms_active",
)


def _torch() -> Any:
    return sys.modules.get("torch")


def is_tensor(value: Any) -> bool:
    """Return whether a value is a torch tensor. This never imports torch."""
    return isinstance(value, getattr(_torch(), "Tensor", ()))


def is_plain_tensor(value: Any) -> bool:
    """Return whether a value is a torch tensor of a class that changes none of torch's behaviour."""
    return is_tensor(value) and type(value) in (_torch().Tensor, _torch().nn.Parameter)


def is_eager(trace: Trace) -> bool:
    """Return whether torch is now running no tracer, transform or forward-mode pass. A plan holds to that."""
    modes = [pin(trace.call(query)) for query in _MODE_QUERIES(_torch()._C)]
    dual_level = pin(attribute(trace.variable(_torch().autograd.forward_ad), "_current_level"))
    return dual_level < 0 and not any(modes)


def refuse_pending_math(value: Any, path: str, eager: bool = False) -> None:
    """Raise TypeError for an array, which may be traced, if its memory is not all that torch knows of it.

    A caller that has found `is_eager` true says so, which spares a plan the slower checks.
    """
    if pin(apply(getattr, value, "requires_grad", False)) is True:
        raise _unreadable(path, "it requires grad, which a kernel loses. Pass its .detach()")
    if hasattr(cls := type(examine(value)), "is_neg") and pin(apply(cls.is_neg, value)):
        raise _unreadable(path, "it is lazily negated. Pass its .resolve_neg()")
    if is_tensor(peek(value)) and not eager:
        apply(_refuse_transformed, value, path)


def _refuse_transformed(tensor: Any, path: str) -> None:
    """Other modes, such as a default device or a counter of operations, lose nothing and so are allowed."""
    torch, fix = _torch(), "Wrap the call in a torch.library.custom_op"
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if torch.jit.is_tracing() or (make_fx and make_fx.get_proxy_mode()):
        raise _unreadable(path, f"torch is tracing it, and would take the result for a constant. {fix}")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        raise _unreadable(path, f"it belongs to a torch.func transform, which cannot follow a kernel. {fix}")
    if torch._C._is_fwd_grad_enabled() and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise _unreadable(path, "it has a tangent, which a kernel loses. Pass its .detach()")


def _unreadable(path: str, reason: str) -> TypeError:
    return TypeError(f"{path} cannot be read as an array: {reason}")


def export_host_tensor(trace: Trace, tensor: Any, path: str, eager: bool) -> Any:
    """Return a DLPack capsule of a plain host tensor, which takes a third of the time of its `numpy`.

    Unlike `__dlpack__`, torch's quick export checks nothing, so the plan gets a guard for each property.
    """
    refuse_pending_math(tensor, path, eager)
    if peek(tensor).is_complex():
        pin(apply(type(peek(tensor)).is_conj, tensor))
    return trace.call(_torch().utils.dlpack.to_dlpack, tensor)


def count_writes(trace: Trace, tensors: list[Any]) -> None:
    """Move each tensor's version counter, so that a backward pass that needs its old values raises."""
    if tensors:
        trace.call(_torch()._C._increment_version, tuple(tensors))
