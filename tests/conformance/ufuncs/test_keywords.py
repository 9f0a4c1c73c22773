"""A map's `where=`, `dtype=` and `casting=`, beyond what the comparison with NumPy covers."""

import math

import numpy as np
import pytest

import gompute_py as g
from gompute_py.dispatch import transfers
from gompute_py.dispatch.dispatcher import Dispatcher
from tests.support import DTYPES, assert_same_bits, edge_values, run

add = g.map(lambda x, y: x + y)
same = g.map(lambda x: x)


@g.map
def checked_root(x):
    if x < 0:
        raise ValueError(f"{x} is negative")
    return math.sqrt(x), x > 4


@g.map
def collatz(n):
    steps = 0
    while n != 1:  # It never ends for 0.
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return steps


def test_an_element_that_is_left_out_cannot_raise_or_loop(any_target):
    x = np.arange(-50.0, 50.0)[np.random.default_rng(0).permutation(100)]
    roots, large = run(any_target, checked_root, x, where=x >= 0)
    assert_same_bits(roots, np.sqrt(np.maximum(x, 0)))
    assert_same_bits(large, x > 4)
    n = np.arange(70) % 4
    assert run(any_target, collatz, n, where=n > 0).tolist() == [[0, 0, 1, 7][k] for k in n]


def test_the_first_selected_element_that_raises_is_named_and_its_input_survives(backend):
    x = np.array([[-1.0, 4.0], [-2.0, -3.0]])
    with (
        g.Kernel(checked_root, backend) as kernel,
        pytest.raises(ValueError, match=r"-2\.0 is neg") as caught,
    ):
        kernel(x, out=(x, np.zeros((2, 2), bool)), where=[[False, True], [True, True]], casting="no")
    assert "index (1, 0)" in caught.value.__notes__[0] and x[0, 1] == 4


def test_an_error_names_the_element_as_dtype_has_cast_it():
    halved = g.map(lambda x: checked_root(x)[0] / 2)
    with pytest.raises(ValueError) as caught:
        halved(np.array([-1e-60, -2.0]), dtype=g.f32)  # The first becomes -0.
    assert "index (1,)" in caught.value.__notes__[-1]


def test_a_mask_may_be_the_output(backend):
    for out_dtype, keywords in ((bool, {}), (g.u8, {"casting": "safe"})):
        flags, x = np.arange(70) % 3 == 0, np.arange(70)
        expected = flags & (x[::-1] % 2 == 0)
        run(backend, lambda x: x % 2 == 0, x, out=flags.view(out_dtype)[::-1], where=flags[::-1], **keywords)
        assert_same_bits(flags, expected)


def test_run_works_in_place_under_a_mask_and_with_a_cast(backend):
    x = np.arange(6, dtype=g.f32)
    with g.Kernel(g.map(lambda x: x * np.float64(2)), backend) as kernel:
        with pytest.raises(TypeError, match="cannot be cast from float64 to float32 with casting='safe'"):
            kernel.run(x, casting="safe")
        kernel.run(x, where=x > 2, casting="same_kind")
    assert x.tolist() == [0, 1, 2, 6, 8, 10]


def test_device_arrays_and_launch(backend):
    x, mask = np.arange(-6.0, 6.0).reshape(3, 4), np.array([True, False, True, False])
    with g.Kernel(add, backend) as kernel:
        there, flags, out = (g.to_device(array, backend) for array in (x, mask, np.full((3, 4), 9.0)))
        assert_same_bits(kernel(there, there, where=flags).to_host(), np.where(mask, 2 * x, 0))
        kernel.launch(there, there, out=out, where=flags)
        kernel.synchronize()
        assert_same_bits(out.to_host(), np.where(mask, 2 * x, 9))
        narrow = g.to_device(np.full((3, 4), 9, g.i8), backend)
        kernel(there, 0.5, out=narrow, where=flags, dtype=g.f32, casting="unsafe")
        kernel(there, 0.5, out=narrow, where=False, casting="unsafe")
        assert_same_bits(narrow.to_host(), np.where(mask, x + 0.5, 9).astype(g.i8))
        with pytest.raises(ValueError, match="a result must be cast, which needs a copy"):
            kernel.launch(there, there, out=narrow, casting="unsafe")


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.sampled(every=7)
def test_a_call_casts_as_a_kernel_does_wherever_its_arrays_are(backend, source):
    x = edge_values(source)
    if source is g.f64:  # Each would round twice on its way to f16 through f32.
        x = np.concatenate([x, 1 + 2.0**-11 + np.array([-1e-12, 0, 1e-12]), [65519.999999, 2.0**-25 + 1e-20]])
    targets = [g.bool_, g.i8, g.u32, g.i64, g.u64, g.f16, g.f32, g.c64]
    reals = x.real if x.dtype.kind == "c" else x
    expected = g.map(lambda z, x: (g.bool_(z), *[t(x) for t in targets[1:-1]], g.c64(z)))(x, reals)
    with g.Kernel(same, backend) as kernel:
        for target, right in zip(targets, expected, strict=True):
            assert_same_bits(kernel(x, out=np.empty(len(x), target), casting="unsafe"), right, x)
            assert_same_bits(kernel(x, dtype=target, casting="unsafe"), right, x)
            result = kernel(g.to_device(x, backend), dtype=target, casting="unsafe")
            assert_same_bits(result.to_host(), right, x)


