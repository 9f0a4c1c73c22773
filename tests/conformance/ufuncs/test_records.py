"""Record arrays as elements, and dataclasses that a kernel builds."""

import dataclasses
import functools
import math
import pickle
import tracemalloc
from dataclasses import InitVar, dataclass, field

import numpy as np
import pytest

import gompute_py as g
from gompute_py.core.spec import definition_of
from tests.support import assert_same_bits, run

FIELDS = [("flag", "?"), ("x", "f8"), ("n", ">i2"), ("v", "f4", (3,)), ("at", [("t", "M8[s]"), ("z", "c8")])]
PLAIN = np.dtype(FIELDS)
WITH_OTHERS = [("name", "U3"), *FIELDS[:2], ("note", "O"), *FIELDS[2:]]
LAYOUTS = {"packed": PLAIN, "aligned": np.dtype(FIELDS, align=True), "with strings": np.dtype(WITH_OTHERS)}


def records(dtype, count=70):
    rng, array = np.random.default_rng(0), np.zeros(count, dtype)
    array["flag"], array["x"], array["n"] = (
        rng.random(count) < 0.5,
        rng.normal(size=count),
        np.arange(count) % 99,
    )
    array["v"], array["at"]["t"], array["at"]["z"] = rng.integers(9, size=(count, 3)), np.arange(count), 2j
    return array


@g.map
def score(p, *, k=2):
    total = p["x"] * k + p.n if p.flag else p.v[1] - p["v"].sum()
    return total + p.at.z.imag, p["at"]["t"] + np.timedelta64(1, "h")


def expected_score(p):
    total = np.where(p["flag"], p["x"] * 2 + p["n"], p["v"][..., 1] - p["v"].sum(axis=-1))
    return total + 2, p["at"]["t"] + np.timedelta64(1, "h")


@pytest.mark.parametrize("dtype", LAYOUTS.values(), ids=LAYOUTS)
def test_fields_are_read_in_any_layout(backend, dtype):
    whole = records(dtype)
    with g.Kernel(score, backend) as kernel:
        for p in (whole, whole[::-3], whole.reshape(7, 10).T, whole.view(np.recarray), whole[3], whole[:0]):
            for call in (kernel, kernel, score.reference):
                for actual, expected in zip(call(p), expected_score(p), strict=True):
                    assert_same_bits(actual, expected)


def test_a_record_array_is_not_copied_and_only_the_fields_that_are_read_are_operands():
    wide = np.ones(20_000, [(f"f{k}", "f8") for k in range(300)])
    spec, out = g.map(lambda p: p.f7 + p["f299"]), np.empty(len(wide))
    spec(wide[:9], out=out[:9]), spec(wide, out=out)
    tracemalloc.start()
    spec(wide, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * out.nbytes and np.all(out == 2)
    assert definition_of(spec).program(definition_of(spec).signature([wide.dtype])).interface.columns == (
        7,
        299,
    )


def test_a_field_can_be_the_output(backend):
    p = records(PLAIN)
    expected = p["x"] + p["n"][::-1]
    run(backend, lambda p, q: p.x + q.n, p, p[::-1], out=p["x"])
    assert_same_bits(p["x"], expected)


def test_records_pass_through_helpers_branches_and_other_specs(backend):
    points = np.array([(3.0, 4.0), (1.0, 0.0), (0.0, 2.0)], [("x", "f8"), ("y", "f8")])
    length = g.map(lambda p: math.hypot(*p))

    def nearer(p, q):
        best = p if length(p) < length(q) else q
        x, y = best
        return x + y + best[0] + len(best) + hasattr(best, "x") + hasattr(best, "z")

    assert run(backend, nearer, points, points[::-1]).tolist() == [5, 5, 5]


def test_reductions_scans_and_counts(backend):
    p = records(PLAIN).reshape(7, 10)
    assert_same_bits(run(backend, g.sum(lambda p: p.n), p, axis=0), p["n"].sum(axis=0))
    assert (
        run(backend, g.argmax(lambda p: p.x), p, where=p["flag"]) == np.where(p["flag"], p["x"], -9).argmax()
    )
    assert_same_bits(run(backend, g.sum(lambda p: 1), p, axis=1), np.full(7, 10))
    assert_same_bits(run(backend, g.cumsum(lambda p: p.n), p), p["n"].cumsum())
    assert_same_bits(run(backend, g.bincount(lambda p: p.flag, bins=2), p), np.bincount(p["flag"].ravel()))


def test_a_device_holds_records_with_aligned_fields(backend):
    p = records(PLAIN)
    there = g.to_device(p, backend)
    assert there.dtype.isalignedstruct and np.all(there[::-2].to_host() == p[::-2])
    with g.Kernel(score, backend) as kernel:
        out = kernel.alloc(35, g.f64), kernel.alloc(35, "M8[s]")
        kernel.launch(there[::2], out=out)
        kernel.synchronize()
    assert_same_bits(out[0].to_host(), expected_score(p[::2])[0])
    with pytest.raises(TypeError, match="the source must be"):
        there[:] = 0
    with pytest.raises(TypeError, match="cannot hold every field"):
        g.to_device(records(LAYOUTS["with strings"]), backend)


def test_an_error_shows_the_record_and_check_takes_records():
    def positive(p):
        if p.n >= 5:
            raise ValueError(f"n is {p.n}")
        return p.x

    with pytest.raises(ValueError, match="n is 5"):
        g.map(positive)(records(LAYOUTS["with strings"]))
    g.check(score, records(PLAIN, 9))


def test_an_annotation_names_the_fields_and_not_their_layout():
    @g.map
    def first(p: PLAIN):
        return p.x

    assert_same_bits(first(records(LAYOUTS["aligned"])), records(PLAIN)["x"])
    for wrong in (np.zeros(3, [("y", "f8")]), np.zeros(3), 1.0):
        with pytest.raises(TypeError, match=r"and must be \{flag: bool_, x: f64"):
            first(wrong)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p: p.y, "no field 'y'. Its fields are: name, size"),
        (lambda p: p["name"], "'name' is not a number"),
        (lambda p: p.size, r"Write \['size'\] to read the field"),
        (lambda p: p + 1, "needs a number, and got a record"),
        (lambda p: p, "needs a number, and got a record"),
        (lambda p: 1 if p else 0, "no truth value"),
    ],
)
def test_what_a_record_cannot_do_is_refused(function, message):
    with pytest.raises(g.CompileError, match=message):
        g.map(function)(np.zeros(2, [("name", "U3"), ("size", "f4")]))


