"""A call that follows similar calls on its handle does exactly what the checked path does.

Each case repeats a call three times, changes one thing about it, repeats the changed call, and goes back to
the first. The checked path is the first call of a new handle, on an identical copy of the memory. The seeded
test draws from every kind of change, and the sweeps try every change of some kinds. Add to SEEDS for more.
"""

import enum
import random
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pytest

import gompute_py as g
from tests.conformance.repeats import changes
from tests.conformance.repeats.calls import Array, Call, Memory
from tests.support import assert_same_bits

SEEDS = [0, pytest.param(1, marks=pytest.mark.slow)]
BLOCK = 8
# An overlap that a kernel ignores shows only in an array that is longer than the CPU's vectors.
LONG = (150,)
SHAPES = [(4,), LONG, (3, 4), (12, 12), (2, 3, 4)]
# A reduction of 2,100 elements has a second round on a GPU, and 70,000 elements use the CPU's threads.
NEW_SHAPES = [(), (0,), (1,), (7,), (67,), (0, 4), (1, 4), (4, 1), (1, 1), (2, 5), (3, 1, 2), (2, 2, 1, 2, 3)]
LONG_SHAPES = {"cpu": [(2100,), (70_000,), (300, 250)], "cuda": [(2100,)], "hip": [(2100,)]}
BAD_ARGUMENT = (TypeError, ValueError, OverflowError)


@dataclass
class Window:
    low: g.f32
    high: g.f32


@dataclass
class Palette:
    colours: g.Array[g.f32]
    shift: g.i8


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


DEFAULT_WINDOW = Window(-1.0, 1.0)


@g.map(block_size=BLOCK)
def scale(x: g.f32, *, gain: g.f32 = 2.0) -> g.f32:
    return x * gain


@g.map(block_size=BLOCK)
def blend(x: g.f32, y):
    return x * y + x


@g.map(block_size=BLOCK)
def sum_and_gap(x: g.f32, y: g.f32 = 0.5):
    return x + y, x - y


@g.map(block_size=BLOCK)
def ramp(x: g.f32, i: g.i64, step: g.i16):
    return x + i * step


@g.map(block_size=BLOCK)
def clamp(x: g.f32, *, window: Window, outer: Window = DEFAULT_WINDOW):
    return np.minimum(np.maximum(x, window.low), window.high) + outer.low


@g.map(block_size=BLOCK)
def echo(x: g.f32, *, sizes: tuple[g.u8, g.u64, int], half: g.f16, real: float, side: Side, flag: bool):
    """Every parameter shows in a result, exactly."""
    return g.u64(sizes[0]) ^ sizes[1] ^ g.u64(sizes[2]), half if flag else g.f16(x), g.f64(real) * side.value


@g.map(block_size=BLOCK)
def shade(i: g.i64, *, table: g.Array[g.f32], palette: Palette):
    return table[i] + palette.colours[i + palette.shift]


@g.sum(block_size=BLOCK)
def dot(x: g.f32, y: g.f32, *, gain: g.f32 = 1.0):
    return x * y * gain


@g.min(block_size=BLOCK)
def least(i: g.i64, *, table: g.Array[g.f32]):
    return table[i]


@g.bincount(bins=6, block_size=BLOCK)
def count(i: g.i64, *, shift: g.i8):
    return i + shift


@g.raw
def axpy(x: g.Array[g.f32], y: g.Array[g.f32], *, gain: g.f32):
    for i in range(g.block_idx().x * BLOCK + g.thread_idx().x, len(x), 2 * BLOCK):
        y[i] += gain * x[i]


def f32(value):
    return np.asarray(value).astype(g.f32)


def i64(value):
    return np.asarray(value).astype(g.i64)


def floats(name, shape):
    return Array(name, g.f32, shape)


def integers(name, shape):
    return Array(name, g.i64, shape)


def numpy_blend(x, y):
    """An instance of a subclass of `int` or `float` is weak for us, and would be strong for NumPy."""
    y = y.real if isinstance(y, changes.Level | changes.Metres) else y
    y = y if isinstance(y, int | float | complex) else np.asarray(y)
    return f32(x) * y + f32(x)


def numpy_clamp(x, *, window, outer=DEFAULT_WINDOW):
    return np.minimum(np.maximum(f32(x), f32(window.low)), f32(window.high)) + f32(outer.low)


def numpy_echo(x, *, sizes, half, real, side, flag):
    mixed = np.uint64((int(sizes[0]) ^ int(sizes[1]) ^ int(sizes[2])) % 2**64)
    results = mixed, np.float16(half) if flag else f32(x).astype(g.f16), np.float64(real) * side.value
    return tuple(np.broadcast_to(result, np.shape(x)) for result in results)


