"""Bad input gets a clear error before anything is written."""

from collections import deque

import numpy as np
import pytest

import gompute_py as g


@g.map
def shift(x: g.f32, y: g.f32, *, k: g.u8, gain: g.f32 = 1.0) -> g.f32:
    return (x + y + k) * gain


def read_only(array):
    array.flags.writeable = False
    return array


X = np.ones(8, g.f32)
GOOD = {"inputs": (X, X), "k": 1, "gain": 2.0}
CASES = {
    "narrowing": ({"inputs": (X, np.ones(8))}, TypeError, r"y is f64.*f32.*astype"),
    "strings": ({"inputs": (np.array(["a"] * 8), X)}, TypeError, "x has dtype <U1"),
    "objects": ({"inputs": (X.astype(object), X)}, TypeError, "x has dtype object"),
    "dates": ({"inputs": (X, np.zeros(8, "M8[s]"))}, TypeError, "y has dtype datetime64"),
    "none": ({"inputs": (X, None)}, TypeError, "y is a NoneType"),
    "complex list": ({"inputs": (X, [1j] * 8)}, TypeError, "y must be f32"),
    "ragged list": ({"inputs": (X, [[1], [1, 2]])}, ValueError, "y is not a regular array"),
    "mask": ({"inputs": (np.ma.array(X), X)}, TypeError, r"x is a masked array.*\.filled"),
    "mask in a list": ({"inputs": (X, [np.ma.array(X)])}, TypeError, "y is a masked array"),
    "mask in a deque": ({"inputs": (X, deque([np.ma.array(X)]))}, TypeError, "y is a masked array"),
    "shapes": ({"inputs": (X, X[:5])}, ValueError, r"x is \(8,\), y is \(5,\)"),
    "out too small": ({"inputs": (X[None].repeat(2, 0), X)}, ValueError, r"out has shape \(8,\).*\(2, 8\)"),
    "too few inputs": ({"inputs": (X,)}, TypeError, r"takes 2 inputs \(x, y\), and got 1"),
    "too many inputs": ({"inputs": (X, X, X)}, TypeError, "and got 3. Parameters and out= go by keyword"),
    "missing parameter": ({"k": ...}, TypeError, "missing the parameter 'k'"),
    "unknown parameter": ({"gain": ..., "gian": 2.0}, TypeError, "no parameter 'gian'.*k, gain"),
    "input given twice": ({"y": X}, TypeError, "the input y both by position and by name"),
    "float for integer": ({"k": 1.0}, TypeError, "k must be u8, not float 1.0"),
    "too large": ({"k": 256}, OverflowError, "k is 256, which does not fit u8"),
    "negative": ({"k": -1}, OverflowError, "k is -1, which does not fit u8"),
    "huge": ({"k": 2**64 + 1}, OverflowError, "does not fit u8"),
    "beyond f32": ({"gain": 1e39}, OverflowError, "gain is 1e[+]39, which does not fit f32"),
    "string parameter": ({"gain": "2"}, TypeError, "gain must be f32, not str '2'"),
    "array parameter": ({"gain": X}, TypeError, "gain must be f32, not ndarray"),
    "out dtype": ({"out": lambda out: out.view(g.i32)}, TypeError, "out has dtype int32.*float32"),
    "out byte order": ({"out": lambda out: out.view(">f4")}, TypeError, "out has dtype >f4"),
    "out shape": ({"out": lambda out: out[:4]}, ValueError, r"out has shape \(4,\)"),
    "out read-only": ({"out": lambda out: read_only(out[:])}, ValueError, "out is read-only"),
    "out list": ({"out": list}, TypeError, "out must be a NumPy array"),
    "out pair": ({"out": lambda out: (out, out)}, ValueError, "out must be one array"),
    "masked out's dtype": (
        {"out": lambda out: np.ma.array(out.view(g.i32))},
        TypeError,
        "out has dtype int32",
    ),
    "out repeats": ({"out": lambda out: np.ndarray(8, g.f32, out, strides=0)}, ValueError, "same memory"),
    "no out": ({"out": lambda out: None}, TypeError, "in place only with one input.*Pass out="),
}


