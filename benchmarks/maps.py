"""Cheap f32 maps on the CPU, beside numba and a plain copy. Every contender writes to the same `out`."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import numba
import numpy as np
from timing import compare

import gompute_py as g

SIZES = (16, 65_536, 1 << 24)
FACTOR = np.float32(2)
OURS, COPY = "gompute", "copy"
Calls = dict[str, Callable[[], object]]


@g.map
def scale_relu(x: g.f32, *, scale: g.f32) -> g.f32:
    y = x * scale
    return y if y > 0 else 0


@g.map
def saxpy(x: g.f32, y: g.f32, *, a: g.f32) -> g.f32:
    return a * x + y


# numba gets its best case. Its constants are float32, because a plain 0 would make it compute in
# float64. Its ufuncs have the factor built in, because a scalar argument stops them vectorising.
@numba.vectorize(["float32(float32)"])
def scale_relu_ufunc(x):
    y = x * FACTOR
    return y if y > np.float32(0) else np.float32(0)


@numba.njit(parallel=True, fastmath=True)
def scale_relu_parallel(x, scale, out):
    for i in numba.prange(len(x)):
        y = x[i] * scale
        out[i] = y if y > np.float32(0) else np.float32(0)


@numba.vectorize(["float32(float32, float32)"])
def saxpy_ufunc(x, y):
    return FACTOR * x + y


@numba.njit(parallel=True, fastmath=True)
def saxpy_parallel(x, y, a, out):
    for i in numba.prange(len(x)):
        out[i] = a * x[i] + y[i]


def workloads(x: np.ndarray, y: np.ndarray, out: np.ndarray) -> Iterator[tuple[str, np.ndarray, Calls]]:
    k = FACTOR
    relu_kernel, saxpy_kernel = g.Kernel(scale_relu, "cpu"), g.Kernel(saxpy, "cpu")
    calls = {
        OURS: lambda: relu_kernel.run(x, out=out, scale=k),
        "numba.vectorize": lambda: scale_relu_ufunc(x, out),
        "njit(parallel=True)": lambda: scale_relu_parallel(x, k, out),
    }
    yield "scale_relu", np.maximum(x * k, 0), calls
    calls = {
        OURS: lambda: saxpy_kernel.run(x, y, out=out, a=k),
        "numba.vectorize": lambda: saxpy_ufunc(x, y, out),
        "njit(parallel=True)": lambda: saxpy_parallel(x, y, k, out),
    }
    yield "saxpy", k * x + y, calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds = parser.parse_args().rounds

    print(g.AutoKernel(scale_relu, require="cpu").explain().splitlines()[-1])
    print(f"numba {numba.__version__} with {numba.get_num_threads()} threads, NumPy {np.__version__}")
    print(f"Median (best) of {rounds} interleaved rounds, in microseconds.\n")
    print(
        "| workload | elements | gompute | numba.vectorize | njit(parallel=True) | copy | best numba / ours |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    rng = np.random.default_rng(0)
    for size in SIZES:
        x, y, out = (rng.standard_normal(size, np.float32) for _ in range(3))
        for name, expected, calls in workloads(x, y, out):
            for contender, call in calls.items():
                out.fill(np.nan)
                call()
                np.testing.assert_array_equal(out, expected, err_msg=contender)
            times = compare({**calls, COPY: partial(np.copyto, out, x)}, rounds)
            peer = min(times[contender][0] for contender in calls if contender != OURS)
            cells = " | ".join(f"{median * 1e6:,.2f} ({best * 1e6:,.2f})" for median, best in times.values())
            print(f"| {name} | {size:,} | {cells} | {peer / times[OURS][0]:.2f} |")


if __name__ == "__main__":
    main()
