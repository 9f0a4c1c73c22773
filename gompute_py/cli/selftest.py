"""The command `selftest`, which compares the CPU with stored results, and each GPU with the CPU, bit for bit.

Its kernels use the operations that a driver's own compiler is likeliest to change.
"""

import hashlib
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gompute_py.api.kernels import Kernel
from gompute_py.api.specs import KernelSpec
from gompute_py.build.survey import survey
from gompute_py.core.dtypes import Array
from gompute_py.core.errors import GomputeError
from gompute_py.core.intrinsics import fma
from gompute_py.core.numbers import same_bits
from gompute_py.core.recipes import as_tuple
from gompute_py.core.spec import definition_of
from gompute_py.core.targets import Backend, gpu_backends
from gompute_py.ops import map as maps
from gompute_py.ops import reductions
from gompute_py.ops.bincount import bincount

_COUNT = 4099  # this fills several blocks, and part of another

# The digest of each case's results. A change to the math library that changes any bit must update these.
_STORED_DIGESTS = {
    "arithmetic on float16": "ab20b68122cdcfc1",
    "arithmetic on float32": "b0f3ab8bd2ca44eb",
    "arithmetic on float64": "dca3b126043662eb",
    "math functions on float32": "1dd2229d405b9ff9",
    "math functions on float64": "79445cc713235d0e",
    "integers on int64": "e35799ea015d950e",
    "a loop on complex64": "915b5db112ca36c1",
    "a sum of float32": "3e31f4287fef4742",
    "atomic counts": "11769fe94ce9fa4e",
}


def _arithmetic(x: Any, y: Any) -> Any:
    return x * y + x, x / y, np.sqrt(x), fma(x, y, y), np.maximum(x, y), np.int32(x)


def _functions(x: Any, y: Any) -> Any:
    return math.exp(x), math.log(y), math.sin(x), math.tanh(y)


def _integers(a: Any, b: Any) -> Any:
    return a // b, a % b, a << (b & 127), a * b


def _escape(c: Any) -> Any:
    z, steps = 0j, 0
    while steps < 20 and z.real * z.real + z.imag * z.imag < 4:
        z, steps = z * z + c, steps + 1
    return z, steps


def _bucket(a: Any) -> Any:
    return a % 37


def _make_bits(dtype: type, count: int, seed: int) -> Array:
    """Return random bits that are the same everywhere. NumPy's generators may change between releases."""
    return np.frombuffer(hashlib.shake_128(bytes([seed])).digest(count * np.dtype(dtype).itemsize), dtype)


def _make_values(dtype: type, seed: int) -> Array:
    """Return the type's edge values, followed by ordinary numbers that alternate with random bits.

    An even seed and an odd one order the edge values differently, so together they give every pair.
    """
    values = _make_bits(dtype, _COUNT, seed).copy()
    values[::2] = _make_bits(np.int64, len(values[::2]), 100 + seed) / 2**58
    if values.dtype.kind == "f":
        limits = np.finfo(values.dtype)
        edges = [0.0, -0.0, math.inf, -math.inf, math.nan, limits.smallest_subnormal, limits.max]
    else:
        edges = [0, -1, 1, np.iinfo(values.dtype).min, np.iinfo(values.dtype).max]
    values[: len(edges) ** 2] = (np.repeat if seed % 2 else np.tile)(np.array(edges, dtype), len(edges))
    return values


def _cases() -> Iterator[tuple[str, KernelSpec, tuple[Array, ...]]]:
    for name, function, dtypes in [
        ("arithmetic", _arithmetic, (np.float16, np.float32, np.float64)),
        ("math functions", _functions, (np.float32, np.float64)),
        ("integers", _integers, (np.int64,)),
    ]:
        for dtype in dtypes:
            yield (
                f"{name} on {dtype.__name__}",
                maps.map(function),
                (_make_values(dtype, 0), _make_values(dtype, 1)),
            )
    everyday = (_make_bits(np.int32, 2 * _COUNT, 2) / 2**30).astype(np.float32)
    yield "a loop on complex64", maps.map(_escape), (everyday.view(np.complex64),)
    yield "a sum of float32", reductions.sum(), (everyday,)
    yield "atomic counts", bincount(_bucket, bins=37), (_make_values(np.int32, 0),)


def _digest(results: Any) -> str:
    """Return a digest of results' dtypes and bits, in which all NaNs are alike."""
    digest = hashlib.sha256()
    for array in map(np.atleast_1d, as_tuple(results)):
        digest.update(array.dtype.str.encode())
        for part in (array.real, array.imag):
            digest.update((part != part).tobytes() + np.where(part != part, 0, part).tobytes())
    return digest.hexdigest()[:16]


def _compare_with_stored(name: str, spec: KernelSpec, inputs: tuple[Array, ...]) -> str | None:
    with Kernel(spec, Backend.CPU) as cpu:
        actual, expected = _digest(cpu(*inputs)), _STORED_DIGESTS[name]
    return (
        None if actual == expected else f"the results' digest is {actual}, and the stored one is {expected}"
    )


def _compare_with_cpu(
    backend: Backend, index: int, name: str, spec: KernelSpec, inputs: tuple[Array, ...]
) -> str | None:
    with Kernel(spec, Backend.CPU) as cpu, Kernel(spec, backend, index) as gpu:
        for pair in zip(as_tuple(cpu(*inputs)), as_tuple(gpu(*inputs)), strict=True):
            expected, actual = map(np.atleast_1d, pair)
            if len(wrong := np.flatnonzero(~same_bits(expected, actual))):
                at = wrong[0]
                return (
                    f"{len(wrong)} differ, the first at {at}: {actual[at]!r}, and {expected[at]!r} on the cpu"
                )
    return None


def _test_cases(compare: Callable[..., str | None], success: str) -> bool:
    """Run every case through `compare`, print each outcome, and return whether all of them passed."""
    passed = True
    for name, spec, inputs in _cases():
        definition_of(spec).scopes = ()
        try:
            fault = compare(name, spec, inputs)
        except GomputeError as error:
            fault = str(error)
        print(f"  {name}: {f'FAILED: {fault}' if fault else success}", flush=True)
        passed &= fault is None
    return passed


def run(arguments: Namespace) -> int:
    print(f"cpu: {survey(Backend.CPU, load=False)[0].detail}", flush=True)
    ran, failed = [], not _test_cases(_compare_with_stored, "the stored bits")
    for backend in gpu_backends():
        for report in survey(backend, load=True):
            name = backend if report.index is None else f"{backend}:{report.index}"
            print(f"{name}: {report.status}: {report.detail}", flush=True)
            failed |= report.status == "broken"
            if report.status == "usable" and report.index is not None:
                ran.append(backend)
                failed |= not _test_cases(partial(_compare_with_cpu, backend, report.index), "the same bits")
    if failed:
        print("gompute: the selftest failed.", file=sys.stderr)
    elif arguments.require and not any(arguments.require in ("gpu", backend) for backend in ran):
        print(f"gompute: nothing ran on a {arguments.require} device, and one is required.", file=sys.stderr)
    else:
        gpus = f"{len(ran)} GPU{'s' * (len(ran) > 1)}"
        print(f"Passed on {gpus} and the CPU." if ran else "Passed on the CPU. No GPU was found.")
        return 0
    return 1
