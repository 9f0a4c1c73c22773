"""What a raw kernel may not be or be given, and what it says then."""

import re
import textwrap
import threading

import numpy as np
import pytest

import gompute_py as g
from examples.block_sum import block_sum
from gompute_py.core.errors import NeedsGpuError
from tests.conformance.raw.test_raw import reverse, saxpy
from tests.raw_support import launch

CALLS = {
    **dict.fromkeys(("thread_idx", "block_idx", "block_dim", "grid_dim", "barrier"), ""),
    "shared_array": "4, g.f32",
    "shuffle_xor": "1, 1",
    "atomic_cas": "table, 0, 0, 1",
    **{f"atomic_{name}": "table, 0, 1" for name in ("add", "and", "or", "xor", "min", "max", "exchange")},
}


def defined(header, body):
    namespace = {"g": g, "np": np, "element": g.map(lambda v: v + g.thread_idx().x), "saxpy": saxpy}
    exec(f"def kernel({header}):\n{textwrap.indent(body, '    ')}", namespace)
    return namespace["kernel"]


@pytest.mark.parametrize("name", CALLS)
def test_the_intrinsics_are_refused_in_a_map_and_outside_a_kernel(name):
    function = defined("x: g.f32, *, table: g.Array[g.i32]", f"g.{name}({CALLS[name]})\nreturn x")
    for spec in (g.map(function), g.sum(function)):
        with pytest.raises(
            g.CompileError, match=rf":2, in kernel\ng\.{name} is available only in a raw.*@g\.raw"
        ):
            spec.compile("sm_75")
    with pytest.raises(TypeError, match=rf"g\.{name} works only inside a @g\.raw kernel"):
        function(1, table=np.zeros(1, np.int32))


REFUSED = {
    "return 1": "returns nothing",
    "table[0] = 1": "read-only. Move it before",
    "g.atomic_add(table, 0, 1)": "read-only. Move it before",
    "x[0] = element(x[0])": "thread_idx is available only in a raw kernel",
    "saxpy(x, x)": "Only a map can be called",
    "x[0, 1] = 0": "array is 1-D, and the index is 2-D",
    "x[1:] = 0": "changes one element at a time",
    "(x, small)[n][0] = 0": "chooses among arrays that differ",
    "(x, g.shared_array(4, g.f32))[n][0] = 0": "chooses among arrays that differ",
    "x[0.5] = 0": "index must be an integer",
    "x[0] = 1j": "complex cannot become f32",
    "small[0] = 300": "300 does not fit u8",
    "g.thread_idx().w": "no attribute 'w'",
    "x[g.thread_idx.x] = 0": r"Call it, as in g\.thread_idx\(\)\.x",
    "g.shared_array(n, g.f32)": "positive integer constant",
    "g.shared_array(0, g.f32)": "positive integer constant",
    "g.shared_array((), g.f32)": "positive integer constant",
    "g.shared_array(4.0, g.f32)": "positive integer constant",
    "g.shared_array(4, 'nothing')": "needs a type",
    "g.shared_array(6144, g.f64), g.shared_array(1, g.u8)": "take 49153 bytes, and a block can have 49152",
    "g.shared_array((2, 2), g.f32)[0] = 1": "Give an integer for every axis",
    "(x if n else g.shared_array(4, g.f32))[0] = 1": "on one path and",
    "g.shuffle_xor(1.0, 32)": "from 0 to 31, not 32",
    "g.shuffle_xor(1.0, 1.0)": "from 0 to 31",
    "g.shuffle_xor(x, 1)": "needs a number",
    "g.atomic_add(small, 0, 1)": "f32 or f64, not of u8",
    "g.atomic_or(x, 0, 1)": "i64 or u64, not of f32",
    "g.atomic_add(counts, 0, 0.5)": "array of i32 got float",
    "g.atomic_add(x[0], 0, 1)": "needs a g.Array and an index",
    "g.atomic_add(x, 1)": "missing a required argument",
}


@pytest.mark.parametrize("body", REFUSED)
def test_a_compile_error_has_the_line_and_the_cause(body):
    arrays = "x: g.Array[g.f32], small: g.Array[g.u8], counts: g.Array[g.i32]"
    with pytest.raises(g.CompileError, match=REFUSED[body]) as caught:
        g.raw(defined(f"{arrays}, *, n: int, table: g.Array[g.i32]", body)).compile("sm_75")
    assert ":2, in kernel" in str(caught.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (3, "needs a Python function"),
        (lambda *xs: None, "must name each"),
        (lambda x, *, block_size: None, "reserved"),
        (lambda stream: None, "reserved"),
        (defined("x: g.Array[g.f32]) -> (g.f32", "pass"), "returns nothing"),
    ],
)
def test_a_bad_definition_is_refused_at_once(function, message):
    with pytest.raises(TypeError, match=message):
        g.raw(function)


@pytest.mark.parametrize("name", ["shared_array", "barrier", "shuffle_xor"])
def test_auto_kernel_falls_back_for_threads_that_work_together(monkeypatch, name):
    spec = g.raw(defined("x: g.Array[g.f32]", f"g.{name}({CALLS[name]})\nx[g.thread_idx().x] = 1"))
    assert g.AutoKernel(spec).selected() != "cpu"
    monkeypatch.setenv("GOMPUTE_BACKENDS", "cpu")
    with g.AutoKernel(spec) as kernel:
        kernel[1, 32](x := np.zeros(33, np.float32))
        assert kernel.selected() == "cpu" and x.tolist() == [1] * 32 + [0]
    assert issubclass(NeedsGpuError, g.BackendUnavailableError)


