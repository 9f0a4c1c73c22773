"""`fuse`: several specs as one loop."""

import re

import numpy as np
import pytest

import gompute_py as g
from tests.support import assert_same_bits, run

X = np.linspace(-4, 4, 333, dtype=g.f32)


@g.map
def scale(x: g.f32, *, k: g.f32 = 2) -> g.f32:
    return x * k


@g.map
def shift(x: g.f32, *, by: g.f32) -> g.f32:
    return x + by


@g.map
def relu(x: g.f32) -> g.f32:
    return x if x > 0 else 0


def test_stages_run_in_order_with_their_own_casts_and_parameters(backend):
    def quantise(x) -> g.u8:
        return x * 100

    fused = g.fuse(scale, shift, relu, quantise, lambda q: (q, q + 200), lambda a, b: a / b)
    q = g.map(quantise)(relu(shift(scale(X), by=-1)))
    with np.errstate(all="ignore"):
        assert_same_bits(run(backend, fused, X, by=-1), q / (q + 200))
    assert_same_bits(run(backend, g.fuse(scale, g.fuse(scale, relu)), X, k=3), np.maximum(X * 3 * 3, 0))
    assert_same_bits(g.fuse(scale, shift).reference(X, by=1), X * 2 + 1)


def test_the_last_stage_may_reduce_or_count(backend):
    assert_same_bits(run(backend, g.fuse(scale, relu, g.sum(lambda y: y * y)), X), g.sum()(relu(X * 2) ** 2))
    assert run(backend, g.fuse(relu, lambda y: y > 0, g.bincount(bins=2)), X).tolist() == [167, 166]


def test_three_maps_are_one_launch_with_no_buffer_between(drivers, gpu):
    data = X.copy()
    with g.Kernel(g.fuse(scale, shift, relu), gpu) as kernel:
        live = drivers[gpu].live_allocations
        kernel.run(data, by=1)
        assert len(drivers[gpu].launches) == 1 and drivers[gpu].live_allocations <= live + 1
    assert_same_bits(data, np.maximum(X * 2 + 1, 0))


@pytest.mark.parametrize("target", ["native", "sm_75"])
def test_three_maps_compile_to_the_code_of_one_written_by_hand(target):
    def by_hand(x: g.f32, *, k: g.f32, by: g.f32) -> g.f32:
        y = x * k + by
        return y if y > 0 else 0

    specs = g.fuse(scale, shift, relu, name="same"), g.map(by_hand, name="same")
    fused, written = (re.sub(r"\s+", " ", spec.compile(target).assembly) for spec in specs)
    assert fused == written


def test_stages_that_do_not_fit_are_refused():
    def other(x, *, k: g.i8):
        return x

    for make, error, message in [
        (g.fuse, TypeError, "at least one"),
        (lambda: g.fuse(scale, 3), TypeError, "needs a Python function"),
        (lambda: g.fuse(g.sum(), scale), TypeError, "sum> cannot be fused there"),
        (lambda: g.fuse(scale, g.gather()), TypeError, "gather> cannot be fused there"),
        (lambda: g.fuse(scale, other), TypeError, "disagree about what k is"),
        (lambda: g.fuse(scale, lambda x, *, k=3: x)(X), TypeError, "missing the parameter 'k'"),
        (lambda: g.fuse(scale, lambda a, b: a)(X), g.CompileError, "missing a required argument: 'b'"),
        (lambda: g.fuse(lambda x: g.f64(x), scale)(X), g.CompileError, "'x' of scale is f32, and got f64"),
    ]:
        with pytest.raises(error, match=message):
            make()


def test_the_first_stages_dtypes_carry_over():
    square = g.map(lambda x: x * x, dtypes=[g.i16])
    assert all("(i16) ->" in spec.inspect() for spec in (g.fuse(square, square), g.sum(square)))
    assert "(u8) ->" in g.fuse(square, square, dtypes=[g.u8]).inspect()
