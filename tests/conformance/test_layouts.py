"""Strides, broadcasting and overlap give NumPy's result."""

import array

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
@pytest.mark.sampled(every=3)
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


@pytest.mark.parametrize("dtype", [g.u8, g.f32, g.c128])
@pytest.mark.parametrize("shape", [(32, 32), (333, 3), (9, 70), (7, 50, 5), (3, 4, 200, 3), (40, 900, 11)])
def test_short_rows_with_operands_that_are_contiguous_across_some_axes(monkeypatch, shape, dtype):
    monkeypatch.setenv("GOMPUTE_NUM_THREADS", "3")
    rng = np.random.default_rng(2)

    def padded(axis):
        """Return a view that is contiguous within each index of `axis`, and the array behind it."""
        base = rng.integers(0, 100, [n + (k == axis + 1) for k, n in enumerate(shape)]).astype(dtype)
        return base[tuple(map(slice, shape))], base

    with g.Kernel(subtract, "cpu") as kernel:
        for a_axis, out_axis in np.ndindex(len(shape), len(shape)):
            (a, _), (out, base) = padded(a_axis), padded(out_axis)
            for b in (a[(0,) * (len(shape) - 1)], a[..., :1], a[:1], a[::-1]):
                expected = base.copy()
                expected[tuple(map(slice, shape))] = a - b
                kernel.run(a, b, out=out)
                assert_same_bits(base, expected)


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


def test_random_overlaps_match_numpy(backend):
    rng = np.random.default_rng(12)

    def view(base, shape):
        """Any window of `base`, turned either way, in either direction."""
        base = base.T if rng.random() < 0.3 else base
        steps = rng.choice([1, 1, -1, 2], 2)
        starts = rng.integers(0, 3, 2)
        return base[:: steps[0], :: steps[1]][starts[0] :, starts[1] :][: shape[0], : shape[1]]

    with g.Kernel(subtract, backend) as kernel:
        for _ in range(60):
            ours, shape = rng.integers(0, 1000, (150, 150)), rng.integers(1, 72, 2)
            theirs, state = ours.copy(), rng.bit_generator.state
            for base, function in ((ours, kernel), (theirs, np.subtract)):
                rng.bit_generator.state = state
                a, b, out = (
                    view(base, shape),
                    view(base, [shape[0] if rng.random() < 0.7 else 1, shape[1]]),
                    view(base, shape),
                )
                function(a, b, out=out)
            assert_same_bits(ours, theirs)


class OnlyDLPack:
    def __init__(self, array, device=(1, 0)):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: device


def test_anything_with_the_buffer_protocol_or_dlpack(backend, tmp_path):
    mapped = np.memmap(tmp_path / "data", g.u8, "w+", shape=3)
    mapped[:] = 1, 2, 3
    plain = np.array([1, 2, 3], g.u8)
    writable = [bytearray(plain), array.array("B", plain), memoryview(plain.copy()), mapped]
    with g.Kernel(g.map(lambda x: x * 2), backend) as kernel:
        for x in [bytes(plain), OnlyDLPack(plain), np.memmap(tmp_path / "data", g.u8, "r"), *writable]:
            result = kernel(x)
            assert type(result) is np.ndarray
            assert_same_bits(result, plain * 2)
        for x in writable:
            kernel.run(x)
            assert list(x) == [2, 4, 6]
        assert_same_bits(kernel(np.array([1], ">u2")), np.array([2], g.u16))
        with pytest.raises(TypeError, match="x is in a GPU's memory"):
            kernel(OnlyDLPack(plain, device=(8, 0)))  # Metal's


def test_a_torch_tensor_is_read_and_written_in_place(torch):
    tensor = torch.arange(6.0).reshape(2, 3).T
    subtract(tensor, 1, out=tensor)
    assert tensor.tolist() == [[-1, 2], [0, 3], [1, 4]]
    assert subtract(torch.ones(2, requires_grad=True), 1).requires_grad
    with pytest.raises(TypeError, match="a cannot be read as an array"):
        subtract(torch.ones(2, dtype=torch.float8_e4m3fn), 1)


def test_a_transposed_input_may_be_the_output(backend):
    for x in (np.arange(4).reshape(2, 2), np.arange(10**6).reshape(1000, 1000)):
        expected = x + x.T
        run(backend, lambda a, b: a + b, x, x.T, out=x)
        assert_same_bits(x, expected)


def test_long_inputs_are_cast_in_pieces(backend):
    def add(a: g.f64, b: g.f64):
        return a + b

    rng = np.random.default_rng(13)
    for shape in [(300_001,), (7, 50_001), (5, 300, 201)]:
        a, b = random_view(rng, shape, ">i4"), random_view(rng, shape[-1:], g.f32)
        out = random_view(rng, shape, g.f64)
        assert_same_bits(run(backend, add, a, b, out=out), a.astype(g.f64) + b)


def test_as_many_axes_as_numpy_allows(backend):
    x = np.arange(4).reshape(2, *[1] * 62, 2)
    assert run(backend, subtract, x, x.T).ravel().tolist() == [0, -1, 1, 0]
