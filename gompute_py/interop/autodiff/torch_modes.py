"""Finds out whether torch is differentiating, transforming or tracing a call."""

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

DETACH = "Pass .detach() of each tensor, or call it under torch.no_grad()"
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
# Every eager call pays for what follows, and these are quicker than a generator.
_requires_grad, _is_meta = attrgetter("requires_grad"), attrgetter("is_meta")
is_transformed = torch._C._are_functorch_transforms_active  # whether a `torch.func` transform is at work


def is_forward_mode() -> bool:
    """Return whether tensors may have tangents now. Inside an `autograd.Function` they have none."""
    return bool(torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled())


def is_differentiated(tensors: Sequence[Any]) -> bool:
    if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
        return True
    forward = torch.autograd.forward_ad
    return is_forward_mode() and any(forward.unpack_dual(each).tangent is not None for each in tensors)


def is_traced(tensors: Sequence[Any]) -> bool:
    """Return whether torch is recording a graph, or has no data for these tensors."""
    if any(map(_is_meta, tensors)):
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
        proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
        if (proxies and proxies.get_proxy_mode()) or torch._guards.active_fake_mode():
            return True
    return not _PLAIN.issuperset(map(type, tensors)) and any(
        map(torch._subclasses.fake_tensor.is_fake, tensors)
    )
