"""Code that was written for Python floats, NumPy arrays or numba gives plain Python's results."""

import collections
import functools
import pickle
import warnings

import numba
import numpy as np
import pytest

import gompute_py as g
from tests.support import assert_same_bits, run

X = np.array([-2.5, -1.0, 0.0, 0.5, 1.0, 3.25, 7.0])
COEFFICIENTS = [1.5, -2.0, 0.25]
TERMS = np.array([[1.0, 2.0, 0.5], [3.0, -1.0, 0.25]])
MODELS = {"linear": (1.0, 0.0), "shifted": (2.0, 5.0)}


@numba.njit
def jitted(x):
    return x * x + 1


@numba.vectorize(["float64(float64, float64)"])
def vectorized(x, y):
    return jitted(x) - y


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if "old" in kwargs:
            warnings.warn("old has been renamed", DeprecationWarning, stacklevel=2)
        return function(*args, **kwargs)

    return wrapper


@passing_on
def decorated(x, gain=2.0, *, offset=1.0):
    return x * gain + offset


@numba.njit("float64(float64)")
def inverse(v):
    return v**-1


@numba.vectorize(["int64(float32)", "int64(float64)"])
def truncated(v):
    return v * 1.5


def numba_signatures(x):
    return inverse(np.int64(x) ** 2 + 1) + truncated(x)


def rebound_in_loops(x):
    a, b, c = [1.0], {"v": 30.0}, np.ones(2)
    if x > 0:
        for _ in range(3):
            a = [a[0] + x]
        while b["v"] < 100:
            b = {"v": b["v"] * 2 + x}
    for _ in range(int(abs(x))):
        a = [a[0] + c[1]]
        for _ in range(int(abs(x))):
            c = c * 2
    return a[0] + b["v"] + c[0]


def double_buffer(x):
    u, v = np.array([x, 0.0]), np.zeros(2)
    for _ in range(100):
        v[0], v[1] = u[0] * 0.9 + u[1], u[1] * 0.5 + 1
        u[:] = v
    return u[0]


def ufuncs_into_scratch(x):
    a = np.ones(3)
    np.multiply(a, x, out=a, where=[True, False, True])
    return np.negative(a, out=a)[0] + a[1] + a.reshape(3, 1).T.ravel()[2]


def array_or_scalar(x):
    y = np.where(x > 0, np.float32(x), 0)
    y *= np.float64(1.1)
    found = {0.1: 1.0, 0.5: 2.0}.get(np.float32(x - 0.4), 7.0)
    return float(y + np.isscalar(y) + 10 * np.atleast_1d(x).ndim + found + any(c > x for c in COEFFICIENTS))


def numba_helpers(x):
    return vectorized(x, 2.0)


def horner(x):
    total = 0.0
    for c in reversed(COEFFICIENTS):
        total = total * x + c
    return total


def grown_list(x):
    powers = [1.0]
    for _ in range(4):
        powers.append(powers[-1] * x)
    first, *middle, last = powers
    return first + sum(middle) - last + len(powers)


def comprehensions(x):
    squares = {k: x * k for k in (1, 2, 3)}
    return sum(v for k, v in squares.items() if k > 1) + max([x + c for c in COEFFICIENTS])


def aliased_list(x):
    items = [x, 1.0]
    same = items
    same[1] = x * 3
    return items[1]


def varying_store(x):
    counts = [0.0] * 3
    counts[int(abs(x)) % 3] += x
    return counts[0] + 10 * counts[1] + 100 * counts[2]


def zipped_ranges(x):
    total = 0.0
    for k, (i, j) in enumerate(zip(range(int(abs(x))), range(10, 15), strict=False), 1):
        total += k * i + j
    return total


def global_table(x):
    total = 0.0
    for row in range(TERMS.shape[0]):
        total += TERMS[row, 0] * (TERMS[row, 1] + TERMS[row, 2] * x)
    return total + TERMS[int(x > 0), 2] + np.sum(TERMS[:, 0] * x)


def scratch(x):
    m, v = np.zeros((2, 2)), np.empty(2)
    m[0, 0] = m[1, 1] = x
    m[0, 1] += 2
    v[:] = 1.0, x
    return (m @ v)[0] + m.T[1, 0] + m.sum()


def array_idioms(x):
    x = np.asarray(x, dtype=float)
    y = np.full_like(x, 4.0)
    y[x < 0] = 0
    big = x > 1
    y[big] = x[big] * 2
    if np.any(x > 5) and np.all(np.isfinite(x)):
        y = y + 1
    return y


def stores_into_a_result(x):
    y = x * 2
    y[y < 0] = 0
    return y


def safe_quotient(x):
    x = np.asarray(x)
    ratio = np.divide(1, x, out=np.ones_like(x), where=x != 0)
    np.maximum(ratio, -0.5, out=ratio)
    return 0.0 if np.allclose(ratio, 2) else ratio


def contexts_and_imports(x):
    from math import floor

    with np.errstate(divide="ignore", invalid="ignore"):
        return floor(x) + np.float64(1) / x


def mirrored(x):
    return 1 - mirrored(-x) if x < 0 else x / (1 + x)


def handled(x):
    def root(v):
        if v < 0:
            raise ValueError(f"{v} is negative")
        return v * 0.5

    bonus = 0.0
    try:
        y = root(x)
    except KeyError:
        y = -2.0
    except ValueError:
        y = -1.0
    else:
        y += 100
    finally:
        bonus += 1000
    return y + bonus


