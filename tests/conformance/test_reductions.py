"""Reductions: NumPy's dtypes and values, in one order on every backend."""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np
import pytest

import gompute_py as g
from gompute_py.core import tree
from tests.conformance.test_layouts import random_view
from tests.support import DTYPES, assert_same_bits, random_values, run

total, squares = g.sum(), g.sum(lambda x, *, k=1: x * x * k)
STANDARD = {"sum": total, "min": g.min(), "max": g.max(), "any": g.any(), "all": g.all()}


def tree_sum(x):
    """The documented order, written again with whole-array operations."""

    def by_eights(rows):
        while len(rows) > 1:
            folded = rows[::8].copy()
            for k in range(1, 8):
                folded[: len(rows[k::8])] += rows[k::8]
            rows = folded
        return rows[0]

    x = np.ravel(x)
    return by_eights(np.array([by_eights(x[lane::32]) for lane in range(min(32, len(x)))]))


@functools.cache
def noisy(count):
    """Values of many sizes, so that almost any change of order changes the sum."""
    rng = np.random.default_rng(count)
    return (rng.normal(size=count) * 10 ** rng.uniform(-3, 3, count)).astype(g.f32)


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda t: t.__name__)
@pytest.mark.sampled(every=10)
def test_dtypes_and_values_are_numpys(backend, dtype):
    rng = np.random.default_rng(0)
    is_float = np.dtype(dtype).kind in "fc"
    # Sums of these floats are exact in any order. Sums of integers wrap.
    x = rng.integers(-2, 3, 2500).astype(dtype) if is_float else random_values(rng, dtype, 2500)
    for name, spec in STANDARD.items():
        with g.Kernel(spec, backend) as kernel:
            for values in (x, x[:1], x[x != 0], x * False):
                result = kernel.run(values)
                assert isinstance(result, np.generic)
                assert result == getattr(np, name)(values) and result.dtype == getattr(np, name)(values).dtype


def test_lengths_either_side_of_each_level(any_target):
    x = noisy(600_000)
    sizes = [*range(1, 10), 100, *(tree.span(depth) + step for depth in range(5) for step in (-1, 0, 1, 33))]
    with g.Kernel(total, any_target) as kernel:
        for n in [*sizes, len(x)]:
            assert_same_bits(kernel(x[:n]), tree_sum(x[:n]), what=n)
    assert tree_sum(x) != np.cumsum(x)[-1] and tree_sum(x) != tree_sum(x[::-1])


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_any_thread_count_gives_the_same_bits(monkeypatch, threads):
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", str(threads))
    x = noisy(5_000_011)
    assert_same_bits(run("cpu", squares, x), tree_sum(x * x))
    # A kernel with a loop has shorter spans, and so several segments.
    assert_same_bits(run("cpu", g.sum(lambda x: x % 7), x), tree_sum(x % 7))


@pytest.mark.parametrize("block_size", [1, 7, 32, 100, 1024])
def test_any_block_size_gives_the_same_bits(gpu, block_size):
    x = noisy(70_001)
    assert_same_bits(run(gpu, g.sum(block_size=block_size), x), tree_sum(x))


def test_any_layout_of_the_same_values_gives_the_same_bits(backend):
    rng = np.random.default_rng(1)
    with g.Kernel(total, backend) as kernel:
        for shape in [(200_003,), (3, 50_001), (50_001, 3), (7, 11, 13, 17), (300, 2049)]:
            values = noisy(math.prod(shape)).reshape(shape)
            views = [random_view(rng, shape, dtype) for dtype in (g.f32, g.f32, ">f4")]
            for view in views:
                view[...] = values
                assert_same_bits(kernel(view), tree_sum(values), what=shape)
        repeated = np.broadcast_to(noisy(1001)[:, None], (5, 1001, 40))
        assert_same_bits(kernel(repeated), tree_sum(repeated))


def test_long_sums_keep_their_precision(backend):
    assert run(backend, total, np.full(10**6, 1 / 255, g.f32)) == pytest.approx(3921.57, abs=0.005)
    assert_same_bits(run(backend, total, np.ones(10_000, g.f16)), g.f16(10_000))


def test_an_f32_sum_of_a_hundred_million_values():
    for block in (np.random.default_rng(0).random(10**6, g.f32), np.full(10**6, 0.1, g.f32)):
        exact = 100 * block.sum(dtype=g.f64)
        assert abs(total(np.broadcast_to(block, (100, 10**6))) - exact) / exact < 1e-6


def test_nan_signed_zero_and_nothing(backend):
    x = np.ones(3000)
    x[2077] = math.nan
    zeros = np.where(np.arange(99) == 70, -0.0, 0.0)
    for name, values, expected in [
        *[(name, x, math.nan) for name in ("sum", "min", "max")],
        *[("all", x, True), ("min", zeros, -0.0), ("max", -zeros, 0.0)],
        *[("sum", x[:0], 0.0), ("any", x[:0], False), ("all", np.ones((2, 0)), True)],
    ]:
        assert_same_bits(run(backend, STANDARD[name], values), expected, what=name)
    for name in ("min", "max"):
        with pytest.raises(ValueError, match="empty array"):
            run(backend, STANDARD[name], x[:0])


def test_a_fused_map_with_broadcasting_parameters_and_several_results(backend):
    @g.sum(name="moments")
    def moments(a: g.f64, b, *, shift: float):
        return a * b - shift, a > b, 1

    a, b = np.arange(50, dtype=g.u8)[:, None], np.arange(70, dtype=g.i32)
    results = run(backend, moments, a, b, shift=0.5)
    assert results == ((a * b - 0.5).sum(), (a > b).sum(), 3500) and moments.__name__ == "moments"
    assert [r.dtype for r in results] == [g.f64, g.i64, g.i64]
    assert run(backend, g.max(g.map(lambda x, y: x * y)), b, -2) == 0


