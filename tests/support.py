"""Helpers shared by the tests."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import gompute_py as g

ROOT = Path(__file__).parent.parent
INTEGERS = [g.i8, g.i16, g.i32, g.i64, g.u8, g.u16, g.u32, g.u64]
REALS = [g.bool_, *INTEGERS, g.f16, g.f32, g.f64]
DTYPES = [*REALS, g.c64, g.c128]


def run(backend, function, *inputs, **params):
    """The result of a spec, or of a plain function, on one backend."""
    spec = function if hasattr(function, "reference") else g.map(function)
    with g.Kernel(spec, backend) as kernel:
        return kernel(*inputs, **params)


def assert_same_bits(actual, expected, *inputs, what=""):
    """Equal dtypes, shapes and bits, except that any NaN matches any other. `inputs` serve the message."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    wrong = np.zeros(actual.shape, bool)
    for a, b in [(actual.real, expected.real), (actual.imag, expected.imag)]:
        bits = f"u{a.itemsize}"
        wrong |= (a.view(bits) != b.view(bits)) & ~((a != a) & (b != b))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0])
        given = [np.broadcast_to(x, actual.shape)[at] for x in inputs]
        raise AssertionError(
            f"{what} at {at} of {given}: {actual[at]!r} != {expected[at]!r} ({wrong.sum()} differ)"
        )


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "c":
        parts = [0.0, -0.0, 1.0, -2.5, np.finfo(dtype).max, np.inf, np.nan]
        return np.array([complex(a, b) for a in parts for b in parts], dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [
            0,
            0.1,
            0.5,
            1,
            2,
            2.5,
            7,
            255,
            info.smallest_subnormal,
            info.smallest_normal,
            info.max,
            np.inf,
        ]
        sizes += [size for size in (3e9, 2.0**31, 2.0**63, 2.0**64) if size < float(info.max)]
        return np.array([*sizes, *(-np.array(sizes, float)), np.nan], dtype)
    info = np.iinfo(dtype)
    near = [info.min, info.min + 1, info.max - 1, info.max, 2**24 + 1, 2**53 + 1, 2**63, -135, 360]
    small = [0, 1, -1, 2, -2, 3, -7, 7, 8, 15, 16, 31, 32, 63, 64]
    return np.array(sorted({v for v in near + small if info.min <= v <= info.max}), dtype)


def random_values(rng, dtype, count):
    """Half are any bit pattern, and half are of everyday size."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    if dtype.kind == "c":
        return random_values(rng, np.finfo(dtype).dtype, 2 * count).view(dtype)
    anything = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    everyday = rng.normal(0, 20, count)
    everyday = everyday if dtype.kind == "f" else everyday.astype(np.int64)
    return np.where(rng.random(count) < 0.5, anything, everyday.astype(dtype))


def run_python(source, env=None, python=sys.executable, cwd=ROOT):
    """Runs a script in a new process, which must succeed."""
    result = subprocess.run(
        [python, "-c", textwrap.dedent(source)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
        stdin=subprocess.DEVNULL,
    )
    assert result.returncode == 0, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result
