"""A map's `reduce`, `accumulate` and `outer`."""

import functools
import inspect
import itertools
import pickle

import numpy as np
import pytest

import gompute_py as g
from tests.support import assert_same_bits


@g.map
def smooth(level, x, *, alpha=0.25):
    return level + alpha * (x - level)


@g.map
def bounded_sum(total: g.i64, x: g.u8) -> g.i64:
    if total + x > 500:
        raise OverflowError("the total is too large")
    return total + x


subtract = g.map(lambda x, y: x - y)
X = np.random.default_rng(0).normal(size=(70, 3, 41)).astype(g.f32)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_fold_has_the_bits_of_a_loop_from_the_left(any_target, axis):
    step = functools.partial(smooth.__wrapped__, alpha=0.5)
    expected = np.moveaxis(np.array(list(itertools.accumulate(np.moveaxis(X, axis, 0), step))), 0, axis)
    with g.Kernel(smooth, any_target) as kernel:
        assert_same_bits(kernel.accumulate(X, axis=axis, alpha=0.5), expected)
        assert_same_bits(kernel.reduce(X, axis=axis, alpha=0.5), np.take(expected, -1, axis))


def test_one_long_row_gives_a_scalar(backend):
    x = X.ravel()
    with g.Kernel(subtract, backend) as kernel:
        result = kernel.reduce(x)
        assert type(result) is g.f32 and result == np.subtract.reduce(x)
        assert kernel.reduce(X, axis=None) == result and kernel.reduce(g.index(5)) == -10


def test_a_mask_needs_no_initial_value_unless_it_leaves_a_slice_empty(backend):
    x, out = np.arange(6.0).reshape(2, 3), np.full(2, 9.0)
    with g.Kernel(subtract, backend) as kernel:
        assert kernel.reduce(x, axis=1, where=[False, True, True]).tolist() == [-1, -1]
        with pytest.raises(ValueError, match="no element to start from"):
            kernel.reduce(x, axis=1, where=x < 3, out=out)
        assert out.tolist() == [9, 9]
        assert kernel.reduce(x, axis=1, where=x < 3, initial=10).tolist() == [7, 10]


def test_annotations_give_the_total_a_type_of_its_own_and_a_raise_reaches_the_caller(backend):
    x = np.array([200, 200, 50, 200], g.u8)
    with g.Kernel(bounded_sum, backend) as kernel:
        assert_same_bits(kernel.accumulate(x[:3]), np.array([200, 400, 450]))
        with pytest.raises(OverflowError, match="too large"):
            kernel.reduce(x)
        assert kernel.reduce(x, where=x < 100, initial=1) == 51


def test_device_arrays_launch_and_work_in_place(backend):
    x = X[:5, 0]
    with g.Kernel(subtract, backend) as kernel:
        there, out = g.to_device(x, backend), kernel.alloc(5, g.f32)
        kernel.reduce.launch(there, axis=1, out=out)
        kernel.synchronize()
        assert_same_bits(out.to_host(), np.subtract.reduce(x, axis=1))
        assert kernel.reduce(there[0]) == np.subtract.reduce(x[0])
        assert_same_bits(kernel.outer(out, there[0]).to_host(), np.subtract.outer(out.to_host(), x[0]))
        assert_same_bits(kernel.outer(g.f32(2), out).to_host(), 2 - out.to_host())
        kernel.accumulate(there, out=there[::-1])
        assert_same_bits(there.to_host()[::-1], np.subtract.accumulate(x))
    for method in (kernel.reduce, kernel.accumulate):
        with pytest.raises(ValueError, match="is closed"):
            method(x)


def test_a_fold_can_be_tuned(gpu):
    with g.Kernel(subtract, gpu) as kernel:
        assert kernel.reduce.tune(X[:4, 0], block_size=[32]).block_size == 32


def test_the_methods_are_specs():
    x = X[:4, :, :5]
    g.check(smooth.reduce, x, axis=(0, 2), where=x > -1, initial=0.5, keepdims=True, alpha=0.1)
    g.check(smooth.accumulate, x, axis=-1)
    assert pickle.loads(pickle.dumps(smooth.reduce)) is smooth.reduce
    local = g.map(lambda x, y: x - 2 * y)
    assert pickle.loads(pickle.dumps(g.Kernel(local, "cpu").reduce))([9, 1, 2]) == 3
    assert g.map(lambda x, y, *, array: x + y + array).reduce([1, 2], array=4) == 7
    assert "alpha=0.25" in str(inspect.signature(smooth.accumulate))
    assert repr(smooth.reduce).startswith("<gompute_py.map.reduce smooth.reduce(array, *, axis=0")
    assert smooth.reduce.compile("sm_80", g.f32).code != smooth.compile("sm_80", g.f32).code


class Wrapped:
    def __array_ufunc__(self, ufunc, method, *inputs):
        return ufunc(*(np.ones(3) if x is self else x for x in inputs))


def test_what_cannot_be_folded_is_refused():
    x = np.ones(3)
    for call, error, message in [
        (lambda: subtract.outer(x, Wrapped()), TypeError, "cannot be given more axes"),
        (lambda: g.map(lambda x: x).reduce(x), ValueError, "only a map of two inputs"),
        (lambda: g.map(lambda x, y, z: x).outer(x, x), ValueError, "only a map of two inputs"),
        (lambda: g.map(lambda x, y: (x, y)).accumulate(x), ValueError, "gives a tuple"),
        (lambda: g.map(lambda x, y: x < y).reduce(x), TypeError, "gives bool_ for f64 and f64"),
        (lambda: subtract.reduce(x, 0), TypeError, "Pass axis= by keyword"),
        (lambda: subtract.reduce(x[:0]), ValueError, "Pass initial="),
        (lambda: subtract.reduce(x, initial=x), ValueError, "initial must be one number"),
        (lambda: subtract.reduce([1, 2], initial=0.5), TypeError, "initial must be i64, not float"),
        (lambda: subtract.reduce(np.ones(2, g.i8), initial=np.int64(300)), OverflowError, "does not fit i8"),
        (lambda: g.sum().reduce, AttributeError, "no map of elements"),
        (lambda: g.gather().outer(x, x), TypeError, "no map of elements"),
        (lambda: g.fuse(subtract.reduce, lambda x: x), TypeError, "cannot be fused"),
    ]:
        with pytest.raises(error, match=message):
            call()
