"""Structured parameters: enums, tuples, dataclasses, named tuples, and classes that cross as another type."""

from __future__ import annotations

import datetime
import enum
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pytest

import gompute_py as g
from tests.support import assert_same_bits, run

X = np.arange(-3, 4, dtype=g.f32)


class Shape(enum.Enum):
    RAMP = "ramp"
    STEP = "step"
    FLAT = "flat"


class Gain(enum.Enum):
    LOW = 0.5
    HIGH = 4.0


class Level(enum.IntEnum):
    OFF = 0
    ON = 10


class Option(enum.Flag):
    NEGATE = 1
    DOUBLE = 2


class Inner(NamedTuple):
    n: g.u8
    w: g.f32


@dataclass(frozen=True)
class Settings:
    inner: Inner
    bounds: tuple[float, g.f32]
    shape: Shape = Shape.RAMP
    OFFSET: ClassVar[int] = 100

    def apply(self, x):
        return min(max(x * self.inner.w, self.bounds[0]), self.bounds[1])


class Period:
    def __init__(self, **parts):
        self.delta = datetime.timedelta(**parts)

    def __gompute_param__(self) -> g.f32:
        return self.delta.total_seconds()


@g.map
def configured(x: g.f32, *, p: Settings):
    return p.apply(x) + p.inner.n + p.OFFSET if p.shape is Shape.RAMP else x


def test_nested_fields_reach_the_kernel(backend):
    with g.Kernel(configured, backend) as kernel:
        result = kernel(X, p=Settings(Inner(7, 0.1), (-0.15, 0.25)))
        assert_same_bits(result, np.clip(X * 0.1, -0.15, 0.25) + 7 + 100)
        assert_same_bits(kernel(X, p=Settings(Inner(7, 0.1), (0, 1), Shape.FLAT)), X)


def test_enums(backend):
    def choose(x, *, shape: Shape, gain: Gain, level: Level, options: Option):
        match shape:
            case Shape.RAMP:
                y = x * gain.value
            case Shape.STEP if level:
                y = x + int(level)
            case _:
                y = x * 0 + (shape in (Shape.FLAT, Shape.RAMP)) + (shape == level)
        if options & Option.NEGATE:
            y = -y
        return y * 2 if Option.DOUBLE in options else y

    with g.Kernel(g.map(choose), backend) as kernel:
        for shape in Shape:
            for gain, level in [(Gain.LOW, Level.ON), (Gain.HIGH, Level.OFF)]:
                for options in map(Option, range(4)):
                    params = {"shape": shape, "gain": gain, "level": level, "options": options}
                    assert_same_bits(kernel(X, **params), choose(X, **params))


def test_a_class_crosses_as_another_type(backend):
    def annotated(x, *, period: Period):
        return x * period

    for function in (annotated, lambda x, *, period: x * period):
        assert_same_bits(run(backend, function, np.array([2], g.u8), period=Period(minutes=1)), [g.f32(120)])


def test_an_unannotated_parameter_takes_its_values_type(backend):
    x = np.array([200], g.u8)
    with g.Kernel(g.map(lambda x, *, k=1: x + (k[0] if isinstance(k, tuple) else k)), backend) as kernel:
        for k in [100, 0.5, True, g.i16(100), g.f16(0.5), 1j, g.c64(1j), np.array(3, g.i8)] * 2:
            assert_same_bits(kernel(x, k=k), x + k)
        assert_same_bits(kernel(x), x + 1)
        assert_same_bits(kernel(x, k=(g.f32(2), 3)), x + g.f32(2))
        assert_same_bits(kernel(x, k=Inner(100, 0)), x + g.u8(100))


def test_a_weak_parameter_takes_each_type_it_meets(backend):
    def both(a: g.f32, b: g.f64, *, k: float):
        return a * k, b * k, a * (1 - k)

    with g.Kernel(g.map(both), backend) as kernel:
        for k in (0.1, 0.7, 3, 5, g.f32(0.3), g.f32(0.9)):
            for result, expected in zip(kernel(X, X, k=k), both(X, X.astype(g.f64), k=float(k)), strict=True):
                assert_same_bits(result, expected)