def numpy_shade(i, *, table, palette):
    return f32(table)[i64(i)] + f32(palette.colours)[i64(i) + int(palette.shift)]


def numpy_scatter(src, i, *, out):
    result = out.copy()
    for value, index in np.broadcast(src, i64(i)):
        result[index] = value
    return result


def numpy_axpy(x, y, *, gain):
    result = f32(y)
    result[: len(x)] += f32(gain) * f32(x)
    return result


def numpy_dot(x, y, *, gain=1.0):
    """Return None unless every partial sum is exact, because the order of our sum is not NumPy's."""
    terms = f32(x) * f32(y) * f32(gain)
    is_exact = np.all(terms * 64 % 1 == 0) and np.abs(terms).sum(dtype=g.f64) < 2**18
    return terms.sum() + np.float32(0) if is_exact else None


class Family(NamedTuple):
    """A spec, its call for a given shape, and NumPy's result for the call's inputs and parameters."""

    spec: Any
    call: Callable[[tuple[int, ...]], Call]
    oracle: Callable[..., Any]
    needs_out: bool = False
    in_place: int = 0  # the input that is written when there is no `out`


ECHOED = {"sizes": (1, 2, 3), "half": 0.5, "real": 1.5, "side": Side.LEFT, "flag": True}
FAMILIES = {
    "in place": Family(
        scale,
        lambda s: Call((floats("x", s),), None, {"gain": 0.5}),
        lambda x, *, gain=2.0: f32(x) * f32(gain),
    ),
    "two arrays": Family(
        blend, lambda s: Call((floats("x", s), floats("y", s)), floats("out", s)), numpy_blend
    ),
    "a weak number": Family(blend, lambda s: Call((floats("x", s), 1.5), floats("out", s)), numpy_blend),
    "two outputs": Family(
        sum_and_gap,
        lambda s: Call((floats("x", s), np.float32(2)), (floats("sum", s), floats("gap", s))),
        lambda x, y=0.5: (f32(x) + f32(y), f32(x) - f32(y)),
    ),
    "an index": Family(
        ramp,
        lambda s: Call((floats("x", s), g.index(s[-1] if s else 1), 2), Array("out", g.f64, s)),
        lambda x, i, step: f32(x) + i64(i) * i64(step),
    ),
    "dataclasses": Family(
        clamp,
        lambda s: Call((floats("x", s),), floats("out", s), {"window": Window(-0.5, 1.5)}, {"low": -1.0}),
        numpy_clamp,
    ),
    "every kind of number": Family(
        echo,
        lambda s: Call(
            (floats("x", s),), (Array("a", g.u64, s), Array("b", g.f16, s), Array("c", g.f64, s)), ECHOED
        ),
        numpy_echo,
    ),
    "tables": Family(
        shade,
        lambda s: Call(
            (integers("i", s),),
            floats("out", s),
            {"table": floats("table", (4,)), "palette": Palette(floats("colours", (6,)), 1)},
        ),
        numpy_shade,
    ),
    "sum": Family(
        dot,
        lambda s: Call((floats("x", s), floats("y", s)), floats("out", ()), {"gain": 2.0}),
        numpy_dot,
    ),
    "min": Family(
        least,
        lambda s: Call((integers("i", s),), floats("out", ()), {"table": floats("table", (4,))}),
        lambda i, *, table: f32(table)[i64(i)].min(),
    ),
    "gather": Family(
        g.gather(block_size=BLOCK),
        lambda s: Call((floats("src", (4,)), integers("i", s)), floats("out", s)),
        lambda src, i: np.asarray(src)[i64(i)],
    ),
    "scatter": Family(
        g.scatter(block_size=BLOCK),
        lambda s: Call((floats("src", s), integers("i", s)), floats("out", (5,))),
        numpy_scatter,
        needs_out=True,
    ),
    "bincount": Family(
        count,
        lambda s: Call((integers("i", s),), integers("out", (6,)), {"shift": 1}),
        lambda i, *, shift: np.bincount((i64(i) + int(shift)).ravel(), minlength=6),
    ),
    "raw": Family(
        axpy,
        lambda s: Call(tuple(floats(name, (int(np.prod(s)),)) for name in "xy"), None, {"gain": 0.5}),
        numpy_axpy,
        in_place=1,
    ),
}


class Way(NamedTuple):
    """How a call is made. The method "spec" calls the spec itself, and "call" calls the handle."""

    method: str
    passes_out: bool
    on_stream: bool = False


HOST_WAYS = [Way("call", False), Way("call", True), Way("run", True)]
DEVICE_WAYS = [*HOST_WAYS, Way("launch", True), Way("launch", True), Way("launch", True, on_stream=True)]


