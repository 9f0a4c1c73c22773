"""The kernels behind casts, byte swaps and a GPU's strided copies. They need no front end."""

from functools import partial, reduce

import numpy as np

from gompute_py.artifacts import cache
from gompute_py.artifacts.artifact import Artifact
from gompute_py.artifacts.builds import target_key
from gompute_py.core.dtypes import BOOL, F32, F64, U32, DType, is_half, parts_of
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.targets import Target, backend_module
from gompute_py.device.backend import LoadedKernel, open_device
from gompute_py.device.context import Context
from gompute_py.ir import halves
from gompute_py.ir.builder import ProgramBuilder
from gompute_py.ir.finishing import finish
from gompute_py.ir.integers import saturated
from gompute_py.ir.program import Interface, Node, Op, Program


def _swap_bytes(b: ProgramBuilder, value: Node) -> Node:
    size = value.dtype.itemsize
    bits = b.op(Op.BITCAST, value, to=np.dtype(f"u{size}"))
    digits = (b.op(Op.AND, b.op(Op.SHR, bits, 8 * k), 0xFF) for k in range(size))
    moved = [b.op(Op.SHL, digit, 8 * (size - 1 - k)) for k, digit in enumerate(digits)]
    return b.op(Op.BITCAST, reduce(partial(b.op, Op.OR), moved), to=value.dtype)


def _rounded_to_odd(b: ProgramBuilder, value: Node) -> Node:
    """Return an f64 as an f32 that rounds to the same half, since its last bit says if it is inexact."""
    near = b.op(Op.CONVERT, value, to=F32)
    size, rounded = b.op(Op.ABS, value), b.op(Op.ABS, b.op(Op.CONVERT, near, to=F64))
    above, below = (
        b.op(Op.CONVERT, b.op(Op.LT, *pair), to=U32) for pair in ((size, rounded), (rounded, size))
    )
    bits = b.op(Op.OR, b.op(Op.SUB, b.op(Op.BITCAST, near, to=U32), above), b.op(Op.OR, above, below))
    return b.op(Op.BITCAST, bits, to=F32)


def _cast(b: ProgramBuilder, parts: list[Node], source: DType, target: DType) -> list[Node]:
    """Make the cast that `core.numbers.copy_cast` makes on the host."""
    wanted, count = parts_of(target)
    parts = [halves.widened(b, part, source) if is_half(source) else part for part in parts]
    if target == BOOL:
        return [reduce(partial(b.op, Op.OR), (b.op(Op.NE, part, 0) for part in parts))]
    if is_half(target):
        real = _rounded_to_odd(b, parts[0]) if parts[0].dtype == F64 else parts[0]
        return [halves.narrowed(b, real, target)]
    if parts[0].dtype.kind == "f" and wanted.kind in "iu":
        return [saturated(b, parts[0], wanted)]
    return [*(b.op(Op.CONVERT, part, to=wanted) for part in parts[:count]), b.constant(0, wanted)][:count]


def _program(name: str, stored: DType, target: DType, is_masked: bool) -> Program:
    """Return a cast's program. One that `is_masked` also takes a mask, and what its output held."""
    b, source = ProgramBuilder(), np.dtype(stored.name)
    inputs = (source, BOOL, target) if is_masked else (source,)
    parts, *others = (
        [Node(Op.INPUT, parts_of(dtype)[0], value=(k, part)) for part in range(parts_of(dtype)[1])]
        for k, dtype in enumerate(inputs)
    )
    parts = parts if stored.isnative else [_swap_bytes(b, part) for part in parts]
    parts = parts if source == target else _cast(b, parts, source, target)
    if is_masked:
        (mask,), olds = others
        parts = [b.select(mask, new, old) for new, old in zip(parts, olds, strict=True)]
    b.close(parts)
    return finish(Program(name, b.entry, Interface(inputs, (target,), returns_tuple=False, slots=())))


def build_copy_kernel(
    name: str, source: DType, dtype: DType, target: Target, is_masked: bool = False
) -> Artifact:
    key = name, source.str, dtype.str, target_key(target)
    if (artifact := cache.load_artifact(key)) is None:
        artifact = backend_module(target.backend, "compiler").build(
            _program(name, source, dtype, is_masked), target.arch
        )
        cache.store_artifact(key, f"the built-in {name} of {source} to {dtype}: {target.arch}", artifact)
    return artifact


def load_converter(context: Context, source: DType, target: DType, is_masked: bool = False) -> LoadedKernel:
    """Return the kernel for a cast. It stays loaded for the life of the process."""
    key, name = (source, target, is_masked), "masked copy" if is_masked else "copy"
    with COMPILE_LOCK:
        if key not in context.converters:
            backend, index = context.place
            device = open_device(backend, index)
            artifact = build_copy_kernel(name, source, target, Target(backend, device.arch), is_masked)
            context.converters[key] = device.load(artifact)
        found: LoadedKernel = context.converters[key]
        return found
