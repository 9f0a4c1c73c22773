"""A `while` tests the values from before the loop first, however a version of Python lays the loop out."""

import textwrap

import numpy as np
import pytest

import gompute_py as g
from tests.support import assert_same_bits

X = np.array([7, 0.5, -3], g.f32)

# Each holds for k of 0, 1 and 2, and only if `tiny` is still a Python float, since in f32 it is 0.
TESTS = [
    "tiny > 0 and k < 3",
    "0 < tiny < 7 - 2 * k",
    "not (3 <= k <= 99) and tiny",
    "k == 7 or (k < 3 and tiny > 0)",
    "(k < 3 if tiny > 0 else k < 0)",
    "(tiny > 0 and\n  k < 3)",
    "all(each for each in (tiny > 0, k < 3))",
    "[j for j in (1, 2)][1] >= k and tiny > 0",
    "(left := 3 - k) and tiny > 0",
]
STEP = "y, k, tiny = x * k, k + 1, x * 0 + 1"  # `y` has no value before the loop
BODIES = [
    f" {STEP}",
    f"\n    {STEP}\n    if x > 1:\n        continue\n    y += 1",
    f"\n    {STEP}\n    if x < 0: break\nelse:\n    y = -y",
    f"\n    {STEP}\n    if x > 0:\n        continue\n    break",
    f"\n    if k < 9:\n        {STEP}\n    else:\n        return x",
    f"\n    while True:\n        {STEP}\n        if k > 1: break",
    f"\n    while k < 1:\n        k += 1\n    {STEP}",
    f"\n    {STEP}\n    try:\n        assert x > 0\n    except AssertionError:\n        continue\n    y += 1",
]
PLACES = [
    "{start}\n{loop}\nreturn y * 0.1",
    "total = x\nfor _ in range(2):\n    {start}\n{inner}\n    total += y\nreturn total",
    "{start}\ntry:\n{inner}\nexcept KeyError:\n    return x\nreturn y",
    "n = 0\nwhile n < 2:\n    n += 1\n    {start}\n{inner}\nreturn y",
]


@pytest.mark.parametrize("test", range(len(TESTS)))
@pytest.mark.parametrize("body", range(len(BODIES)))
@pytest.mark.parametrize("place", range(len(PLACES)))
@pytest.mark.sampled(every=7)
def test_the_first_test_sees_the_values_from_before_the_loop(test, body, place):
    loop = f"while {TESTS[test]}:{BODIES[body]}"
    code = PLACES[place].format(start="k, tiny = 0, 1e-50", loop=loop, inner=textwrap.indent(loop, "    "))
    exec(source := f"def kernel(x):\n{textwrap.indent(code, '    ')}", scope := {})
    expected = np.array([scope["kernel"](x) for x in X])
    assert_same_bits(g.map(scope["kernel"])(X), expected, X, what=source)


@pytest.mark.parametrize("test", TESTS)
def test_the_same_holds_for_a_loop_that_ends_its_function(test):
    source = f"def fill(x, items):\n    k, tiny = 0, 1e-50\n    while {test}: {STEP}; items[0] += y"
    exec(source, scope := {})

    def kernel(x):
        fill(x, items := [x])
        return items[0]

    fill = scope["fill"]
    assert_same_bits(g.map(kernel)(X), 4 * X, what=source)
