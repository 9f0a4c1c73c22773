"""Strides, broadcasting and overlap give NumPy's result."""

import numpy as np
import pytest

import gompute_py as g
from tests.support import assert_same_bits, run

subtract = g.map(lambda a, b: a - b)


def random_view(rng, shape, dtype):
    """An array of that shape, in any axis order, with gaps and with reversed axes."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 1, -1, 2, -3], len(shape))
    base = rng.integers(0, 100, [shape[axis] * abs(steps[axis]) for axis in order]).astype(dtype)
    return base.transpose(np.argsort(order))[(*(slice(None, None, int(step)) for step in steps), ...)]


@pytest.mark.parametrize("dtype", [g.u8, g.f32, g.c128])
def test_random_layouts_and_broadcasts(backend, dtype):
    rng = np.random.default_rng(11)
    with g.Kernel(subtract, backend) as kernel:
        for _ in range(80):
            shape = rng.choice([1, 2, 3], rng.integers(0, 7)).tolist()
            if shape:
                shape[rng.integers(len(shape))] = rng.choice([5, 64, 300, 1500] if len(shape) < 4 else [4, 7])
            a, b = (
                random_view(rng, [n if rng.random() < 0.7 else 1 for n in shape][rng.integers(2) :], dtype)
                for _ in range(2)
            )
            assert_same_bits(kernel(a, b), a - b)
            out = random_view(rng, shape, dtype)
            untouched = out.base.sum() - out.sum()
            kernel.run(a, b, out=out)
            assert_same_bits(out, np.broadcast_to(a - b, shape))
            assert (out.base.sum() - out.sum()) == untouched


def test_threads_split_a_strided_array_anywhere(monkeypatch):
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", "7")
    rng = np.random.default_rng(5)
    for shape in [(1001, 1003), (300_001, 3), (41, 43, 509)]:
        a, b = random_view(rng, shape, g.f32), random_view(rng, shape[-1:], g.f32)
        assert_same_bits(run("cpu", subtract, a, b), a - b)


def test_more_broadcast_axes_than_a_launch_carries(backend):
    a, b = np.arange(16).reshape(2, 1, 2, 1, 2, 1, 2), np.arange(27).reshape(3, 1, 3, 1, 3, 1)
    assert_same_bits(run(backend, subtract, a, b), a - b)


@pytest.mark.parametrize("n", [2, 300])
def test_an_output_may_overlap_its_inputs(backend, n):
    with g.Kernel(subtract, backend) as kernel:
        for views in (
            lambda x: (x, x.T, x),
            lambda x: (x, x[0], x),
            lambda x: (x[1:], x[:-1], x[1:]),
            lambda x: (x[:-1], x[:-1], x[1:]),
            lambda x: (x[::-1], x, x),
        ):
            x = np.arange(n * n).reshape(n, n) ** 2
            a, b, out = views(x)
            expected = a - b
            kernel.run(a, b, out=out)
            assert_same_bits(out, expected)


def test_an_output_may_overlap_an_input_of_another_size(backend):
    with g.Kernel(g.map(lambda x: g.i64(x) + 1), backend) as kernel:
        for _ in range(2):
            out = np.zeros(1000, g.i64)
            x = out.view(g.i32)[:1000]
            x[:] = np.arange(1000)
            kernel.run(x, out=out)
            assert_same_bits(out, np.arange(1000) + 1)


def test_inputs_may_be_read_only_byte_swapped_or_misaligned(backend):
    records = np.zeros(200, [("tag", "u1"), ("value", "f8")])
    records["value"] = np.arange(200)
    shifted = np.frombuffer(b"\0" + np.arange(200.0).tobytes(), g.f64, offset=1)
    with g.Kernel(g.map(lambda x: x * 2), backend) as kernel:
        for x in (np.arange(200.0), records["value"], shifted, np.arange(200, dtype=">f8")):
            assert_same_bits(kernel(x), np.arange(200.0) * 2)
        kernel.run(records["value"])
    assert_same_bits(records["value"], np.arange(200.0) * 2)
    assert not records["tag"].any()


def test_a_result_follows_fortran_inputs(backend):
    a = np.asfortranarray(np.arange(12.0).reshape(3, 4))
    result = run(backend, subtract, a, 1.0)
    assert result.flags.f_contiguous
    assert_same_bits(result, a - 1)
