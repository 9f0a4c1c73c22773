"""bf16 is a whole element type, whose results have the bits that ml_dtypes gives."""

import math
import pickle
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest

import gompute_py as g
from gompute_py.dispatch.dispatcher import Dispatcher
from tests.support import assert_same_bits, run, run_python

ml_dtypes = pytest.importorskip("ml_dtypes", minversion="0.7")  # A machine with a GPU may lack it.

EVERY = np.arange(1 << 16, dtype=g.u16).view(g.bf16)
SMALL = np.random.default_rng(0).random((6, 700)).astype(g.bf16)


@pytest.fixture(autouse=True)
def _no_float_warnings():
    with np.errstate(all="ignore"):
        yield


def assert_all_same(actual, expected, *inputs):
    for k, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same_bits(*pair, *inputs, what=f"output {k}")


def near_ties(dtype):
    """Return numbers that lie on a tie between two bf16, and their neighbours."""
    if np.dtype(dtype).kind == "f":
        ties = ((np.arange(1 << 16, dtype=g.u32) << 16) | 0x8000).view(g.f32)[::31].astype(dtype)
        ends = np.array([0, -0.0, 1e-300, 1e300, 2.0**128 - 2.0**119, np.inf, np.nan]).astype(dtype)
        ties = np.concatenate([ties, ends, np.array([0x7F800001, 0xFFFFFFFF], g.u32).view(g.f32)])
        return np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    info = np.iinfo(dtype)
    ties = [odd << shift for odd in (256, 257, 259, 511) for shift in range(56)]
    numbers = [sign * (tie + step) for tie in ties for step in (-1, 0, 1) for sign in (1, -1)]
    return np.array([n for n in (0, info.min, info.max, *numbers) if info.min <= n <= info.max], dtype)


def test_arithmetic_on_every_value(backend):
    def each(x, y):
        weak = 0.1 * x, 1 + x
        return x + y, x * y, x / y, x - y, -x, abs(x), np.sqrt(x), x < y, np.nextafter(x, y), *weak

    others = np.random.default_rng(0).permutation(EVERY)
    assert_all_same(run(backend, each, EVERY, others), each(EVERY, others), EVERY, others)


def test_casts_of_every_value(backend):
    def casts(x):
        return g.f16(x), g.f32(x), g.f64(x), g.bool_(x), np.spacing(x), g.i16(x), math.exp(x)

    *actual, whole, exp = run(backend, casts, EVERY)
    assert_all_same(actual, [*(EVERY.astype(t) for t in (g.f16, g.f32, g.f64, g.bool_)), np.spacing(EVERY)])
    single = EVERY.astype(g.f32)
    assert_same_bits(whole, np.nan_to_num(single).clip(-32768, 32767).astype(g.i16))
    assert_same_bits(exp, run("cpu", lambda x: math.exp(x), single).astype(g.bf16))


def test_a_cast_to_bf16_rounds_once(any_target):
    inputs = [np.resize(near_ties(t), 6400) for t in (g.f32, g.f64, g.i32, g.u32, g.i64, g.u64)]
    inputs.append(EVERY.view(g.f16)[::10][:6400])
    expected = [x.astype(g.bf16) for x in inputs]
    assert_all_same(run(any_target, lambda *xs: tuple(g.bf16(x) for x in xs), *inputs), expected)


@pytest.mark.parametrize("source", [g.f64, g.i64])
def test_a_cast_of_an_argument_rounds_once(backend, source):
    x = near_ties(source)
    assert_same_bits(run(backend, lambda v: v, x, dtype=g.bf16), x.astype(g.bf16), x)


def test_promotion_is_that_of_ml_dtypes():
    others = [np.ones(2, t) for t in (g.bool_, g.u8, g.i16, g.i32, g.f16, g.f32, g.c64)]
    x = SMALL[0, :2]
    assert_all_same(run("cpu", lambda x, *ys: tuple(x + y for y in ys), x, *others), [x + y for y in others])


def test_functions_keep_the_type():
    def each(x):
        pair = np.array([x, 1 - x])
        chosen = np.clip(x, 0, 0.5), np.where(x > 0.5, 0.3, x), max(0.3, x)
        return *chosen, g.fma(x, x, 1), g.rsqrt(x), np.linalg.norm(pair), np.finfo(x.dtype).eps

    assert {result.dtype.type for result in g.map(each)(SMALL[0, :20])} == {g.bf16}
    g.check(g.map(each), SMALL[0, :20])


def test_a_python_parameter_is_rounded_once_by_a_plan(monkeypatch):
    spec, one = g.map(lambda x, *, k: x * k), np.ones(1, g.bf16)
    for k in near_ties(g.f64).tolist():
        assert_same_bits(spec(one, k=k), np.array([k]).astype(g.bf16), what=k)
    monkeypatch.setattr(Dispatcher, "call", None)
    assert spec(one, k=0.3) == g.bf16(0.3)