def test_large_host_arrays_go_in_pieces_with_their_mask_and_casts(gpu, monkeypatch):
    monkeypatch.setattr(transfers, "is_large", lambda size: size >= 64)
    x = np.linspace(-300, 300, 1000)
    out, expected = np.full(1000, 7, g.i8), np.where(x > -200, np.clip(x, -128, 127).astype(g.i8), 7)
    assert_same_bits(run(gpu, same, x, out=out, where=x > -200, dtype=g.i8, casting="unsafe"), expected)


def test_dtype_casts_the_inputs_that_can_take_it():
    x, i = np.array([0.1, 0.7]), np.array([1, 0])
    assert add(np.array([200], g.u8), 100, dtype=g.i32).tolist() == [300]
    assert_same_bits(g.map(lambda x, i: x * (3, 5)[i])(x, i, dtype="f4"), x.astype(g.f32) * g.f32([5, 3]))
    assert_same_bits(g.map(lambda x: 1.0 if x > 0.5 else 0.0)(x, dtype=g.f32), g.f32([0, 1]))
    assert_same_bits(add(g.index(300), 0, dtype=g.i8), np.arange(300).astype(g.i8))
    with pytest.raises(TypeError, match="gives f64, and no cast of its inputs makes it give i64"):
        g.map(lambda x: x / 2)(i, dtype=int)


def test_casting_lets_an_annotated_input_be_narrowed():
    @g.map
    def double(x: g.f32):
        return x * 2

    assert_same_bits(double(np.array([0.1]), casting="same_kind"), g.f32([0.2]))
    with pytest.raises(TypeError, match="Pass casting='unsafe'"):
        double(np.array([1j]), casting="same_kind")


def test_a_plan_holds_to_the_values_of_the_keywords(monkeypatch):
    x = np.array([1.5, 2.5])
    calls = [{"dtype": dtype} for dtype in (g.f32, g.f16, "f4", "f2", np.dtype("f4"), np.dtype("f8"), None)]
    calls += [{"where": where} for where in (True, False, np.True_, np.array([True, False]))]
    expected = [add(x, x, **keywords) for keywords in calls]
    add(x, x, dtype=g.i8, casting="unsafe")
    with pytest.raises(TypeError, match="casting='safe'"):
        add(x, x, dtype=g.i8, casting="safe")
    monkeypatch.delattr(Dispatcher, "call")
    for keywords, right in zip(calls, expected, strict=True):
        assert_same_bits(add(x, x, **keywords), right)
        assert_same_bits(right, np.add(x, x, out=np.zeros_like(right), **keywords))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"where": [True] * 3}, ValueError, r"do not broadcast: x is \(4,\), y is \(4,\), where is \(3,\)"),
        (
            {"where": np.ones((2, 4), bool)},
            ValueError,
            r"out has shape \(4,\), and the result has shape \(2, 4",
        ),
        ({"where": np.ones(4, int)}, TypeError, "where is i64"),
        ({"dtype": g.i32}, TypeError, "x cannot be cast from float64 to int32 with casting='same_kind'"),
        ({"dtype": g.c64}, TypeError, "the result cannot be cast from complex64 to float64"),
        ({"dtype": "M8[s]"}, TypeError, "dtype must be a type of number"),
        ({"dtype": object}, TypeError, "dtype must be a type of number"),
        ({"casting": "wild"}, ValueError, "casting must be one of 'no', 'equiv'"),
        ({"casting": None}, TypeError, "casting must be a string"),
    ],
)
def test_a_bad_keyword_writes_nothing(backend, keywords, error, message):
    x, out = np.ones(4), np.zeros(4)
    for call in (lambda *args, **kw: run(backend, add, *args, **kw), add.reference):
        with pytest.raises(error, match=message):
            call(x, x, out=out, **keywords)
    assert not out.any()


def test_reference_and_check_follow_the_keywords():
    x = np.array([-1.0, 2.0, 9.0])
    out = add.reference(x, 0.1, out=np.full(3, 7.0), where=x > 0, dtype=g.f32)
    assert out.tolist() == [7, g.f32(2) + g.f32(0.1), g.f32(9) + g.f32(0.1)]
    assert checked_root.reference(x, where=x > 0)[0].tolist() == [0, math.sqrt(2), 3]
    g.check(checked_root, x, where=x > 0)
    g.check(g.map(lambda x: int(x) * 100), x, dtype=g.i8)


def test_an_input_named_as_a_keyword_wins():
    assert g.map(lambda x, where, dtype=1: x + where + dtype)(1, where=2, dtype=4) == 7
