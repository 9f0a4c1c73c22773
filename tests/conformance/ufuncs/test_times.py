"""datetime64 and timedelta64, against NumPy."""

import datetime
import itertools
import warnings
from dataclasses import dataclass

import numpy as np
import pytest

import gompute_py as g
from tests.support import run

UNITS = ["Y", "M", "W", "D", "h", "15m", "s", "ms", "ns"]
DAY = np.timedelta64(1, "D")
DATES = np.array(["2024-02-29T13:00", "NaT", "1969-12-31T23:59:59", "2000-01-01"], "M8[s]")
SPANS = np.array([90, -7, "NaT", 0], "m8[m]")


def assert_same(actual, expected, what=""):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype, what
    assert np.array_equal(actual, expected, equal_nan=True), (what, actual, expected)


def assert_as_numpy(backend, function, *inputs, **params):
    with warnings.catch_warnings(action="ignore"):
        expected = function(*inputs, **params)
    results = run(backend, function, *inputs, **params)
    for k, pair in enumerate(zip(results, expected, strict=True)):
        assert_same(*np.broadcast_arrays(*pair), what=k)


def counts(dtype):
    return np.array([0, 1, -1, 2, -7, 7, 13, 59, -60, 250, "NaT"], dtype.replace("M8", "m8")).view(dtype)


@pytest.mark.parametrize(
    ("first", "second"), [("s", "s"), ("D", "ms"), ("M", "Y"), ("15m", "h"), ("ns", "W")]
)
@pytest.mark.sampled(every=4)
def test_arithmetic_on_durations(any_target, first, second):
    def kernel(a, b):
        extremes = np.minimum(a, b), np.maximum(a, b), np.fmin(a, b), np.fmax(a, b)
        tests = a < b, a <= b, a > b, a >= b, a == b, a != b, np.isnat(a), np.isnan(a), np.isfinite(a)
        return (
            a + b,
            a - b,
            a / b,
            a // b,
            a % b,
            *divmod(a, b),
            -a,
            +a,
            abs(a),
            np.sign(a),
            *extremes,
            *tests,
        )

    assert_as_numpy(any_target, kernel, counts(f"m8[{first}]")[:, None], counts(f"m8[{second}]"))


def test_durations_and_numbers(any_target):
    def kernel(a, n, x):
        return a * n, n * a, a * x, x * a, a / n, a // n, a / x, a // x, a * 3, a * 0.5, a / 2, np.isinf(a)

    n, x = np.array([0, 1, -1, 2, -3, 100], g.i16), np.array([0, 0.5, -2.75, np.nan, np.inf, 1e3], g.f32)
    assert_as_numpy(any_target, kernel, counts("m8[s]")[:, None], n, x)


@pytest.mark.parametrize(("first", "second"), [("D", "D"), ("M", "D"), ("Y", "h"), ("s", "ns"), ("M", "W")])
@pytest.mark.sampled(every=4)
def test_arithmetic_on_dates(any_target, first, second):
    def kernel(t, u, d):
        return t + d, d + t, t - d, t - u, t < u, t == u, t != u, np.maximum(t, u), np.fmin(t, u), np.isnat(t)

    t, u, d = counts(f"M8[{first}]")[:, None], counts(f"M8[{second}]"), counts(f"m8[{second}]")
    assert_as_numpy(any_target, kernel, t, u, d)


@pytest.mark.parametrize(("kind", "unit"), list(itertools.product("Mm", UNITS)))
@pytest.mark.sampled(every=13)
def test_every_change_of_unit(backend, kind, unit):
    dtypes = [f"{kind}8[{other}]" for other in UNITS]
    seconds = np.random.default_rng(0).integers(-(2**32), 2**32, 200).astype(f"{kind}8[s]")
    x = np.concatenate(
        [counts(f"{kind}8[{unit}]")[:-2], seconds.astype(f"{kind}8[{unit}]"), counts(f"{kind}8[{unit}]")[-1:]]
    )
    if kind == "m":  # NumPy's own product overflows between an average month and a nanosecond.
        dtypes = [dtype for dtype in dtypes if not {unit, dtype[3:-1]} >= {"ns", "M"}]
    assert_as_numpy(backend, lambda t: tuple([t.astype(dtype) for dtype in dtypes]), x)


def test_the_calendar_over_three_thousand_years():
    days = np.concatenate([np.arange(-800_000, 300_000), [-(10**12), 10**12]]).astype("M8[D]")

    def kernel(t):
        return t.astype("M8[M]"), t.astype("M8[M]").astype("M8[D]"), t.astype("M8[Y]").astype("M8[D]")

    assert_as_numpy("cpu", kernel, days)


