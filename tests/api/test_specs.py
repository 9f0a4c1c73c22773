"""Declaring a spec, and the tools for checking one: `reference`, `check` and `inspect`."""

from __future__ import annotations

import inspect
import math
import pydoc

import numpy as np
import pytest

import gompute_py as g
from gompute_py.dispatch import transfers
from tests.conformance.test_parameters import Inner, Period, Settings, X, configured
from tests.support import assert_same_bits


def test_a_spec_keeps_its_functions_face_and_takes_options():
    @g.map(block_size=64, dtypes=[g.f32])
    def halve(x, *, by: float = 2):
        """Divides."""
        return x / by

    assert (halve.__name__, halve.__doc__, halve.__module__) == ("halve", "Divides.", __name__)
    assert repr(halve) == "<gompute_py.map halve(x, *, by: float = 2)>"
    assert inspect.signature(halve) == inspect.signature(halve.__wrapped__)
    shown = pydoc.render_doc(halve, renderer=pydoc.plaintext)
    assert "Divides." in shown and "halve(x, *, by: float = 2)" in shown
    assert g.map(halve.__wrapped__, name="other").__name__ == "other"
    assert "div.rn.f32" in halve.compile("sm_75").assembly


def _typed(x: g.f32, *, p: Period, t: g.Array[g.u8], k: tuple[int, g.f64] = (1, 2)) -> tuple[g.f32, g.bool_]:
    """Is typed."""
    return x, x > 0


@pytest.mark.parametrize(
    ("spec", "shown", "doc"),
    [
        (
            g.map(_typed),
            "map _typed(x: f32, *, p: f32, t: Array[u8], k: tuple[int, f64] = (1, 2)) -> tuple[f32, bool_]",
            "Is typed.",
        ),
        (g.min(lambda a, b=1: a - b, name="gap"), "min gap(a, b=1)", None),
        (g.sum(), "sum sum(x)", "Reduces all the elements of its input with `add`."),
        (g.reduce(max, 0), "reduce reduce(x)", "Reduces all the elements of its input with `max`."),
        (g.bincount(bins=4), "bincount bincount(x)", "Counts how often its input holds each of 0 to 3."),
        (g.gather(out_of_range="skip"), "gather gather(src, idx, *, out=None)", "Gives `src[idx]`."),
        (
            g.scatter(),
            "scatter scatter(src, idx, *, out)",
            "Does `out[idx] = src`. Among duplicates, the last wins.",
        ),
        (
            g.fuse(g.map(lambda x, *, k=2: x * k, name="scale"), g.sum(lambda y, *, j: y + j, name="total")),
            "sum scale_total(x, *, k=2, j)",
            "One loop that applies scale, then total.",
        ),
    ],
)
def test_every_kind_of_spec_shows_how_to_call_it(spec, shown, doc):
    assert (repr(spec), spec.__doc__) == (f"<gompute_py.{shown}>", doc)
    assert all(name in shown for name in inspect.signature(spec).parameters)