def test_a_barrier_in_a_branch_that_is_never_compiled_is_left_out():
    x = np.zeros(1, np.float32)
    g.raw(defined("x", "if x.dtype == g.f64:\n    g.barrier()\nx[0] = 1"))[1, 1](x)
    assert x[0] == 1


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        ((2**31, 1), ValueError, r"grid is \(2147483648, 1, 1\)"),
        (((1, 65536), 1), ValueError, "grid is"),
        ((-1, 1), ValueError, "grid is"),
        (((2**31 - 1, 65535, 65535), 1024), ValueError, r"over 2\*\*62 threads"),
        ((lambda x: 2**40, 1), ValueError, "grid is"),
        ((1, 0), ValueError, "block is"),
        ((1, 1025), ValueError, "block is"),
        ((1, (1, 1, 65)), ValueError, "block is"),
        ((1, (33, 32)), ValueError, "has 1056 threads"),
        (((1, 1, 1, 1), 1), ValueError, "one, two or three axes"),
        ((4.0, 32), TypeError, "must be an integer, not 4.0"),
        ((lambda x: None, 32), TypeError, "must be an integer, not None"),
        ((True, 32), TypeError, "must be an integer"),
        ((1, 2, 3), TypeError, "a grid and a block"),
    ],
)
def test_a_bad_grid_or_block_is_refused_before_any_launch(backend, key, error, message):
    out = np.zeros(4, np.float32)
    with g.Kernel(saxpy, backend) as kernel, pytest.raises(error, match=message):
        kernel[key](np.ones(4, np.float32), out)
    assert not out.any()


def frozen(array):
    array.flags.writeable = False
    return array


X = np.ones(4, np.float32)
BAD_CALLS = [
    (lambda out: (X,), TypeError, "missing the parameter 'out'"),
    (lambda out: (X, out, 2.0), TypeError, r"takes 2 by position \(x, out\), and got 3"),
    (lambda out: (X, [0.0] * 4), TypeError, "out must be a NumPy array to be written to"),
    (lambda out: (X, frozen(out)), ValueError, "out is read-only"),
    (lambda out: (X, out.view(np.float16)), TypeError, "must be exactly f32"),
    (lambda out: (X, out.view(">f4")), TypeError, "must be exactly f32"),
    (lambda out: (X.astype(float), out), TypeError, "would narrow"),
    (lambda out: (X, out.reshape(2, 4)), ValueError, "1-D"),
    (lambda out: (X, np.ma.array(out)), TypeError, "masked"),
    (lambda out: (X, np.lib.stride_tricks.as_strided(out, (4,), (0,))), ValueError, "the same memory"),
    (lambda out: (out[1:], out[:-1]), ValueError, "out is written to, and overlaps x"),
    (lambda out: (out[::-1], out), ValueError, "out is written to, and overlaps x"),
]


@pytest.mark.parametrize(("make", "error", "message"), BAD_CALLS)
def test_a_bad_argument_is_refused_and_nothing_is_written(backend, make, error, message):
    out = np.full(8, 3.3, np.float32)
    with pytest.raises(error, match=message):
        launch(backend, saxpy, 1, 4, *make(out))
    assert (out == np.float32(3.3)).all()


def test_a_raw_kernel_needs_its_grid_and_an_open_handle():
    kernel = g.Kernel(saxpy, "cpu")
    for call in (saxpy, kernel, kernel.run, saxpy.reference):
        with pytest.raises(TypeError, match=r"needs a grid.*\[grid, block\]"):
            call(X, X.copy())
    with pytest.raises(TypeError, match="both by position and by keyword"):
        kernel[1, 1](X, X.copy(), x=X)
    with pytest.raises(TypeError, match="iterated"):
        list(saxpy)
    launcher = kernel[1, 1]
    kernel.close()
    with pytest.raises(ValueError, match="closed"):
        launcher(X, X.copy())


def test_dtypes_name_the_elements_of_unannotated_arrays():
    spec = g.raw(reverse.__wrapped__, dtypes=[g.f32, (g.u8, g.f64)], name="flip", block_size=3)
    assert len(spec._definition.declared_signatures()) == 2 and repr(spec) == "<gompute_py.raw flip(x, out)>"
    assert "cvt.rn.f64.u16" in spec.compile("sm_75", g.u8, g.f64).assembly
    with pytest.raises(TypeError, match="generic in x, out"):
        reverse.compile("sm_75")


def test_the_reference_may_print_and_names_the_thread_that_raised(capsys):
    @g.raw
    def chatty(x, y):
        print(g.block_idx().x, g.thread_idx().x, end=";")
        g.barrier()
        y[g.block_idx().x + g.thread_idx().x] = x[0]

    y, before = np.zeros(2), threading.active_count()
    with pytest.raises(IndexError) as caught:
        chatty[2, 2].reference(frozen(np.ones(1)), y)
    assert capsys.readouterr().out == "0 0;0 1;1 0;1 1;" and y.tolist() == [1, 1]
    assert caught.value.__notes__ == ["in chatty.reference, in thread (1, 0, 0) of block (1, 0, 0)"]
    assert threading.active_count() <= before


def test_inspect_shows_shared_memory_and_stray_doubles():
    assert re.search(r"1024 bytes a block\n.* every core\nvectorised: \d+ threads", block_sum.inspect())
    assert "no double-precision" in saxpy.inspect()
    assert "float64 is used at" in g.raw(defined("x: g.Array[g.f32]", "x[0] *= g.f64(0.1)")).inspect()