def test_constants_constructors_and_counts(backend):
    def kernel(t, d):
        count = d.astype(np.int64)
        made = count.astype("m8[h]"), t.view("i8"), (d / np.timedelta64(1, "h")).astype("m8[s]")
        chosen = np.where(t > np.datetime64("2000-01-01"), t, np.datetime64("NaT", "ms"))
        return t + DAY, *made, chosen, np.clip(d, np.timedelta64(0, "s"), np.timedelta64(1, "h"))

    assert_as_numpy(backend, kernel, DATES, SPANS)
    assert_same(run(backend, lambda n: np.timedelta64(n, "D"), np.arange(3, dtype=g.u8)), np.arange(3) * DAY)


def test_branches_and_loops_promote_units(backend):
    @g.map
    def next_weekday(t):
        if np.isnat(t):
            return np.datetime64("NaT", "D")
        day = t.astype("M8[D]") + DAY
        while (day.astype(np.int64) + 3) % 7 > 4:
            day += DAY
        return day if day > np.datetime64("2000") else max(t, day)

    expected = np.array(["2024-03-01", "NaT", "1970-01-01", "2000-01-03"], "M8[s]")
    assert_same(run(backend, next_weekday, DATES), expected)
    assert_same(next_weekday.reference(DATES), expected)
    g.check(next_weekday, DATES)


def by_month(t, d):
    if d > 0:
        t = t.astype("M8[M]")
    return t


def stepped(t, d):
    day = t.astype("M8[D]")
    for _ in range(3):
        day = day + 1 + np.timedelta64(1, "h")
    return day


@pytest.mark.parametrize(
    "function",
    [
        lambda t, d: by_month(t, d).astype(np.int64),
        lambda t, d: by_month(t, d).view("i8"),
        lambda t, d: np.array(by_month(t, d) - DAY) + 1,
        lambda t, d: max(d, DAY) / 2,
        lambda t, d: (max(DAY, np.timedelta64(1, "h")) + DAY).astype(np.int64),
        lambda t, d: (DAY, np.timedelta64(1, "h"))[int(d > 0)].astype(np.int64),
        stepped,
    ],
)
def test_a_count_whose_unit_depends_on_the_path_is_refused(function):
    with pytest.raises(g.CompileError, match="its count has no one meaning"):
        g.map(function)(DATES, SPANS)


def test_a_time_whose_unit_depends_on_the_path_has_every_other_use():
    def kernel(t, d):
        late = max(d, np.timedelta64(0, "D"))
        hours = (late / np.timedelta64(1, "h")).astype("m8[h]")
        month = by_month(t, d).astype("M8[M]").astype(np.int64)
        return month, late * 3, hours + 1, late > 0, (d if late > DAY else np.timedelta64("NaT", "D")) + 1

    g.check(g.map(kernel), DATES[[0, 2, 3]], SPANS[[0, 1, 3]])


@dataclass
class Window:
    start: np.datetime64
    length: np.timedelta64


def test_parameters_and_scalars_keep_their_own_units(backend):
    shift, inside = g.map(lambda t, *, by: t + by), g.map(lambda t, *, w: w.start <= t < w.start + w.length)
    with g.Kernel(shift, backend) as kernel, g.Kernel(g.map(lambda t, by: t + by), backend) as by_position:
        for by in [DAY, np.timedelta64(3, "ms"), np.timedelta64(2, "D"), datetime.timedelta(hours=1)] * 2:
            assert_same(kernel(DATES, by=by), DATES + np.timedelta64(by))
            assert_same(by_position(DATES, by), DATES + np.timedelta64(by))
    window = Window(datetime.date(2024, 2, 29), DAY)
    assert run(backend, inside, DATES, w=window).tolist() == [True, False, False, False]