def test_records_are_refused_where_only_numbers_will_do():
    p = records(PLAIN)
    for call in [
        lambda: g.map(lambda x, *, table: x)(1.0, table=p),
        lambda: g.map(lambda row: row[0], signature="(n)->()")(p),
        lambda: g.stencil()(lambda a: a[0])(p),
        lambda: g.gather()(p, [0]),
        lambda: g.map(lambda p, q: p).reduce(p),
    ]:
        with pytest.raises(TypeError, match="holds records, and must hold numbers here"):
            call()
    with pytest.raises(TypeError, match="must be an array of"):
        g.map(lambda p: 1)(np.zeros(2, [("name", "U3")]))


@dataclass(frozen=True, slots=True)
class Vector:
    x: float
    y: float = 1.5

    def __add__(self, other):
        return Vector(self.x + other.x, y=self.y + other.y)

    @property
    def norm(self):
        return math.sqrt(self.x * self.x + self.y * self.y)


@dataclass
class Body:
    place: Vector
    scale: InitVar[float] = 2.0
    weights: tuple = field(default_factory=lambda: (1, 2))
    mass: float = field(default=3.0, kw_only=True)
    energy: float = field(init=False)

    def __post_init__(self, scale):
        self.energy = self.mass * scale
        if self.place.x < 0:
            self.flip()

    def flip(self):
        self.energy = -self.energy


@dataclass(frozen=True)
class Unit:
    length: float

    def __init__(self, x, y):
        object.__setattr__(self, "length", max(x, y))


def test_a_kernel_builds_dataclasses_as_python_does(backend):
    def kernel(x):
        v = Vector(x)
        for _ in range(3):
            v = v + Vector(0.5, x) if v.x < 1 else dataclasses.replace(v, y=0.0)
        first, second = Body(v), Body(Vector(-x), 4.0, mass=x)
        return (
            v.norm,
            first.energy + first.weights[1],
            second.energy,
            Unit(x, 0.25).length,
            isinstance(v, Vector),
        )

    x = np.linspace(-3, 3, 13)
    for actual, expected in zip(run(backend, kernel, x), zip(*map(kernel, x), strict=True), strict=True):
        assert_same_bits(actual, np.array(expected))
    assert_same_bits(pickle.loads(pickle.dumps(g.map(kernel)))(x)[1], g.map(kernel)(x)[1])


@dataclass
class Pair:
    x: float
    y: float = 2.0


class Undecorated(Pair):
    def __post_init__(self):
        self.x = 100.0


@dataclass(init=False)
class Inheriting(Pair):
    y: float = 7.0
    z: float = 4.0


def test_an_inherited_constructor_knows_only_its_own_class():
    def kernel(x):
        return (
            Undecorated(x).x,
            Inheriting(x).y,
            Inheriting(x).z,
            Pair(x) == Pair(1.0),
            Pair(x) != Pair(x, 3.0),
        )

    assert [result.item() for result in g.map(kernel)(np.ones(1))] == list(kernel(1.0))


@dataclass
class Caching:
    x: float

    @functools.cached_property
    def twice(self):
        return 2 * self.x

    @property
    def following(self):
        return self.twice + 1

    def __post_init__(self):
        self.x = self.following


@dataclass
class Guarded:
    x: float

    def __setattr__(self, name, value):
        super().__setattr__(name, abs(value))


def changes_a_field(x):
    body = Body(Vector(x))
    body.mass = x
    return body.mass


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: Vector().x, "missing a required argument: 'x'"),
        (lambda x: Guarded(x).x, "__setattr__"),
        (lambda x: Caching(x).twice, "before the fields are final"),
        (changes_a_field, "cannot change an item or an attribute"),
        (lambda x: Body(Vector(x)).flip(), "cannot change an item or an attribute"),
    ],
)
def test_what_a_dataclass_cannot_do_is_refused(function, message):
    with pytest.raises(g.CompileError, match=message):
        g.map(function)(1.0)


@pytest.mark.parametrize(
    ("call", "versions"),
    [
        ("P().k", ["float = 2.0", "float = 3.0"]),
        ("P().k", [f"float = field(default_factory=lambda: {k})" for k in (2.0, 3.0)]),
        ("P(x).k", [f"float = field(default=5.0, {x})" for x in ("init=True", "init=False", "kw_only=True")]),
    ],
)
def test_the_cache_notices_a_changed_constructor(tmp_path, monkeypatch, call, versions):
    monkeypatch.setenv("GOMPUTE_CACHE_DIR", str(tmp_path))
    for declared in versions:
        scope = {"dataclass": dataclass, "field": field, "__name__": __name__}
        exec(f"@dataclass\nclass P:\n k: {declared}\n j: float = 0.0\nf = lambda x: {call}", scope)
        assert g.map(scope["f"])(np.ones(1)).tolist() == [scope["f"](1.0)]
    assert any(tmp_path.rglob("*"))