def test_parameters_may_take_2048_bytes_and_no_more(backend):
    with g.Kernel(g.map(lambda i, *, table: table[i]), backend) as kernel:
        table = tuple(np.arange(256.0) ** 2)
        assert kernel(np.array([0, 100, 255]), table=table).tolist() == [0, 10000, 65025]
        with pytest.raises(ValueError, match="take 2049 bytes, and at most 2048 fit"):
            kernel(np.array([0]), table=(*table, g.u8(1)))


def test_a_new_value_never_recompiles(backend, monkeypatch):
    from gompute_py.frontend import translate

    with g.Kernel(configured, backend) as kernel, g.Kernel(g.map(lambda x, *, k: x * k), backend) as generic:
        generic(X, k=0)
        monkeypatch.delattr(translate, "translate")
        for n, shape in enumerate(Shape):
            kernel(X, p=Settings(Inner(n, n), (n, n + 0.5), shape))
            assert_same_bits(generic(X, k=10**n), X * 10**n)


@pytest.mark.parametrize(
    ("p", "error", "message"),
    [
        (Settings(Inner(1, "2"), (0, 1)), TypeError, r"p\.inner\.w must be f32, not str"),
        (Settings(Inner(256, 2), (0, 1)), OverflowError, r"p\.inner\.n is 256"),
        (Settings((1, 2), (0, 1)), TypeError, r"p\.inner must be a Inner, not tuple"),
        (Settings(Inner(1, 2), (0, 1, 2)), TypeError, r"p\.bounds must have 2 items, not 3"),
        (Settings(Inner(1, 2), (0, None)), TypeError, r"p\.bounds\[1\] must be f32"),
        (Settings(Inner(1, 2), (0, 1), "ramp"), TypeError, r"p\.shape must be a member of Shape"),
        ({"inner": 1}, TypeError, "p must be a Settings, not dict"),
    ],
)
def test_a_refusal_names_the_fields_path(p, error, message):
    with pytest.raises(error, match=message):
        configured(X, p=p)


def test_a_parameter_that_contains_itself_is_refused():
    @dataclass
    class Link:
        following: Link

    class Endless:
        def __gompute_param__(self):
            return self

    globals()["Link"] = Link
    for value in (Link(None), Endless()):
        with pytest.raises(TypeError, match="contains itself"):
            g.map(lambda x, *, k: x)(X, k=value)


class Mode(enum.StrEnum):
    OFF = ""
    FAST = "fast"


class Planet(enum.Enum):
    SMALL = 3, 1.5
    LARGE = 7, 2.5

    def __init__(self, moons, mass):
        self.moons, self.mass = moons, mass


class Bits(enum.IntFlag):
    A = 1
    B = 2


def test_members_with_values_and_attributes_of_their_own(backend):
    def f(x, *, mode: Mode, planet: Planet, bits: Bits):
        tests = mode == "fast", "fast" != mode, bool(mode), Planet.SMALL.name == "SMALL"  # noqa: SIM300
        return *tests, x * planet.mass + planet.value[0] + Planet.LARGE.moons, int(~bits)

    with g.Kernel(g.map(f), backend) as kernel:
        for mode, planet, bits in zip(Mode, Planet, Bits, strict=True):
            params = {"mode": mode, "planet": planet, "bits": bits}
            assert [result.item() for result in kernel(g.f32(2), **params)] == list(f(g.f32(2), **params))


def test_an_attribute_that_hides_the_classs_is_refused():
    @dataclass
    class Derived:
        a: float
        scale = 1.0

        def __post_init__(self):
            self.scale = 1 / self.a

    with pytest.raises(TypeError, match=r"d\.scale is no field"):
        g.map(lambda x, *, d: x * d.scale)(X, d=Derived(4))


def test_a_repeated_call_sees_what_the_first_would():
    @dataclass
    class Mutable:
        a: float

    default = Mutable(1)
    spec = g.map(lambda x, *, w=default: x * w.a)
    for default.a in (1, 2, 3):
        assert_same_bits(spec(X), X * default.a)

    def rounded(x, *, k: g.f32):
        return k

    spec, k = g.map(rounded), np.int64(2**60 + 2**36 + 1)
    assert [spec(X, k=k)[0] for _ in range(2)] == [g.f32(k)] * 2