def test_an_annotation_fixes_the_unit():
    seconds = np.dtype("m8[s]")

    @g.map
    def later(t: np.dtype("M8[s]"), *, by: seconds = DAY) -> np.dtype("M8[D]"):
        return t + by

    assert_same(later(DATES.astype(">M8[s]")), (DATES + DAY).astype("M8[D]"))
    assert later(datetime.datetime(2020, 1, 1), by=datetime.timedelta(days=2)) == np.datetime64("2020-01-03")
    for call, message in [
        (lambda: later(DATES.astype("M8[D]")), r"has dtype datetime64\[D\], and must be datetime64\[s\]"),
        (lambda: later(np.arange(3)), "has dtype int64"),
        (lambda: later(DATES, by=np.timedelta64(1500, "ms")), "cannot hold exactly"),
        (lambda: later(DATES, by=np.timedelta64(1, "M")), "cannot hold exactly"),
        (lambda: later(DATES, by=3), r"by must be timedelta64\[s\]"),
        (lambda: later(datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)), "has a time zone"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


@pytest.mark.parametrize(
    "function",
    [
        lambda t, n: t.astype("M8[ns]"),
        lambda t, n: t < np.datetime64(0, "ns"),
        lambda t, n: t + np.timedelta64(2**63 - 5, "D"),
        lambda t, n: np.timedelta64(2**40, "s") * n,
        lambda t, n: np.timedelta64(2**40, "s") * g.f64(n),
    ],
)
@pytest.mark.sampled(every=4)
def test_a_time_that_overflows_raises(backend, function):
    t, n = np.array(["NaT", "1960", "2500"], "M8[D]"), np.array([0, -5, 2**30])
    assert_same(run(backend, function, t[:2], n[:2]), function(t[:2], n[:2]))
    with pytest.raises(OverflowError, match="outgrew the 64 bits of its unit"):
        run(backend, function, t, n)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t, d: t + t, r"\+ is not defined for datetime64\[s\] and datetime64\[s\]"),
        (lambda t, d: d + np.timedelta64(1, "M"), "Give them units that NumPy can mix"),
        (lambda t, d: t + np.timedelta64(1, "Y"), "Give them units that NumPy can mix"),
        (lambda t, d: t < d, "< is not defined"),
        (lambda t, d: d + 0.5, "is not defined"),
        (lambda t, d: np.sqrt(d), "np.sqrt is not defined"),
        (lambda t, d: float(d), "Divide a duration by a unit"),
        (lambda t, d: np.where(d > d, t, d), "np.where cannot mix"),
        (lambda t, d: t if d > d else 0.5, "on one path"),
        (lambda t, d: t.year, "has no 'year' in kernels. Cast it to a unit"),
        (lambda t, d: t > np.datetime64("now"), "Pass it as a parameter"),
        (lambda t, d: t > np.datetime64("soon"), "Error parsing datetime string"),
    ],
)
def test_what_numpy_refuses_is_refused_before_anything_is_written(function, message):
    out = np.zeros(4)
    with pytest.raises(g.CompileError, match=message):
        g.map(function)(DATES, SPANS, out=out)
    assert not out.any()


def test_reductions_and_scans(backend):
    rng = np.random.default_rng(0)
    spans = rng.integers(-1000, 1000, (3, 300)).astype("m8[s]")
    spans[1, 7] = "NaT"
    dates = spans + np.datetime64("2020")
    for name, x in [("max", dates), ("argmin", dates), ("sum", spans), ("mean", spans), ("cumsum", spans)]:
        spec = getattr(g, name)()
        assert_same(run(backend, spec, x, axis=1), getattr(np, name)(x, axis=1), name)
        assert_same(spec.reference(x[:, :40], axis=1), getattr(np, name)(x[:, :40], axis=1), name)
        assert_same(run(backend, spec, x[0]), getattr(np, name)(x[0]), name)
    assert run(backend, g.min(skipna=True), dates) == np.fmin.reduce(dates, axis=None)
    assert run(backend, g.sum(), spans, where=~np.isnat(spans)) == spans[~np.isnat(spans)].sum()
    assert_same(g.sum()(spans[:0]), np.timedelta64(0, "s"))
    assert_same(g.mean()(spans[:0]), np.timedelta64("NaT", "s"))
    for spec, x in [(g.sum(), dates), (g.mean(), dates), (g.var(), spans), (g.prod(), spans)]:
        with pytest.raises(g.CompileError, match="NumPy has no such reduction"):
            spec(x)


def test_device_arrays_tables_stencils_and_gathers(backend):
    there = g.to_device(DATES, backend)
    assert_same(run(backend, lambda t: t + DAY, there[::-1]).to_host(), DATES[::-1] + DAY)
    assert_same(there[::2].to_host(), DATES[::2])
    with pytest.raises(BufferError, match="DLPack has no type"):
        there.__dlpack__()
    assert_same(run(backend, g.gather(), DATES, [3, 1]), DATES[[3, 1]])
    assert_same(run(backend, lambda t, *, all: t - all[0], DATES, all=DATES), DATES - DATES[0])
    steps = run(backend, g.stencil(mode="nearest")(lambda t: t[1] - t[0]), DATES)
    assert_same(steps[:-1], np.diff(DATES))
    hours = g.map(lambda t: (t - t[0]) / np.timedelta64(1, "h") + t.astype("i8"), signature="(n)->(n)")
    assert_same(run(backend, hours, DATES), hours.__wrapped__(DATES))
    with pytest.raises(TypeError, match="cval must be a number"):
        g.stencil(mode="constant", cval=DAY)
    assert_same(run(backend, g.map(lambda t: t[-1] - t[0], signature="(n)->()"), DATES), DATES[-1] - DATES[0])
