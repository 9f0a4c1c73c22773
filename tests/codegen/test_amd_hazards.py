"""LLVM's AMDGPU code generator is kept from its known faults, however it is run."""

import itertools
import math
import re
import sys

import numpy as np
import pytest

import gompute_py as g
from gompute_hip import compiler, emitter, workarounds
from gompute_py.codegen.machine import LLVM_VERSION
from tests.random_kernels import bit_case
from tests.support import assert_same_bits, run


def masked_product(a, b, c):
    return g.u64(a & 0xFFFFFF) * g.u64(b & 0xFFFFFF) + c


def small_quotient(a, b):
    return (a >> 8) // (b >> 8), (a >> 8) % (b >> 8)


def extended_quotient(a, b):
    return g.u32(a) // g.u32(b)


def sign_byte(a, b):
    return (b & 0xFFFF) | ((a >> 24) & 0xFF0000) | (b << 24)


def extended_sign_byte(a, b):
    return (b & 0xFFFF) | (g.i32(a) & 0xFF0000) | (b << 24)


def byte_square(a):
    square = (a & 255) * (a & 255)
    return square + (square & 1)


def u32(*values):
    return tuple(map(g.u32, values))


COUNT = 35  # enough elements for both a kernel's vector loop and its scalar one
DIVISORS = np.arange(3, 3 + COUNT, dtype=g.u32)
DIVIDENDS = 0xFFFFFF // DIVISORS * DIVISORS - 1

# Each row has a kernel, its inputs and its right result.
CASES = {
    "sin": (lambda x: np.sin(x), [g.f32(1e6)], g.f32(math.sin(1e6))),
    "cos": (lambda x: np.cos(x), [g.f32(1e6)], g.f32(math.cos(1e6))),
    "tan": (lambda x: np.tan(x), [g.f32(1e6)], g.f32(math.tan(1e6))),
    "masked product": (masked_product, [*u32(0x1000001, 1), g.u64(0)], g.u64(1)),
    "24-bit quotient": (small_quotient, u32(16571498 << 8, 3 << 8), u32(5523832, 2)),
    "extended quotient": (extended_quotient, [g.i16(-32767), g.i16(33)], g.u32(130149531)),
    # Whether a float quotient is too large depends on the reciprocal's last bit, so try many divisors.
    "24-bit limits": (small_quotient, [DIVIDENDS << 8, DIVISORS << 8], np.divmod(DIVIDENDS, DIVISORS)),
    "signed 16-bit shift": (lambda a: g.u32(g.u16(g.i16(a) >> 8)) ^ a, u32(0xFFFF), g.u32(0)),
    "byte square": (byte_square, u32(2), g.u32(4)),
    "sign byte": (sign_byte, [g.i32(-(2**31)), g.i32(0)], g.i32(0xFF0000)),
    "extended sign byte": (extended_sign_byte, [g.i8(-128), g.i32(0)], g.i32(0xFF0000)),
    "half of ones": (lambda a, b: (g.u64(a) ^ (2**64 - 4)) | b, [g.u32(3), g.u64(0)], g.u64(2**64 - 1)),
    "zero minus zero": (lambda x, y: (0.0 - x) * y, [g.f32(0), g.f32(1)], g.f32(0)),
    "sum with zero": (lambda x, y: (x * -2 + 0.0) * y, [g.f32(0), g.f32(1)], g.f32(0)),
    "unordered choice": (
        lambda x, y: y if (x < 3.25) | (x > 3.25) else 3.25,
        [g.f32(math.nan), g.f32(1)],
        g.f32(3.25),
    ),
}
PATHS = ["child", "in process", "level 0"]


def check(name, backend):
    kernel, inputs, right = CASES[name]
    results = run(backend, kernel, *(np.full(COUNT, value) for value in inputs))
    expected = (
        [np.full(COUNT, value) for value in right] if isinstance(right, tuple) else np.full(COUNT, right)
    )
    assert_same_bits(results, expected, what=name)


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    """Send every compile down one of the emitter's three paths."""
    if request.param == "in process":
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    elif request.param == "level 0":
        monkeypatch.setattr(emitter, "LEVELS", (0,))


