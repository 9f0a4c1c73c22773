"""Ordinary Python in kernels. Each is compared with the same function run by Python on NumPy scalars."""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np
import pytest

import gompute_py as g
from tests.support import assert_same_bits, edge_values, run

WEIGHTS = (0.5, -0.25, 0.125, 3.0)
PAIRS = ((1, 2.5), (3, 4.5), (5, 6.5))
MODE, NOTHING, TWO = "fast", None, np.float32(2)
FLOATS = np.concatenate([np.linspace(-9, 9, 145), [0.0, -0.0, 1e-40]]).astype(g.f32)
COUNTS = np.arange(-20, 130, dtype=g.i32)
BITS = np.random.default_rng(0).integers(0, 2**64, 150, g.u64)
CASES = {}


def on(*inputs):
    def register(function):
        CASES[function.__name__] = function, inputs
        return function

    return register


class Point(NamedTuple):
    x: float
    y: float = 1.0

    def norm(self):
        return self.x * self.x + self.y * self.y

    @property
    def swapped(self):
        return Point(y=self.x, x=self.y)


def affine(x: int, a=2, *, b=1) -> int:
    return a * x + b


def total(*terms):
    return sum(terms)


def twice(f, x):
    return f(f(x))


def scaler(k):
    return lambda x: x * k


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **options):
        return function(*args, **options) + 1

    return wrapper


class Vector(NamedTuple):
    x: float
    y: float

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, k):
        return Vector(k * self.x, k * self.y)

    def __eq__(self, other):
        return self.x == other.x


class Offset:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return x + self.by


@g.map
def narrow(x: g.f64, *, k: g.i8 = 3) -> g.i16:
    return x * k


TRIPLE, HALVED, WRAPPED = scaler(3), functools.partial(affine, a=0.5), logged(affine)


@on(FLOATS)
def helpers(x):
    return affine(x), affine(x, 3, b=x), total(x, 1, *WEIGHTS), TRIPLE(x), HALVED(x), WRAPPED(x)


NUDGE = Offset(0.5)


@on(FLOATS)
def forwarded_arguments(x):
    later = functools.partial(affine, x, b=x)
    return (
        WRAPPED(x, a=5, b=x),
        affine(*(x, 3), b=2),
        WRAPPED(*(x,), a=1, b=2),
        later(4),
        later(b=0),
        NUDGE(x),
    )


@on(FLOATS)
def operators_of_a_named_tuple(x):
    v = Vector(x, 1) + 3 * Vector(1, x)
    v += v
    return v.x, v.y, v == Vector(6, 0), v != Vector(6, 0), min(x, float("inf")), g.f32("-inf")


@on(FLOATS)
def inner_functions(x):
    k = 2

    def shifted(v, by=1):
        return (lambda: v * k + by + x)()

    early = shifted(x)
    k = 5
    return early, shifted(x, by=3), twice(shifted, x), twice(lambda v: twice(TRIPLE, v), x), scaler(x)(x)


@on(FLOATS)
def other_specs(x):
    return narrow(x) + 1, narrow(x, k=-100) / 3


@on(FLOATS)
def tuples(x):
    a, (b, c) = x, (x + 1, x * 2)
    a, b, c = c, a, b
    row = (a, b, c) if x > 0 else (c, b, a)
    return (*row[::-1][:2], row[-1], len(row + row), max(row), min(*row), row == (c, b, a), x in WEIGHTS)


@on(FLOATS)
def named_tuples(x):
    p = Point(x) if x > 0 else Point(x, x)
    first, _ = p.swapped
    return p.norm(), p[0], first


@on(FLOATS)
def loops_over_tuples(x):
    s = 0
    for w in reversed(WEIGHTS):
        s = s * x + w
    for i, (f, (n, v)) in enumerate(zip((TRIPLE, HALVED, abs), PAIRS, strict=True), 1):
        if s > 40:
            break
        s += f(x) * i + n - v
    else:
        s = -s
    return s


@on(COUNTS)
def tables(n):
    first, second = PAIRS[n % 3]
    return WEIGHTS[n % 8 - 4], first, second, (n, -n, 7)[int(n > 3) + int(n > 50)]


@on(COUNTS)
def collatz(n):
    steps = 0
    while n > 1:
        n = 3 * n + 1 if n & 1 else n // 2
        steps += 1
    return steps