def sorted_by_exception(x):
    steps, bonus, k = [1.0, 2.0, 4.0], 0.0, int(x)
    try:
        try:
            if x < -1:
                raise ValueError("x is too small")
            if x == 0:
                raise ZeroDivisionError
            y = steps[k] + {1: 8.0, 2: 16.0}[abs(k)]
        except (ZeroDivisionError, KeyError):
            y = -1.0
        finally:
            bonus += 100
    except IndexError:
        y = -2.0
    except ValueError:
        y = -3.0
    return y + bonus


def loop_over_a_chosen_row(x):
    grid, total = np.array([[1.0, 2.0, x], [x, 4.0, 8.0]]), 0.0
    row = grid[int(x > 0)]
    for item in row:
        total = total * 2 + item
        grid[:, 2] += 1
    return total


def continues_in_finally(x):
    y = x * 2
    for _ in range(2):
        try:
            if x < 0:
                break
        finally:
            while y < 10:
                y += 3
                if y < 5:
                    continue
                break
        y -= 100
    return y


def returns_from_finally(x):
    try:
        if x < 0:
            return -1.0
        y = x * 2
    finally:
        if x == 1:
            return 9.0  # noqa: B012
    return y


def loops_in_finally(x):
    total, trips = 0.0, int(abs(x)) + 2
    try:
        try:
            if x < 0:
                raise ValueError("x is negative")
            if x > 1:
                raise KeyError(x)
        finally:
            for k in range(trips):
                total += k
            for weight in (0.5, x):
                total += weight
    except ValueError:
        return -total
    except KeyError:
        return 10 * total
    return total


def duck_typed(x):
    try:
        return x.values
    except AttributeError:
        return x + (1 if np.isscalar(x) else 2)


def by_name(x, model="shifted", limit=None):
    slope, offset = MODELS[model.lower()]
    y = slope * x + offset
    return y if limit is None else min(y, limit)


def folded(x):
    return functools.reduce(np.maximum, [x, -x, 1.0])


PLAIN = [jitted, decorated, numba_helpers, horner, grown_list, comprehensions, aliased_list, varying_store]
PLAIN += [zipped_ranges, global_table, scratch, array_idioms, contexts_and_imports, mirrored, handled]
PLAIN += [numba_signatures, rebound_in_loops, double_buffer, ufuncs_into_scratch, array_or_scalar]
PLAIN += [sorted_by_exception, loop_over_a_chosen_row, returns_from_finally, loops_in_finally]
PLAIN += [safe_quotient, duck_typed, by_name, folded, np.vectorize(horner), functools.cache(mirrored)]
PLAIN += [continues_in_finally]


@pytest.mark.parametrize("function", PLAIN, ids=lambda function: function.__name__)
@pytest.mark.sampled(every=7)
def test_it_gives_what_python_gives_for_each_element(backend, function):
    expected = np.array([function(x) for x in X], float)
    assert_same_bits(run(backend, function, X), expected)
    assert_same_bits(g.map(function).reference(X), expected)


def test_a_store_under_a_mask_gives_what_numpy_gives_for_the_array():
    spec = g.map(stores_into_a_result)
    assert_same_bits(spec(X), stores_into_a_result(X))
    g.check(spec, X)
    assert_same_bits(spec.reference(X), stores_into_a_result(X))


def test_the_signatures_of_a_numba_kernel_cast():
    for spec in (g.map(inverse), pickle.loads(pickle.dumps(g.map(inverse)))):
        assert spec(np.array([1, 2, 4])).tolist() == [1, 0.5, 0.25]
    assert_same_bits(g.map(truncated)(X), truncated(X))


def test_an_unread_container_from_outside_may_be_huge_or_hold_itself():
    config = collections.namedtuple("Config", "gain samples")(2.0, list(range(1_000_000)))
    (cycle := []).append(cycle)
    spec = g.map(lambda x: x * config.gain + TERMS.strides[0] if cycle is not None else x)
    assert_same_bits(spec(X), X * 2 + 24)


def test_a_numba_ufunc_is_a_kernel_for_a_map_and_for_a_reduction():
    assert_same_bits(g.map(vectorized)(X, 2.0), X * X - 1)
    assert g.sum(jitted)(X) == g.sum()(jitted)(X) == np.sum(X * X + 1)


def test_deep_recursion_is_an_error_after_the_run(backend):
    def halvings(x):
        return 0 if x < 1 else 1 + halvings(x / 2)

    with g.Kernel(g.map(halvings), backend) as kernel:
        assert kernel(X).tolist() == [halvings(x) for x in X]
        with pytest.raises(RecursionError, match="Write it as a loop"):
            kernel(X * 1000)


@pytest.mark.parametrize(
    ("change", "expected"), [("TABLE[1] = 5", 15), ("ITEMS[0][0] = 1", 5), ("NAMED['k'] = 4", 10)]
)
def test_the_contents_of_outside_containers_count_towards_staleness(project, monkeypatch, change, expected):
    monkeypatch.setenv("GOMPUTE_CACHE_DIR", str(project.folder / "cache"))
    source = """
        TABLE, ITEMS, NAMED = np.array([1, 2]), [[2]], {"k": 1}
        f = g.map(lambda i: TABLE[i] * (ITEMS[0][0] + NAMED["k"]) + (ITEMS[0][0] == 1) - 2 * (NAMED["k"] > 1))
        """
    project.write(source)
    first = project.load()
    assert first.f([1]) == 6
    exec(change, vars(first))
    assert first.f(np.array([1], np.int32)) == 6  # A spec keeps what its first use saw.
    exec(change, vars(second := project.load()))
    assert second.f([1]) == expected