def test_parameters_tables_masks_and_layouts(backend):
    @g.map
    def blend(x: g.bf16, i, *, k: g.bf16, table: g.Array[g.bf16]) -> g.bf16:
        return g.f32(x * k + table[i])

    table, at = SMALL[1, :9], np.arange(6)
    swapped = SMALL.astype(SMALL.dtype.newbyteorder())
    with g.Kernel(blend, backend) as kernel:
        for x, k in [(SMALL.T[::-7], 0.3), (swapped.T[::7], g.bf16(3)), (np.ones((100, 6), g.u8), 2)]:
            expected = x.astype(g.bf16) * g.bf16(k) + table[at]
            assert_same_bits(kernel(x, at, k=k, table=table), expected)
        out, mask = np.zeros((100, 6), g.bf16), at > 2
        kernel(x, at, k=k, table=table, out=out, where=mask)
        assert_same_bits(out, np.where(mask, expected, 0))
        wide = kernel(x, at, k=k, table=table, out=np.zeros((100, 6), g.f64), casting="safe")
        assert_same_bits(wide, expected.astype(g.f64))


def test_totals_accumulate_in_f32(backend):
    single = SMALL.astype(g.f32)
    for spec, options in [(g.sum(), {}), (g.mean(), {"axis": 1})]:
        with g.Kernel(spec, backend) as kernel:
            assert_same_bits(kernel(SMALL, **options), spec(single, **options).astype(g.bf16))


def normalise(row):
    return (row - row.max()) / np.sum(row * row)


CHECKED = {
    "max": lambda: g.max(),
    "cumsum": lambda: g.cumsum(),
    "histogram": lambda: g.histogram(bins=7, range=(0.1, 0.9)),
    "rows": lambda: g.map(normalise, signature="(n)->(n)"),
    "stencil": lambda: g.stencil(lambda a: a[-1] * 0.5 + a[1], mode="constant", cval=0.3),
}


@pytest.mark.parametrize("name", CHECKED)
def test_an_operation_agrees_with_its_reference_on_every_backend(name):
    g.check(CHECKED[name](), np.concatenate([SMALL[0], SMALL[1]]))


def test_a_raw_kernel(backend):
    @g.raw
    def mirror(x: g.Array[g.bf16], out: g.Array[g.bf16]):
        tile, t = g.shared_array(32, g.bf16), g.thread_idx().x
        tile[t] = x[t] * 3
        g.barrier()
        out[t] = tile[31 - t] + g.shuffle_xor(x[t], 1)

    x, out = SMALL[0, :32], np.zeros(32, g.bf16)
    with g.Kernel(mirror, backend) as kernel:
        kernel[1, 32](x, out)
    assert_same_bits(out, (x * 3)[::-1] + x[np.arange(32) ^ 1])


def test_a_device_array_is_shared_through_dlpack_alone(backend):
    array = g.to_device(SMALL, backend)

    class Producer:
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    g.from_dlpack(Producer())[0] = 0.3
    assert_same_bits(array.to_host(), np.where(np.arange(6)[:, None] == 0, g.bf16(0.3), SMALL))
    assert not hasattr(array, "__cuda_array_interface__")


def test_an_ndarray_is_shared_through_dlpack():
    x = SMALL.copy()
    g.from_dlpack(x)[1] = 2
    assert (x[1] == 2).all()
    with pytest.raises(TypeError, match="cannot be read"):
        g.from_dlpack(x.astype(x.dtype.newbyteorder()))


def test_what_only_looks_like_bf16_is_refused(backend):
    for other in (SMALL.view("V2"), SMALL.astype(ml_dtypes.float8_e4m3fn)):
        with pytest.raises(TypeError, match=r"must be an array of: .*bf16"):
            run(backend, lambda x: x, other)
    if backend != "cpu":
        bits = g.to_device(SMALL.view(g.u16), backend)
        interface = bits.__cuda_array_interface__ | {"typestr": "<V2"}
        with pytest.raises(TypeError, match="V2"):
            run(backend, lambda x: x, SimpleNamespace(__cuda_array_interface__=interface))


def test_mistakes():
    @g.map
    def same(x: g.bf16):
        return x

    with pytest.raises(TypeError, match=r"would narrow it. Convert it with .astype\(g.bf16\)"):
        same(np.ones(2, g.f16))
    with pytest.raises(OverflowError, match="does not fit bf16"):
        same(1e39)
    with pytest.raises(TypeError, match="not bf16"):
        g.index(3, g.bf16)


def test_a_pickled_spec():
    @g.map
    def third(x: g.bf16):
        return x / g.bf16(3)

    assert_same_bits(pickle.loads(cloudpickle.dumps(third))(SMALL), SMALL / 3)


def test_a_bundle_runs_with_no_numba_and_only_bf16_imports_ml_dtypes(project):
    project.write("""
        @g.map(dtypes=[g.f16, g.bf16])
        def scale(x, *, k: float):
            return g.bf16(x * k)
    """)
    project.build()
    script = f"""
import sys, numpy as np, gompute_py as g
from gompute_py import *
assert not {{"ml_dtypes", "torch", "jax"}} & set(sys.modules)
sys.path.insert(0, {str(project.folder)!r})
sys.modules["numba"] = None
from kernels import scale
print([scale(np.ones(1, t), k=1e5).item() for t in (g.f16, g.bf16)])
"""
    assert run_python(script).stdout == "[inf, 99840.0]\n"