@on(COUNTS)
def nested_loops(n):
    found = 0
    for a in range(2, n):
        if a % 5 == 0:
            continue
        for b in range(2, a):
            if a % b == 0:
                break
            if a * b == n:
                return -a
        else:
            found += 1
    return found


@on(COUNTS)
def lanes_that_leave_by_different_constant_exits(n):
    for i in range(9):
        if i < n % 9:
            continue
        if i % 2:
            k = 10
            break
        if i % 4:
            k = 20
            break
    else:
        k = 30
    return k


@on(COUNTS)
def ranges(n):
    s = 0
    for i in range(n, -n, -7):
        s += i
    for i in reversed(range(3, n)):
        s = s * 3 % 1000 + i
    for i in range(2**63 - 4, 2**63 - 1, 2):
        s += i & 7
    return s


@on(COUNTS)
def a_loop_that_would_never_end_is_not_entered(n):
    if n > 1000:
        i = 1
        while i != 0:
            i = i % 7 + 1
        return i
    return 0


@on(COUNTS)
def conditions(n):
    match n % 5:
        case 0 | 1:
            kind = 1
        case 2 if n > 20:
            kind = 2
        case _:
            kind = 3
    return kind, 0 < n <= 50 != n, n and n - 1, (n > 5 or n < -5), n not in (1, 2), (m := n * 2) + m


@on(COUNTS)
def walrus_keeps_the_order_of_evaluation(n):
    return n + (n := n * 10) + n


@on(FLOATS)
def compile_time_branches(x):
    if MODE != "fast" or NOTHING is not None:
        print([x])
    if isinstance(x, np.floating) and x.dtype == np.float32:
        return type(x)(1) + x * TWO + np.finfo(x.dtype).eps
    raise TypeError


@on(FLOATS)
def builtins_on_floats(x):
    return abs(x), round(x), round(x, 1), *divmod(x, 0.75), pow(x, 2), int(x), float(x) / 3, bool(x)


@on(COUNTS)
def builtins_on_integers(n):
    return abs(n), round(n, -1), *divmod(n, -7), n**3, 2 ** (n & 15), any((n > 9, 0)), all((n, n - 1))


@on(FLOATS)
def numpy_functions(x):
    rounded = (
        np.floor(x),
        np.ceil(x),
        np.trunc(x),
        np.rint(x),
        math.floor(x),
        math.ceil(x),
        math.trunc(float(x)),
    )
    return *rounded, np.where(x > 0, x, 0.1), np.clip(x, -2, 3.5), np.sign(x), np.square(x), np.signbit(x)


@on(FLOATS)
def more_numpy_functions(x):
    logic = np.logical_and(x, x > 1), np.logical_xor(x > 2, x < 5), np.logical_not(x), x.is_integer()
    return *logic, np.radians(x), np.degrees(x), np.reciprocal(x), np.fmax(x, np.nan), operator.neg(x)


@on(COUNTS)
def numpy_on_integers(n):
    small = n.astype(g.u8)
    return np.clip(small, -5, 100), small.clip(max=300), np.fmod(n, -7), np.sign(n), np.minimum(n, small)


@on(BITS)
def bits(h):
    low = g.u32(h & 0x7F7FFFFF)
    views = low.view(g.f32), (h >> 2).view("f8").view(g.i64), g.u16(low & 0x3FFF).view(g.f16)
    return *views, h.bit_count(), np.bitwise_count(h.view(g.i64)), int(low).bit_count()


@on(BITS)
def hash_rng(h):
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        h = (h ^ (h >> 30)) * multiplier
    return g.f32(h >> 40) * 2.0**-24


@on(FLOATS, FLOATS[::-1])
def complex_numbers(x, y):
    z = g.c64(complex(x, y))
    # Python 3.14 multiplies its own complex numbers by a real one part by part, and NumPy does not.
    doubled = complex(z) * (2 + 0j), np.complex128(z) * 2
    return z * z.conjugate(), (z + 1j) / (z - 2.5), -(z**2), z.real - np.imag(z), z == 0, *doubled


