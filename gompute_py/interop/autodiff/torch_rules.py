"""Gives torch the derivatives of a step and its form under `vmap`.

An `autograd.Function` has the rules in eager code, since an operator can have no forward mode, and
`torch.func` cannot differentiate one. The operator has the same rules, for the graphs that hold it.
"""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch

from gompute_py.interop.autodiff import torch_operator
from gompute_py.interop.autodiff.steps import Step, remembered
from gompute_py.interop.autodiff.torch_modes import DETACH, is_differentiated, is_traced, is_transformed
from gompute_py.interop.autodiff.torch_runs import AT_ONCE, Tensors

_FUNCTIONALIZE = torch._C._functorch.TransformType.Functionalize
# Every eager call pays for these, and they are quicker than a generator.
_dtype_of, _kind_of = attrgetter("dtype"), attrgetter("dtype", "requires_grad")
has_old_batch = torch._C._functorch.is_legacy_batchedtensor


def _innermost_transform() -> Any:
    return torch._C._functorch.peek_interpreter_stack().key()


class _Recorded(Tensors):
    def apply(self, step: Step, arrays: Sequence[Any]) -> Sequence[Any]:
        if is_transformed():
            if _innermost_transform() == _FUNCTIONALIZE:  # It takes no `autograd.Function`.
                return torch_operator.call(step, arrays)
            return tuple(_Transformable.apply(step, *arrays))
        if any(map(has_old_batch, arrays)):
            return _in_old_batch(step, arrays)
        return _Eager.apply(step, *arrays) if is_differentiated(arrays) else _forward(step, *arrays)


TORCH = _Recorded()


def _in_old_batch(step: Step, tensors: Sequence[Any]) -> list[Any]:
    """Run a step under torch's older vmap, as `is_grads_batched` and `jacobian(vectorize=True)` do."""
    has_batch = list(map(has_old_batch, tensors))
    whole = [torch._remove_batch_dim(each, 1, 0, 0) if has_old_batch(each) else each for each in tensors]
    if any(map(has_old_batch, whole)):
        raise TypeError(f"{step} cannot run under nested batches of gradients. Use torch.func.vmap")
    return [torch._add_batch_dim(each, 0, 1) for each in step.batched(TORCH, whole, has_batch)]


def _forward(step: Step, *tensors: Any) -> tuple[Any, ...]:
    return tuple(torch_operator.call(step, tensors) if is_traced(tensors) else AT_ONCE.apply(step, tensors))


def _is_inexact(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def _check(step: Step, tensors: Sequence[Any], moved: Sequence[int], dtypes: Sequence[Any]) -> None:
    """Raise TypeError if results of these dtypes would need a derivative that the step does not have."""
    if moved and any(map(_is_inexact, dtypes)):
        given = [*dtypes, *(tensors[k].dtype for k in moved)]
        step.check_derivative(moved, any(dtype.is_complex for dtype in given), DETACH)


def _save(ctx: Any, step: Step, tensors: Sequence[Any], results: Sequence[Any]) -> None:
    ctx.step = step
    ctx.dtypes = dtypes = tuple(map(_dtype_of, results))
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)

    def find_exact() -> list[int]:
        # The error comes now, and not in the backward pass, where it would be far from its cause.
        _check(step, tensors, [k for k, each in enumerate(tensors) if each.requires_grad], dtypes)
        return [k for k, dtype in enumerate(dtypes) if not _is_inexact(dtype)]

    if exact := remembered(step.memory, (dtypes, *map(_kind_of, tensors)), find_exact):
        ctx.mark_non_differentiable(*[results[k] for k in exact])


def _backward(ctx: Any, needs: Sequence[bool], gradients: Sequence[Any]) -> list[Any]:
    tensors, found = ctx.saved_tensors, [None] * len(needs)
    moved, given = tuple(compress(range(len(needs)), needs)), [each for each in gradients if each is not None]
    if not (moved and given):
        return found
    if len(given) < len(gradients):
        gradients = [
            torch.zeros((), dtype=dtype, device=given[0].device) if each is None else each
            for each, dtype in zip(gradients, ctx.dtypes, strict=True)
        ]
    for k, gradient in zip(moved, ctx.step.pull(TORCH, tensors, moved, gradients), strict=True):
        found[k] = TORCH.unbroadcast(gradient, tensors[k])
    return found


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
        moved = tuple(
            k for k, each in enumerate(tangents) if each is not None and _is_inexact(tensors[k].dtype)
        )
        floats = list(map(_is_inexact, ctx.dtypes))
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


class InMemory(_Rules):
    """The form for a plan, which knows that torch is neither tracing nor in forward mode."""

    @staticmethod
    def forward(ctx: Any, step: Step, *tensors: Any) -> tuple[Any, ...]:
        _save(ctx, step, tensors, results := AT_ONCE.apply(step, tensors))
        return tuple(results)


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