class Outcome(NamedTuple):
    """All that a call shows, apart from what it writes."""

    result: Any
    error: tuple[str, type, str] | None
    warnings: list[tuple[type, str]]


def describe(result, given):
    """Return a result as plain data that can be compared."""
    if result is None or result is given:
        return "out" if result is not None else None
    if isinstance(result, tuple):
        outs = given if isinstance(given, tuple) else [given] * len(result)
        return type(result), [describe(item, out) for item, out in zip(result, outs, strict=True)]
    flags = (result.flags.writeable, result.flags.aligned) if isinstance(result, np.ndarray) else None
    return type(result), result.dtype, result.shape, result.strides, flags, on_host(result).tobytes()


def on_host(result):
    return result.to_host() if isinstance(result, g.DeviceArray) else np.asarray(result)


def perform(function, kernel, way, made, stream):
    """Make a call whose arguments are real, and return its result and its Outcome."""
    vars(DEFAULT_WINDOW).update(made.default)
    keywords = made.params | ({} if made.out is None else {"out": made.out})
    keywords |= {"stream": stream} if stream else {}
    result, error, stage = None, None, "the call"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*made.inputs, **keywords)
            if way.method == "launch":
                stage = "synchronize"
                kernel.synchronize()
        except (*BAD_ARGUMENT, IndexError, g.CompileError) as raised:
            error = stage, type(raised), str(raised)
    return result, Outcome(describe(result, made.out), error, [(w.category, str(w.message)) for w in caught])


def bound(spec, kernel, way):
    """Return the function that makes a call on this handle in this way."""
    target = kernel[2, BLOCK] if spec is axpy else kernel
    if way.method == "launch":
        return target.launch
    return target.run if way.method == "run" and spec is not axpy else target


def compare_with_numpy(family, call, memory, before, after, result):
    """Check what a successful call returned or wrote, given the buffers' contents before and after it."""
    if any(getattr(x, "form", None) == "masked" for x in call.inputs):
        # Every element of that input is masked, so a map gives none and a reduction is of none.
        masked = [x for x in as_tuple(result) if isinstance(x, np.ma.MaskedArray)]
        assert all(x.mask.all() for x in masked)
        return
    given = memory.values(call, before)
    keywords = given.params | ({"out": as_tuple(given.out)[0]} if family.needs_out else {})
    if (expected := family.oracle(*given.inputs, **keywords)) is None:
        return
    target = call.inputs[family.in_place] if call.out is None and result is None else call.out
    actual = as_tuple(result if target is None else memory.values(target, after))
    for ours, theirs in zip(map(on_host, actual), map(np.asarray, as_tuple(expected)), strict=True):
        native = theirs.astype(theirs.dtype.newbyteorder("="))
        assert_same_bits(ours, np.broadcast_to(native, ours.shape), what="NumPy differs")


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def assert_same_contents(actual, expected, what):
    for key, buffer in expected.items():
        assert actual[key].tobytes() == buffer.tobytes(), f"{what}: {key} is {actual[key]}, not {buffer}"


def check_case(family, backend, on_device, way, first, changed):
    """Make the case's calls on both paths, and return whether the first and the changed call succeeded."""
    steps, succeeded = [first] * 3 + [changed] * 2 + [first], []
    ours, theirs = (Memory([first, changed], backend if on_device else None) for _ in range(2))
    with ExitStack() as stack:
        kernel = stack.enter_context(g.Kernel(family.spec, backend))
        function = family.spec if way.method == "spec" else bound(family.spec, kernel, way)
        streams = [stack.enter_context(g.Stream(backend)) if way.on_stream else None for _ in range(2)]
        new = None
        for step, call in enumerate(steps):
            is_changed = step == 3
            before = theirs.contents() if is_changed else None
            _, actual = perform(function, kernel, way, ours.arguments(call), streams[0])
            # The warm-up calls share a handle, to save time. The last step checks that call's replay.
            new = stack.enter_context(g.Kernel(family.spec, backend)) if step not in (1, 2) else new
            result, expected = perform(
                bound(family.spec, new, way), new, way, theirs.arguments(call), streams[1]
            )
            assert actual == expected, f"call {step} differs from the checked path"
            succeeded.append(expected.error is None)
            # Reading the memory is work on the device, which must not come between the repeats.
            if is_changed or step == len(steps) - 1:
                after = theirs.contents()
                assert_same_contents(ours.contents(), after, f"after call {step}")
            if is_changed and expected.error is None:
                with np.errstate(all="ignore"):
                    compare_with_numpy(family, call, theirs, before, after, result)
            elif is_changed and issubclass(expected.error[1], BAD_ARGUMENT):
                assert_same_contents(after, before, "a refused call wrote")
    return succeeded[0], succeeded[3]