def test_a_string_annotation_may_name_a_local():
    real = g.f32

    @g.map
    def cast(x: real, *, self: real) -> tuple[real, g.i8]:
        return x, x * self

    assert [r.dtype for r in cast([1], self=2)] == [g.f32, g.i8]


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("x", {"block_size": 0}, ValueError, "block_size must be from 1 to 1024, not 0"),
        ("x", {"block_size": 1025}, ValueError, "block_size must be from 1 to 1024"),
        ("x", {"block_size": 64.0}, TypeError, "block_size must be an integer"),
        ("x", {"block_size": True}, TypeError, "block_size must be an integer"),
        ("x", {"name": 3}, TypeError, "name must be"),
        ("x", {"dtypes": g.f32}, TypeError, "dtypes must be a list"),
        ("x", {"dtypes": [str]}, TypeError, "not a supported dtype"),
        ("x", {"dtypes": [np.longdouble]}, TypeError, "not a supported dtype"),
        ("x, y, z", {"dtypes": [(g.f32, g.f32)]}, TypeError, "one each for x, y, z, not 2"),
        ("x: g.f32", {"dtypes": [g.f32]}, TypeError, "takes no dtypes"),
        ("x, *, out", {}, TypeError, "out is a reserved name"),
        ("x, *, axis=0", {}, TypeError, "axis is a reserved name"),
        ("x: list", {}, TypeError, "x is annotated list. It is one element"),
        ("*xs: list", {}, TypeError, "xs is annotated list"),
        ("x: Missing", {}, TypeError, "'Missing' of f: x cannot be read"),
        ("x, *, k: bytes", {}, TypeError, "k is annotated bytes"),
        ("x, *, k: tuple[int, ...]", {}, TypeError, "no fixed length"),
        ("x, *, k: tuple[*[float] * 257]", {}, ValueError, "at most 2048"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(source, options, error, message):
    namespace = {"g": g, "np": np}
    exec(f"def f({source}): return 0", namespace)
    with pytest.raises(error, match=message):
        g.map(namespace["f"], **options)


def test_only_a_function_makes_a_spec_and_only_a_spec_a_kernel():
    for make, message in [
        (lambda: g.map(math.sin), "needs a Python function"),
        (lambda: g.Kernel(lambda x: x, "cpu"), "Decorate the function"),
        (lambda: g.AutoKernel(None), "needs a spec"),
    ]:
        with pytest.raises(TypeError, match=message):
            make()
    with pytest.raises(ValueError, match="unknown backend 'gpu'"):
        g.Kernel(configured, "gpu")


def test_compile_names_the_generic_inputs():
    def f(a, b: g.u8, c):
        return a + b + c

    spec = g.map(f, dtypes=[g.f32, (g.i8, g.f64)])
    assert spec.inspect(g.f32).startswith("f: (f32, u8, f32) -> f32")
    assert spec.inspect("int8", float).startswith("f: (i8, u8, f64) -> f64")
    artifact = spec.compile("x86-64-v3", g.f32)
    assert artifact.code.startswith(b"\x7fELF") and "gompute_f" in artifact.assembly
    assert "define void @gompute_f" in artifact.llvm_ir and artifact.target == "x86-64-v3"
    with pytest.raises(TypeError, match="generic in a, c"):
        spec.compile("native")
    with pytest.raises(TypeError, match="k needs an annotation"):
        g.map(lambda x, *, k: x).compile("native", g.f32)


def test_reference_runs_plain_python_on_numpy_scalars(capsys):
    seen = []

    @g.map
    def inner(v: g.f64) -> g.u8:
        print("inner")
        return v

    @g.map
    def traced(x: g.f32, y, *, k: g.i8, w: float, period: Period):
        seen.append([type(v) for v in (x, y, k, w, period)])
        return inner(x * 200), 0

    first, second = traced.reference([[1], [2]], 7, k=1, w=1, period=Period(days=1))
    assert seen == [[g.f32, int, g.i8, float, g.f32]] * 2 and capsys.readouterr().out == "inner\n" * 2
    assert_same_bits(first, np.array([[200], [255]], g.u8))
    assert_same_bits(second, np.array([[0], [0]]))


def test_reference_has_the_kernels_dtype_whichever_branches_ran():
    relu = g.map(lambda x: x if x > 0 else 0)
    for x in (np.array([-1], g.f32), np.empty((0, 2), g.f32), g.f32(1)):
        assert_same_bits(relu.reference(x), relu(x))
    p = Settings(Inner(7, 0.1), (-0.15, 0.25))
    np.testing.assert_allclose(configured.reference(X, p=p), configured(X, p=p), rtol=1e-6, strict=True)
    assert type(p.inner.w) is float


def test_reference_says_which_element_raised():
    with pytest.raises(ValueError, match=r"at index \(1,\): \{'x': np.float64\(-1.0\)\}"):
        g.map(lambda x: math.sqrt(x)).reference([1.0, -1.0])


def test_check_runs_every_gpu_and_passes_over_what_python_refuses(drivers):
    assert g.check(g.map(lambda x, *, rtol: (math.sqrt(x) * rtol, x > 0)), X, rtol=2) is None
    assert [len(standin.launches) for standin in drivers.values()] == [1, 1]
    drivers["cuda"].fail("cuInit", 100)
    with pytest.raises(AssertionError, match="raises on every element"):
        g.check(g.map(lambda x: math.sqrt(x)), [-1.0])
    drivers["hip"].fail("hipInit", 35)
    with pytest.raises(g.BrokenBuildError):
        g.check(g.map(lambda x: x), X)


def test_check_finds_one_wrong_bit_on_a_gpu(drivers, monkeypatch):
    download, outputs = transfers.download, []

    def faulty(context, move):
        download(context, move)
        outputs.append(move)
        if len(outputs) == 2:
            move.view.array()[3] *= -1

    monkeypatch.setattr(transfers, "download", faulty)
    with pytest.raises(
        AssertionError, match=r"output 1 at index \(3,\) is .*\(0\.0\) on the cpu and .*\(-0\.0\) on "
    ):
        g.check(g.map(lambda x: (x, x)), X)


def test_check_finds_a_departure_from_python():
    with pytest.raises(AssertionError, match=f"on the cpu and {2**64} in plain Python"):
        g.check(g.map(lambda x: int(x * 4)), [1.0, 2.0**62])
    drifts = g.map(lambda x: (math.sqrt(x) + 1000) - 1000)
    with pytest.raises(AssertionError, match="in plain Python"):
        g.check(drifts, np.array([2e-6], g.f32))
    g.check(drifts, np.array([2e-6], g.f32), atol=1e-4)


def test_inspect_shows_types_f64_and_the_vector_width():
    def helper(v):
        return v * np.sqrt(2.0)

    def kernel(x):
        s = 0.0
        for i in range(4):
            s += x * i
        return g.f32(helper(s))

    text = g.map(kernel).inspect(g.f32)
    assert "variables of kernel:\n  x: f32\n  s: float, then f32\n  i: int\n" in text
    assert "variables of helper:\n  v: f32\n" in text
    assert f"float64 is used at test_specs.py:{helper.__code__.co_firstlineno + 1}, in helper" in text
    assert "vectorised: " in text
    assert "float64" not in g.map(lambda x: x * math.sqrt(2)).inspect(g.f32) + g.map(kernel).inspect(g.f64)
    assert "one element at a time" in g.map(lambda a, b: a // b).inspect(g.i64)


def test_a_real_power_that_python_makes_complex_has_no_reference():
    spec = g.map(lambda x: float(x) ** 0.5)
    g.check(spec, [4.0, -4.0])
    with pytest.raises(ValueError, match="real result is NaN"):
        spec.reference([4.0, -4.0])


def test_check_leaves_a_maps_out_alone():
    out = np.zeros((2, len(X)), g.f32)
    g.check(g.map(lambda x: x + 1), X, out=out)
    assert not out.any()


def test_fused_stages_share_a_default_table_only_if_its_bits_agree():
    def stage(table):
        return g.map(lambda x, *, table=table: x + table[1000])

    first, second = np.zeros(2000), np.zeros(2000)
    assert "table=" in repr(g.fuse(stage(first), stage(second)))
    second[1000] = 1  # where a repr does not look
    with pytest.raises(TypeError, match="missing the parameter 'table'"):
        g.fuse(stage(first), stage(second))(1.0)
