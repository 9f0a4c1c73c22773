"""Gives torch the derivatives of a step and its form under `vmap`.

An `autograd.Function` has the rules in eager code, since an operator can have no forward mode, and
`torch.func` cannot differentiate one. The operator has the same rules, for the graphs that hold it.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from gompute_py.interop.autodiff import torch_operator
from gompute_py.interop.autodiff.steps import Step
from gompute_py.interop.autodiff.torch_runs import Tensors

DETACH = "Pass .detach() of each tensor, or call it under torch.no_grad()"
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_AT_ONCE = Tensors()
_has_old_batch = torch._C._functorch.is_legacy_batchedtensor


def is_transformed() -> bool:
    """Return whether a `torch.func` transform is at work."""
    return bool(torch._C._are_functorch_transforms_active())


def is_differentiated(tensors: Sequence[Any]) -> bool:
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return True
    forward = torch.autograd.forward_ad
    return forward._current_level >= 0 and any(
        forward.unpack_dual(each).tangent is not None for each in tensors
    )


def is_traced(tensors: Sequence[Any]) -> bool:
    """Return whether torch is recording a graph, or has no data for these tensors."""
    if any(each.is_meta for each in tensors):
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
        proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
        if (proxies and proxies.get_proxy_mode()) or torch._guards.active_fake_mode():
            return True
    return any(type(each) not in _PLAIN and torch._subclasses.fake_tensor.is_fake(each) for each in tensors)


class _Recorded(Tensors):
    def apply(self, step: Step, arrays: Sequence[Any]) -> Sequence[Any]:
        if is_transformed():
            return tuple(_Transformable.apply(step, *arrays))
        if any(axes := list(map(_has_old_batch, arrays))):
            return _in_old_batch(step, arrays, axes)
        return _Eager.apply(step, *arrays) if is_differentiated(arrays) else _forward(step, *arrays)


TORCH = _Recorded()


def _in_old_batch(step: Step, tensors: Sequence[Any], has_batch: Sequence[bool]) -> list[Any]:
    """Run a step under torch's older vmap, as `is_grads_batched` and `jacobian(vectorize=True)` do."""
    pairs = zip(tensors, has_batch, strict=True)
    whole = [torch._remove_batch_dim(each, 1, 0, 0) if is_batch else each for each, is_batch in pairs]
    if any(map(_has_old_batch, whole)):
        raise TypeError(f"{step} cannot run under nested batches of gradients. Use torch.func.vmap")
    return [torch._add_batch_dim(each, 0, 1) for each in step.batched(TORCH, whole, has_batch)]


def _forward(step: Step, *tensors: Any) -> tuple[Any, ...]:
    return tuple(torch_operator.call(step, tensors) if is_traced(tensors) else _AT_ONCE.apply(step, tensors))


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def _check(step: Step, tensors: Sequence[Any], moved: Sequence[int], dtypes: Sequence[Any]) -> None:
    given = [*dtypes, *(tensors[k].dtype for k in moved)]
    step.check_derivative(moved, any(dtype.is_complex for dtype in given), DETACH)


def _save(ctx: Any, step: Step, tensors: Sequence[Any], results: Sequence[Any]) -> None:
    ctx.step, ctx.dtypes, ctx.device = step, [each.dtype for each in results], results[0].device
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    exact = [each for each in results if not _is_inexact(each)]
    if exact:
        ctx.mark_non_differentiable(*exact)
    # The error comes now, and not in the backward pass, where it would be far from its cause.
    if len(exact) < len(results) and (moved := [k for k, each in enumerate(tensors) if each.requires_grad]):
        _check(step, tensors, moved, ctx.dtypes)


def _backward(ctx: Any, needs: Sequence[bool], gradients: Sequence[Any]) -> list[Any]:
    tensors, moved = ctx.saved_tensors, tuple(k for k, is_needed in enumerate(needs) if is_needed)
    if not moved or all(each is None for each in gradients):
        return [None] * len(tensors)
    pairs = zip(gradients, ctx.dtypes, strict=True)
    weights = [
        torch.zeros((), dtype=dtype, device=ctx.device) if each is None else each for each, dtype in pairs
    ]
    found = dict(zip(moved, ctx.step.pull(TORCH, tensors, moved, weights), strict=True))
    return [TORCH.unbroadcast(found[k], each) if k in found else None for k, each in enumerate(tensors)]


def _batched(step: Step, tensors: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    moved = [
        each if axis is None else each.movedim(axis, 0) for each, axis in zip(tensors, axes, strict=True)
    ]
    return list(step.batched(TORCH, moved, [axis is not None for axis in axes]))


class _Rules(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, *_backward(ctx, ctx.needs_input_grad[1:], gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        moved = tuple(k for k, each in enumerate(tangents) if each is not None and _is_inexact(tensors[k]))
        floats = [dtype.is_floating_point or dtype.is_complex for dtype in ctx.dtypes]
        if not (moved and any(floats)):
            return (None,) * len(floats)
        _check(ctx.step, tensors, moved, ctx.dtypes)
        results = ctx.step.push(TORCH, tensors, moved, [tangents[k] for k in moved])
        return tuple(
            x.to(dtype) if is_float else None
            for x, dtype, is_float in zip(results, ctx.dtypes, floats, strict=True)
        )


class _Transformable(_Rules):
    """The form that `torch.func` needs. Each of its calls costs torch a look at the signature."""

    forward = staticmethod(_forward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _save(ctx, inputs[0], inputs[1:], output)
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], step: Step, *tensors: Any) -> tuple[Any, ...]:
        return tuple(_batched(step, tensors, in_dims[1:])), 0


class _Eager(_Rules):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        _Transformable.setup_context(ctx, inputs, output := _forward(*inputs))
        return output


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Any]) -> None:
    name, tensors, numbers = inputs
    _save(ctx, torch_operator.find_step(name, numbers), tensors, output)
    ctx.numbers = None if numbers else []  # torch takes an empty list for a list of tensors


def _operator_backward(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    return None, _backward(ctx, ctx.needs_input_grad[1], gradients), ctx.numbers


def _operator_vmap(
    info: Any, in_dims: tuple[Any, ...], name: str, tensors: Any, numbers: Any
) -> tuple[Any, int]:
    return _batched(torch_operator.find_step(name, numbers), tensors, in_dims[1]), 0


torch_operator.OPERATOR.register_autograd(_operator_backward, setup_context=_save_operator)
torch_operator.OPERATOR.register_vmap(_operator_vmap)
