"""Once a kind of call has been checked, no other length or shape of its rank is checked again."""

import enum
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import gompute_py as g
from gompute_py.dispatch.dispatcher import Dispatcher
from tests.support import assert_same_bits

SHAPES = [(3, 4), (3, 4), (5, 2), (1, 7), (6, 1), (1, 1), (40, 60)]


class Sign(enum.Enum):
    PLUS = "+"
    MINUS = "-"


@dataclass
class Line:
    slope: g.f32
    offsets: tuple[int, g.f16]
    sign: Sign


def values(*shape, dtype=g.f32):
    return (np.arange(np.prod(shape)) % 7 + 1).astype(dtype).reshape(shape)


def indices(count, length):
    return np.arange(count) * 5 % length


@g.map
def annotated(x: g.f32, y: g.f32):
    return x * y + x


@g.map
def line(x, *, p: Line):
    return x * p.slope + p.offsets[0] + (p.offsets[1] if p.sign is Sign.PLUS else -p.offsets[1])


@g.raw
def accumulate(x: g.Array[g.f32], out: g.Array[g.f32], *, k: g.f32):
    i = g.block_idx().x * g.block_dim().x + g.thread_idx().x
    if i < len(x):
        out[i] += k * x[i]


blend = g.map(lambda x, y: x * y + x)

# Each gives a spec, its inputs, its parameters and the shape and dtype of `out`, for `put` to place arrays.
CASES = {
    "two arrays": lambda put, m, n: (blend, [put(values(m, n)), put(values(m, n))], {}, values(m, n)),
    "a Python number": lambda put, m, n: (blend, [put(values(m, n)), m + 0.5], {}, values(m, n)),
    "an annotated number": lambda put, m, n: (annotated, [put(values(m, n)), n], {}, values(m, n)),
    "a NumPy scalar": lambda put, m, n: (blend, [g.f32(m), put(values(m, n))], {}, values(m, n)),
    "a row": lambda put, m, n: (blend, [put(values(m, n)), put(values(n))], {}, values(m, n)),
    "a column and a row": lambda put, m, n: (blend, [put(values(m, 1)), put(values(n))], {}, values(m, n)),
    "slices": lambda put, m, n: (
        blend,
        [put(values(m + 2, n + 2))[1:-1, 2:], put(values(m, 2 * n))[::-1, ::2]],
        {},
        values(m, n),
    ),
    "an index": lambda put, m, n: (blend, [put(values(m, n)), g.index(n, g.f32)], {}, values(m, n)),
    "a dataclass": lambda put, m, n: (
        line,
        [put(values(m, n))],
        {"p": Line(m / 2, (n, 0.25 * m), list(Sign)[m % 2])},
        values(m, n),
    ),
    "a table": lambda put, m, n: (
        g.map(lambda i, *, t: t[i]),
        [put(indices(m, n))],
        {"t": put(values(n))},
        values(m),
    ),
    "a sum": lambda put, m, n: (g.sum(), [put(values(m, n))], {}, values(1)[0, ...]),
    "a gather": lambda put, m, n: (g.gather(), [put(values(n)), put(indices(m, n))], {}, values(m)),
    "a scatter": lambda put, m, n: (g.scatter(), [put(values(m)), put(indices(m, n))], {}, values(n)),
    "a bincount": lambda put, m, n: (g.bincount(bins=99), [put(indices(m, n))], {}, np.ones(99, g.i64)),
    "a cast": lambda put, m, n: (annotated, [put(values(m, n, dtype=g.i16)), 2.0], {}, values(m, n)),
}
WAYS = [
    "call on the host",
    "run on the host",
    "call on the device",
    "run on the device",
    "launch on the device",
]


@pytest.fixture
def checked(monkeypatch):
    """A list that gains an item for each call that takes the checked path."""
    calls, call = [], Dispatcher.call
    monkeypatch.setattr(Dispatcher, "call", lambda *args: calls.append(args[2]) or call(*args))
    return calls