@on((np.linspace(-2, 0.5, 20) + np.linspace(-1.2, 1.2, 15)[:, None] * 1j).astype(g.c64).ravel())
def mandelbrot(c):
    z = 0j
    for step in range(50):  # noqa: B007
        z = z * z + c
        if z.real * z.real + z.imag * z.imag > 4:
            break
    return step, z


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_agrees_with_python(any_target, name):
    if name == "numpy_on_integers" and np.__version__.startswith("2.0."):
        pytest.skip("before NumPy 2.1, np.clip refuses a limit that its array's dtype cannot hold")
    function, inputs = CASES[name]
    with np.errstate(all="ignore"):
        rows = [function(*values) for values in zip(*inputs, strict=True)]
    results = run(any_target, function, *inputs)
    if not isinstance(results, tuple):
        results, rows = (results,), [(row,) for row in rows]
    for k, (result, column) in enumerate(zip(results, zip(*rows, strict=True), strict=True)):
        assert_same_bits(
            result, np.array(column, np.result_type(*set(map(_sample, column)))), *inputs, what=k
        )


def _sample(value):
    """Stands for a value in `result_type`, where a Python number is weak."""
    return value.dtype if isinstance(value, np.generic | np.ndarray) else type(value)(2)


@pytest.mark.slow
def test_a_long_loop_body(backend):
    namespace = {}
    exec("def long(x):\n  for i in range(3):\n" + "    x = x * 3 + i\n" * 80 + "  return x", namespace)
    assert_same_bits(run(backend, namespace["long"], COUNTS), namespace["long"](COUNTS))


def test_an_index_out_of_a_tuple_raises(backend):
    with g.Kernel(g.map(lambda i: WEIGHTS[i] if i != 99 else 0), backend) as kernel:
        assert kernel(np.array([-4, 3, 99])).tolist() == [0.5, 3.0, 0]
        for index in (np.array([0, 4]), np.array([-5]), np.array([2**64 - 1], g.u64)):
            with pytest.raises(IndexError, match="tuple index out of range"):
                kernel(index)


@pytest.mark.parametrize("dtype", [g.f16, g.f32, g.f64])
def test_the_plain_python_fma_is_the_kernels(any_target, dtype):
    rng = np.random.default_rng(4)
    a, b = (rng.normal(size=500).astype(dtype) for _ in range(2))
    a, b, c = (np.append(x, rng.choice(edge_values(dtype), 2000)) for x in (a, b, -a * b))
    expected = np.array([g.fma(*values) for values in zip(a, b, c, strict=True)])
    assert_same_bits(run(any_target, lambda a, b, c: g.fma(a, b, c), a, b, c), expected, a, b, c)


def test_black_scholes_with_a_plain_helper_and_two_results(backend):
    def cdf(x):
        return 0.5 * (1 + math.erf(x / math.sqrt(2)))

    def price(s, k, t, *, r, vol):
        d1 = (math.log(s / k) + (r + vol**2 / 2) * t) / (vol * math.sqrt(t))
        d2 = d1 - vol * math.sqrt(t)
        discounted = k * math.exp(-r * t)
        return s * cdf(d1) - discounted * cdf(d2), discounted * cdf(-d2) - s * cdf(-d1)

    call, put = run(backend, price, [100.0], [100.0], [1.0], r=0.05, vol=0.2)
    assert (call[0], put[0]) == pytest.approx((10.4505836, 5.5735260), abs=5e-8)


def test_a_fault_ends_a_loop_that_would_run_on_for_ever(backend):
    def bucket(x):
        i = 0
        while WEIGHTS[i] < x:
            i += 1
        return i

    with g.Kernel(g.map(bucket), backend) as kernel:
        assert kernel([0.0, 1.0]).tolist() == [0, 3]
        with pytest.raises(IndexError):
            kernel([0.0, 5.0])


@pytest.mark.slow
def test_branches_may_nest_deeper_than_pythons_stack():
    edges = tuple(range(600))

    def first_above(x):
        for edge in edges:
            if edge > x:
                return edge
        return -1

    assert g.map(first_above)(np.array([3, 598, 599], g.i16)).tolist() == [4, 599, -1]


def test_special_methods_that_a_kernel_would_ignore_are_refused():
    class Reversed(Point):
        def __getitem__(self, index):
            return tuple(self)[-1 - index]

    class Doubled(Point):
        def __new__(cls, x):
            return super().__new__(cls, 2 * x)

    for function, message in [(lambda x: Reversed(x)[0], "__getitem__"), (lambda x: Doubled(x).x, "__new__")]:
        with pytest.raises(g.CompileError, match=message):
            g.map(function)([1])
