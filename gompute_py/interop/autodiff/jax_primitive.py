"""Runs a call as a JAX primitive that has a derivative, a transpose and a batch rule.

Compiled code reaches the kernel through a callback to the host.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gompute_py.core.dtypes import DType, short_name
from gompute_py.core.recipes import as_tuple
from gompute_py.interop.autodiff.calls import make_step
from gompute_py.interop.autodiff.framework import Framework, Shape
from gompute_py.interop.autodiff.steps import Step
from gompute_py.interop.request import Request

_STOP = "Pass jax.lax.stop_gradient of each array"
_CALL = Primitive("gompute")
_CALL.multiple_results = True


class _Jax(Framework):
    def apply(self, step: Step, arrays: Sequence[Any]) -> Sequence[Any]:
        # Under `shard_map`, an array that all devices share must be marked as each one's own. JAX then adds
        # up its gradients from all of them.
        varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
        lacking = (tuple(frozenset().union(*varying) - own) for own in varying)
        arrays = [
            jax.lax.pcast(x, axes, to="varying") if axes else x
            for x, axes in zip(arrays, lacking, strict=True)
        ]
        results: Sequence[Any] = _CALL.bind(*arrays, step=step)
        return results

    def dtype_of(self, array: Any) -> DType:
        dtype: DType = np.dtype(array.dtype)
        return dtype

    def cast(self, array: Any, like: Any) -> Any:
        return jnp.asarray(array, like.dtype)

    def broadcast_to(self, array: Any, shape: Shape) -> Any:
        return jnp.broadcast_to(jnp.asarray(array), shape)

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        return tuple(jnp.broadcast_shapes(*shapes))

    def divide(self, array: Any, count: Any) -> Any:
        wide = jnp.promote_types(array.dtype, jnp.float32)
        return (array.astype(wide) / jnp.asarray(count, wide)).astype(array.dtype)


_JAX = _Jax()


def call(request: Request) -> Any:
    step, given = make_step(request, jax.Array)
    arrays = list(given.values())
    # JAX makes an array of each Python number that a transformed function is given, and marks it as weak.
    if weak := frozenset(k for k, array in enumerate(arrays) if array.weak_type and not array.ndim):
        step = replace(step, weak=weak)
    return step.results(_JAX, arrays).arrange(_JAX.apply(step, arrays))


def _describe(*arrays: Any, step: Step) -> list[Any]:
    # `jax.grad` only transposes a step of tangents, so asking for its types must not compile it.
    dtypes = step.tangent_types or as_tuple(step.results(_JAX, arrays).dtypes)
    shape = step.geometry(_JAX, [each.shape for each in arrays]).result
    like = arrays[0] if isinstance(arrays[0], jax.core.ShapedArray) else jax.typeof(arrays[0])
    whole = like.sharding.update(spec=jax.P(*[None] * len(shape)))
    return [
        like.update(shape, jax.dtypes.canonicalize_dtype(dtype), False, sharding=whole) for dtype in dtypes
    ]


def _run(step: Step, dtypes: Sequence[DType], *arrays: Any) -> list[Any]:
    """Return a step's results in these dtypes, which are narrower than the kernel's unless x64 is enabled."""
    inputs, params = step.arguments(step.with_numbers(arrays))
    results = as_tuple(step.spec(*inputs, **params))
    return [_narrowed(step, result, dtype) for result, dtype in zip(results, dtypes, strict=True)]


def _narrowed(step: Step, result: Any, dtype: DType) -> Any:
    if result.dtype == dtype:
        return result
    with np.errstate(over="ignore"):
        narrow = np.asarray(result).astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(narrow, result):
        raise OverflowError(f"{step}: a result does not fit {short_name(dtype)}. Enable jax_enable_x64")
    return narrow


def _run_now(*arrays: Any, step: Step) -> list[Any]:
    arrays = tuple(map(jnp.asarray, arrays))  # JAX passes on a Python number as it is.
    dtypes = [each.dtype for each in _describe(*arrays, step=step)]
    pinned = set().union(*(array.devices() for array in arrays if array.committed))
    if len(pinned) > 1:  # A kernel runs on one device, so the shards are gathered on the host.
        return list(map(jnp.asarray, _run(step, dtypes, *map(np.asarray, arrays))))
    place = partial(jax.device_put, device=pinned.pop()) if pinned else jnp.asarray
    return list(map(place, _run(step, dtypes, *map(place, arrays))))


def _prepare(step: Step, arrays: Sequence[Any]) -> tuple[list[Any], list[DType], bool]:
    """Return the shapes and the dtypes of a callback's results, and whether those dtypes are the kernel's."""
    own = as_tuple(step.results(_JAX, arrays).dtypes)  # It raises here, and not inside one of XLA's errors.
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in _describe(*arrays, step=step)]
    return shapes, (dtypes := [each.dtype for each in shapes]), dtypes == list(own)


def _run_on_buffers(*arrays: Any, step: Step) -> Any:
    """On the CPU, the kernel reads and writes XLA's own memory."""
    shapes, dtypes, are_own = _prepare(step, arrays)

    def run(_: Any, buffers: Sequence[Any], *given: Any) -> None:
        outputs, operands = tuple(map(np.asarray, buffers)), list(map(np.asarray, given))
        if are_own:
            for output in outputs if step.skips_elements else ():
                output[...] = 0
            inputs, params = step.arguments(step.with_numbers(operands))
            step.spec(*inputs, out=outputs, **params)
        else:
            for output, result in zip(outputs, _run(step, dtypes, *operands), strict=True):
                output[...] = result

    return buffer_callback(run, shapes)(*arrays)