@pytest.mark.parametrize(("changes", "error", "message"), CASES.values(), ids=CASES)
def test_a_bad_call_writes_nothing_and_leaves_the_handle_usable(backend, changes, error, message):
    out = np.zeros(8, g.f32)
    call = {name: value for name, value in (GOOD | changes).items() if value is not ...}
    inputs, given = call.pop("inputs"), call.pop("out", lambda out: out)(out)
    with g.Kernel(shift, backend) as kernel:
        kernel(X, X, k=1, gain=2.0)  # the CPU's native path must refuse it too
        with pytest.raises(error, match=message):
            kernel.run(*inputs, out=given, **call)
        assert not out.any()
        assert kernel(X, X, k=1).tolist() == [3] * 8


def test_in_place_needs_a_writable_array_of_the_results_dtype(backend):
    with g.Kernel(g.map(lambda x: x / 2), backend) as kernel:
        kernel.run(np.ones(4))
        for data, error, message in [
            (np.ones(4, g.i32), TypeError, "gives f64, which cannot replace int32 in place"),
            (read_only(np.ones(4)), ValueError, "x is read-only"),
            ([1.0] * 4, TypeError, "x must be a NumPy array"),
            ((1.0,) * 4, TypeError, "x must be a NumPy array"),
            (1.0, TypeError, "x must be a NumPy array"),
        ]:
            with pytest.raises(error, match=message):
                kernel.run(data)
            assert np.all(np.asarray(data) == 1)


def test_outputs_must_be_a_tuple_of_separate_arrays_of_one_shape(backend):
    x, out = np.ones(4), np.zeros(8)
    with g.Kernel(g.map(lambda x: (x, x)), backend) as kernel:
        kernel(x)
        for given, error, message in [
            (out[:4], TypeError, "must be a tuple of 2 arrays"),
            ([out[:4], out[4:]], TypeError, "must be a tuple of 2 arrays"),
            ((out[:4],), ValueError, "must be a tuple of 2 arrays"),
            ((out[:4], out[3:7]), ValueError, "overlap"),
            ((out[:4], out[4:].reshape(1, 4)), ValueError, "have shapes"),
            ((out[:4], read_only(out[4:])), ValueError, r"out\[1\] is read-only"),
        ]:
            with pytest.raises(error, match=message):
                kernel.run(x, out=given)
    assert not out.any()


def test_a_closed_handle_refuses_calls_and_closes_again(backend):
    kernel = g.Kernel(shift, backend)
    kernel(X, X, k=1)
    run = kernel.run
    kernel.close()
    kernel.close()
    out = np.zeros(8, g.f32)
    for use in (lambda: kernel(X, X, k=1), lambda: run(X, X, out=out, k=1), kernel.__enter__):
        with pytest.raises(ValueError, match="is closed"):
            use()
    assert not out.any()


@pytest.mark.parametrize(
    ("device", "error"),
    [(99, ValueError), (2**70, ValueError), (-1, ValueError), ("0", TypeError), (0.0, TypeError)],
)
def test_a_wrong_device_number(backend, device, error):
    with pytest.raises(error, match="device"):
        g.Kernel(shift, backend, device=device)


def test_a_fault_inside_the_kernel_is_raised_and_then_cleared(backend):
    def steps(n):
        total = 0
        for _ in range(0, 10, n):
            total += 1
        return total

    with g.Kernel(g.map(steps), backend) as kernel:
        for _ in range(2):
            assert kernel(np.arange(1, 100)).tolist() == [len(range(0, 10, n)) for n in range(1, 100)]
            with pytest.raises(ValueError, match=r"steps: range\(\) got a step of zero"):
                kernel(np.arange(-90, 9))