@pytest.fixture(params=["gfx1100", "gfx942"])
def amd(request, drivers):
    """Give the HIP stand-in a device of an arch whose machine code it runs, and return that arch."""
    drivers["hip"].configure(devices=[request.param])
    return request.param


@pytest.fixture
def remove(monkeypatch):
    """Return a function that takes a defence away, by the name of its option, feature or function."""

    def remove(defence):
        if defence.startswith("_hide"):
            monkeypatch.setattr(workarounds, defence, lambda text: text)
            return
        options = [option for option in emitter.LLVM_OPTIONS if defence not in option]
        features = [feature for feature in compiler.FEATURES.split(",") if defence not in feature]
        monkeypatch.setattr(emitter, "LLVM_OPTIONS", options)
        monkeypatch.setattr(compiler, "FEATURES", ",".join(features))
        emitter._stop_child()  # a child keeps the options that it started with

    yield remove
    emitter._stop_child()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_every_backend_gives_the_right_value(backend, name):
    check(name, backend)


QUICK = {("sin", "child"), ("24-bit limits", "child")}
QUICK |= {("masked product", "in process"), ("extended quotient", "level 0")}


@pytest.mark.parametrize(
    ("name", "path"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in itertools.product(CASES, PATHS)
    ],
    indirect=["path"],
)
def test_the_machine_code_gives_the_right_value(amd, name, path):
    check(name, "hip")


@pytest.mark.parametrize(
    ("defence", "name", "path"),
    [
        ("mul24", "masked product", "child"),
        ("_hide_dividends", "24-bit limits", "child"),
        *(
            pytest.param(*row, marks=pytest.mark.slow)
            for row in [
                ("mul24", "sin", "child"),
                ("_hide_dividends", "extended quotient", "level 0"),
                ("dot", "byte square", "child"),
                ("_hide_sign_bytes", "sign byte", "child"),
                ("_hide_sign_bytes", "extended sign byte", "child"),
                ("_hide_or_operands", "half of ones", "child"),
                ("_hide_float_constants", "zero minus zero", "child"),
                ("_hide_float_constants", "sum with zero", "child"),
                ("_hide_float_constants", "unordered choice", "child"),
            ]
        ),
    ],
    indirect=["path"],
)
def test_the_machine_code_gives_a_wrong_value_without_its_defence(amd, remove, defence, name, path):
    if name == "unordered choice" and LLVM_VERSION == 20:
        pytest.skip("LLVM 20 does not have this fault")
    remove(defence)
    with pytest.raises(AssertionError, match=f"{name} at .* differ"):
        check(name, "hip")


@pytest.mark.slow
def test_byte_selectors_give_a_wrong_value_on_an_arch_that_has_them(drivers, remove):
    drivers["hip"].configure(devices=["gfx942"])
    remove("_hide_sign_bytes")  # it hides this case's shift too
    check("signed 16-bit shift", "hip")
    remove("sdwa")
    with pytest.raises(AssertionError, match="4294901760"):
        check("signed 16-bit shift", "hip")


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.sampled(every=7)
def test_a_random_kernels_machine_code_agrees_with_the_cpu(drivers, seed):
    drivers["hip"].configure(devices=["gfx1100", "gfx942"])
    case = bit_case(seed + 1)
    expected = case.run("cpu")
    for device in range(2):
        case.assert_agree(case.run("hip", device), expected)


@pytest.mark.parametrize("arch", ["gfx900", "gfx950", "gfx1030", "gfx1201"])
@pytest.mark.slow
def test_the_assembly_of_other_archs_has_none_of_the_faulty_patterns(arch, path):
    def assembly(name):
        kernel, inputs, _ = CASES[name]
        return g.map(kernel).compile(arch, *map(type, inputs)).assembly

    product, quotient = assembly("masked product"), assembly("24-bit quotient")
    assert "0xffffff" in re.findall(r"0x\w+", product)
    # The short division truncates a float quotient. So does each kernel's 64-bit division of its index.
    assert quotient.count("v_rcp") > product.count("v_rcp")
    assert quotient.count("v_trunc_f32") == product.count("v_trunc_f32")
    for name in ("signed 16-bit shift", "byte square", "sign byte"):
        assert not re.search(r"v_dot|v_bitop3|sext\(", assembly(name))