def on_host(array):
    return array.to_host() if isinstance(array, g.DeviceArray) else array


@pytest.mark.parametrize("case", CASES)
def test_a_kind_of_call_is_checked_once(backend, checked, case):
    spec = CASES[case](np.asarray, 1, 1)[0]
    with g.Kernel(spec, backend) as kernel:
        for way in WAYS[: -1 if case == "a cast" else None]:  # A launch makes no copy, and so no cast.
            checked.clear()
            put = (lambda array: g.to_device(array, backend)) if "device" in way else np.array
            for m, n in SHAPES[: None if backend == "cpu" or case == "a sum" else -1]:
                _, inputs, params, out = CASES[case](put, m, n)
                expected = spec.reference(*inputs, out=out.copy(), **params)
                if way.startswith("call") and case != "a scatter":
                    result = kernel(*inputs, **params)
                else:
                    getattr(kernel, way.split()[0], kernel)(*inputs, out=(result := put(out)), **params)
                assert_same_bits(on_host(result), expected, what=f"{way} at {m, n}")
            assert len(checked) == 1, way


def test_a_raw_kernel_is_checked_once_whatever_its_grid(backend, checked):
    with g.Kernel(accumulate, backend) as kernel:
        for way in ("host", "device", "launch"):
            checked.clear()
            put = np.array if way == "host" else lambda array: g.to_device(array, backend)
            for m, n in SHAPES[:-1]:
                launcher, x, out = kernel[m, n + 1], put(values(m * n)), put(values(m * n))
                (launcher.launch if way == "launch" else launcher)(x, out, k=m)
                assert_same_bits(on_host(out), values(m * n) * (m + 1))
            assert len(checked) == 1, way


def test_a_layout_that_takes_several_launches_is_checked_once_whatever_its_length(backend, checked):
    with g.Kernel(blend, backend) as kernel:
        for n in (3, 4, 5):
            x, y = values(*(2, 1) * 4, n), values(*(1, 2) * 4, 1)
            assert_same_bits(kernel(g.to_device(x, backend), g.to_device(y, backend)).to_host(), x * y + x)
        assert len(checked) == 1


def test_a_call_returns_its_out_arrays_as_it_would_new_ones():
    pair, a, b = g.map(lambda x: (x, -x)), np.zeros(3), np.zeros(3)
    for _ in range(3):
        assert blend(np.ones(3), 1.0, out=(a,)) is a
        result = pair(np.ones(3), out=namedtuple("Pair", "a b")(a, b))
        assert type(result) is tuple and result[0] is a and result[1] is b


def test_a_kernel_that_fails_in_a_replay_raises_and_keeps_its_plan(backend, checked):
    with g.Kernel(g.gather(), backend) as kernel:
        assert kernel(values(4), np.array([1])) == 2
        with pytest.raises(IndexError, match="gather: array index out of range"):
            kernel(values(4), np.array([4]))
        assert kernel(values(5), np.array([4])) == 5 and len(checked) == 1


def test_a_spec_on_numbers_or_with_out_is_checked_once_and_stays_plain_python_in_a_reference(checked):
    spec, out = g.map(lambda x, y: x * y + x), np.zeros(3)
    keywords = {"out": out}
    for k in range(4):
        assert spec(float(k), 2.0) == 3 * k and spec(np.ones(3), k, **keywords) is out and out[0] == k + 1
    assert len(checked) == 2 and keywords == {"out": out}
    kinds = []
    g.map(lambda x: kinds.append(type(spec(1.0, 2.0))) or x).reference([1])
    assert kinds == [np.float64]


@pytest.mark.frameworks
def test_torch_tensors_are_checked_once(backend, checked, torch):
    with g.Kernel(blend, backend) as kernel:
        for m, n in SHAPES[:-1]:
            x, y = torch.from_numpy(values(m, n)), torch.from_numpy(values(n))
            assert torch.equal(kernel(x, y), x * y + x)
        assert len(checked) == 1
        assert kernel(x.requires_grad_(), y).requires_grad