def _run_on_copies(*arrays: Any, step: Step) -> Any:
    """On any other platform, XLA copies the arrays to the host and back."""
    shapes, dtypes, _ = _prepare(step, arrays)
    return jax.pure_callback(lambda *given: _run(step, dtypes, *map(np.asarray, given)), shapes, *arrays)


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, step: Step) -> tuple[Any, ...]:
    arrays, results = list(map(jnp.asarray, arrays)), _JAX.apply(step, arrays)
    moved = tuple(
        k for k, each in enumerate(tangents) if type(each) is not ad.Zero and _is_inexact(arrays[k])
    )
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not (moved and any(map(_is_inexact, results))):
        return results, zeros
    step.check_derivative(moved, any(map(jnp.iscomplexobj, (*results, *(arrays[k] for k in moved)))), _STOP)
    dtypes = tuple(np.dtype(y.dtype if _is_inexact(y) else np.float32) for y in results)
    pushed = step.push(_JAX, arrays, moved, [tangents[k] for k in moved], dtypes)
    return results, [
        new if _is_inexact(y) else zero for y, new, zero in zip(results, pushed, zeros, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, step: Step) -> list[Any]:
    if not step.tangent_of or any(map(ad.is_undefined_primal, operands[: len(step.tangent_of[0].keys)])):
        raise TypeError(f"JAX cannot tell that {step} is linear, and so cannot transpose it. Use jax.vjp")
    source, moved = step.tangent_of
    arrays, tangents = list(map(jnp.asarray, operands[: len(source.keys)])), operands[len(source.keys) :]
    wanted = {k: each.aval for k, each in zip(moved, tangents, strict=True) if ad.is_undefined_primal(each)}
    dtypes = as_tuple(source.results(_JAX, arrays).dtypes)
    weights = [
        jnp.zeros((), jax.dtypes.canonicalize_dtype(dtype)) if type(each) is ad.Zero else each
        for each, dtype in zip(cotangents, dtypes, strict=True)
    ]
    found = dict(zip(wanted, source.pull(_JAX, arrays, tuple(wanted), weights), strict=True))
    return [
        *[None] * len(arrays),
        *(_JAX.unbroadcast(found[k], wanted[k]) if k in found else None for k in moved),
    ]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, step: Step) -> tuple[Any, ...]:
    moved = [
        each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(arrays, axes, strict=True)
    ]
    items = [
        x if axis is None else jax.core.ShapedArray(x.shape[1:], x.dtype)
        for x, axis in zip(moved, axes, strict=True)
    ]
    dtypes = [each.dtype for each in _describe(*items, step=step)]
    # A batch of Python numbers is no longer weak, and must not widen the results.
    results = step.batched(_JAX, moved, [axis is not None for axis in axes])
    return [each.astype(dtype) for each, dtype in zip(results, dtypes, strict=True)], [0] * len(results)


_CALL.def_impl(_run_now)
_CALL.def_abstract_eval(_describe)
for _lowered, _platform in ((_run_on_copies, None), (_run_on_buffers, "cpu")):
    mlir.register_lowering(_CALL, mlir.lower_fun(_lowered, multiple_results=True), _platform, cacheable=False)
ad.primitive_jvps[_CALL], ad.primitive_transposes[_CALL] = _jvp, _transpose
batching.primitive_batchers[_CALL] = _batch