def is_valid(family, call):
    way = Way("call", True)
    with g.Kernel(family.spec, "cpu") as kernel:
        _, outcome = perform(
            bound(family.spec, kernel, way), kernel, way, Memory([call]).arguments(call), None
        )
    return outcome.error is None


def draw_cases(rng, family, backend, on_device):
    """Yield a name, a way, a first call and a changed call, for each kind of change."""
    kinds = [*changes.LAYOUT_CHANGES, *changes.VALUE_CHANGES, *changes.STORAGE_CHANGES]
    kinds += changes.DEVICE_CHANGES * on_device + [None] * 2  # None stands for a new shape of all the arrays
    ways = (
        DEVICE_WAYS if on_device else HOST_WAYS + [Way("spec", True), Way("spec", False)] * (backend == "cpu")
    )
    # The stand-ins are slow, and a GPU's host arrays are checked as the CPU's are.
    ways = ways + [Way("run", False)] * (family.spec in (dot, least, count))
    kinds = kinds if backend == "cpu" else rng.sample(kinds, 4 if on_device else 1)
    for number, kind in enumerate(kinds):
        way = rng.choice([way for way in ways if family.spec is not axpy or way.method != "spec"])

        def call_of(shape, way=way):
            call = family.call(shape)
            return call if way.passes_out or family.needs_out else replace(call, out=None)

        first = call_of(rng.choice(SHAPES))
        if kind is None:
            yield "new shape", way, first, call_of(rng.choice(NEW_SHAPES + LONG_SHAPES[backend]))
            continue
        if number and rng.random() < 0.7:
            varied = rng.choice([first, *rng.choice(changes.LAYOUT_CHANGES)(first)])
            first = varied if is_valid(family, varied) else first
        if not (choices := list(kind(first))):  # the call has nothing of this kind to change
            kind, choices = changes.arguments, list(changes.arguments(first))
        yield kind.__name__, way, first, rng.choice(choices)


def check_cases(family, backend, on_device, cases):
    """Check each case, and return whether its first and its changed call succeeded."""
    outcomes = []
    for name, way, first, changed in cases:
        try:
            outcomes.append(check_case(family, backend, on_device, way, first, changed))
        except Exception as error:
            error.add_note(f"change: {name}\n{way}\nfirst:   {first}\nchanged: {changed}")
            raise
    return outcomes


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("place", ["host", "device"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sampled(every=3)
def test_a_changed_call_does_what_the_checked_path_does(backend, name, place, seed):
    family, rng = FAMILIES[name], random.Random(f"{backend} {name} {place} {seed}")
    cases = draw_cases(rng, family, backend, place == "device")
    outcomes = check_cases(family, backend, place == "device", cases)
    assert outcomes[0][0], "the family's own call was refused"
    if backend == "cpu":
        assert {(True, True), (True, False)} <= set(outcomes)


def sweep(name, backend, place, kinds, shape):
    """Check every change of these kinds to a family's own call. Some must be accepted and some refused."""
    family, on_device = FAMILIES[name], place == "device"
    first, way = family.call(shape), Way("launch" if on_device else "run", True)
    cases = ((kind.__name__, way, first, call) for kind in kinds for call in kind(first))
    assert set(check_cases(family, backend, on_device, cases)) == {(True, True), (True, False)}


def quick_for(*names):
    """Return the families' names, with all but these marked as slow."""
    return [pytest.param(name, marks=() if name in names else pytest.mark.slow) for name in FAMILIES]


@pytest.mark.parametrize("place", ["host", "device"])
@pytest.mark.parametrize("name", quick_for("two arrays", "two outputs"))
def test_every_change_to_the_memory_does_what_the_checked_path_does(name, place):
    kinds = [changes.overlap, changes.strides, changes.shape, changes.alignment, *changes.STORAGE_CHANGES]
    sweep(name, "cpu", place, kinds + changes.DEVICE_CHANGES * (place == "device"), LONG)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two outputs", "tables", "raw"])
def test_every_overlap_in_a_launch_does_what_the_checked_path_does(gpu, name):
    sweep(name, gpu, "device", [changes.overlap, changes.writability, *changes.DEVICE_CHANGES], (20,))


@pytest.mark.parametrize("name", ["every kind of number", "a weak number"])
def test_every_edge_value_of_a_number_does_what_the_checked_path_does(name):
    sweep(name, "cpu", "host", [changes.number_range, changes.arguments], (4,))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["every kind of number", "a weak number", "an index", "dataclasses"])
def test_every_type_of_number_does_what_the_checked_path_does(name):
    for place in ("host", "device"):
        sweep(name, "cpu", place, [changes.number_type, changes.number_range, changes.structure], (4,))