def test_argmax_in_one_pass(backend):
    @g.reduce(identity=(-math.inf, -1), of=lambda x, i: (x, i))
    def argmax(a, b):
        return a if a[0] > b[0] or (a[0] == b[0] and a[1] < b[1]) else b

    x = np.random.default_rng(2).integers(0, 900, 40_000).astype(g.f32)
    for n in (5, 1000, len(x)):
        value, position = run(backend, argmax, x[:n], g.index(n))
        assert (value, position) == (x[:n].max(), x[:n].argmax())
        assert (value.dtype, position.dtype) == (g.f32, g.i64)
    assert run(backend, argmax, x[:0], g.index(0)) == (-math.inf, -1)


class Moments(NamedTuple):
    n: int
    mean: float
    m2: float


def merged(a, b):
    """Two identities would give 0 / 0 here, so padding with them would spoil the result."""
    n, gap = a.n + b.n, b.mean - a.mean
    return Moments(n, a.mean + gap * b.n / n, a.m2 + b.m2 + gap * gap * a.n * b.n / n)


def test_mean_and_variance_in_one_pass(backend):
    spec = g.reduce(merged, Moments(0, 0.0, 0.0), of=lambda x: (1, x, 0.0))
    x = np.random.default_rng(3).normal(1e6, 2, 3001)
    result = run(backend, spec, x)
    assert result.n == 3001 and (result.mean, result.m2 / 3001) == pytest.approx(
        (x.mean(), x.var()), rel=1e-9
    )
    assert result == spec.reference(x)


def test_any_function_may_combine(backend):
    x = np.arange(1, 500, dtype=g.u32)
    assert_same_bits(run(backend, g.reduce(operator.xor, 0), x), np.bitwise_xor.reduce(x))
    assert_same_bits(run(backend, g.reduce(max, 1000), x), g.u32(1000))
    assert_same_bits(run(backend, g.reduce(np.multiply, 1.0), x[:9]), 362880.0)

    def gcd(a, b):
        while b:
            a, b = b, a % b
        return a

    @g.reduce(gcd, 0)
    def common(x, *, k):
        return x * k

    assert run(backend, common, x[5:], k=21) == 21


def test_out_takes_a_0_d_array_and_nothing_else(backend):
    out = np.zeros(())
    with g.Kernel(total, backend) as kernel:
        assert kernel([1.0, 2.0], out=out) is out and out == 3
        for bad, error in [(np.zeros(1), ValueError), (np.zeros((), g.f32), TypeError)]:
            with pytest.raises(error, match="out has"):
                kernel([1.0], out=bad)
        assert kernel(2.5) == 2.5


def test_a_fault_in_a_reduction_is_raised(backend):
    with pytest.raises(IndexError, match="array index out of range"):
        run(backend, g.sum(lambda i, *, table: table[i]), g.index(5000), table=np.ones(4999))


def test_the_reference_has_the_kernels_bits_and_check_takes_a_reduction():
    x = noisy(3001)
    for spec in (squares, STANDARD["max"], STANDARD["all"]):
        assert_same_bits(spec.reference(x), spec(x))
        g.check(spec, x)
    assert_same_bits(total.reference(x.astype(g.f16)[:99]), total(x.astype(g.f16)[:99]))
    assert "(u8) -> u64" in total.inspect(g.u8)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: g.reduce(max, "a"), TypeError, "identity must be a number"),
        (lambda: g.reduce(max), TypeError, "identity must be a number"),
        (lambda: g.reduce(3, 0), TypeError, "combine must be a function"),
        (lambda: g.sum(np.ones(3)), TypeError, "needs a Python function"),
        (lambda: g.sum(block_size=0), ValueError, "block_size"),
        (lambda: g.reduce(max, (0, 0))([1]), g.CompileError, r"element is i64, but the identity is a tuple"),
        (lambda: g.reduce(lambda a, b: (a, b), 0)([1]), g.CompileError, "result of combine is a tuple"),
        (lambda: g.reduce(min, -1)(np.ones(1, g.u8)), g.CompileError, "-1 does not fit u8"),
        (lambda: g.map(lambda x: total(x))([1]), g.CompileError, "sum works on whole arrays"),
        (lambda: total([1], initial=0), TypeError, "no parameter 'initial'"),
    ],
)
def test_a_bad_reduction_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_an_infinite_identity_does_not_round_64_bit_integers(backend):
    spec = g.reduce(lambda a, b: a if a[0] > b[0] else b, (-math.inf, -1), of=lambda x, i: (x, i))
    x = np.array([2**60, 2**60 + 1, 2**60 - 1])
    assert run(backend, spec, x, g.index(3)) == spec.reference(x, g.index(3)) == (2**60 + 1, 1)
    assert run(backend, spec, x[:0], g.index(0)) == (-(2**63), -1)


def test_a_fault_with_no_line_points_to_the_users_function_or_to_none():
    with pytest.raises(g.CompileError, match=r"^\w+: np.bitwise_or is not defined for f64"):
        g.reduce(np.bitwise_or, 0)([1.5])
    with pytest.raises(g.CompileError, match=r"^test_reductions.py:\d+, in <lambda>"):
        g.reduce(lambda a: a, 0)([1])


def test_complex_extremes_are_numpys(backend):
    z = np.random.default_rng(0).integers(-3, 4, 600).astype(g.f32).view(g.c64)
    assert (run(backend, g.min(), z), run(backend, g.max(), z)) == (z.min(), z.max())
