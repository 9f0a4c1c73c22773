"""A spec and the ufunc that it wraps, on the same random arguments and keywords.

Each numbered comment stands for a difference that docs/ufuncs.md lists.
"""

import warnings
from functools import cache

import numpy as np
import pytest

import gompute_py as g
from tests.support import DTYPES

# Their results are exact, so NumPy's bits do not depend on its C library.
UNARY = "negative absolute sqrt floor square sign isnan invert logical_not frexp"
BINARY = (
    "add subtract multiply divide floor_divide remainder divmod minimum fmax less equal logical_and "
    "bitwise_xor left_shift copysign ldexp"
)
UFUNCS = [getattr(np, name) for name in f"{UNARY} {BINARY} {BINARY}".split()]
TIMES = ["M8[D]", "M8[M]", "M8[s]", "m8[s]", "m8[ms]", "m8[M]"]
RULES = ["no", "equiv", "safe", "same_kind", "unsafe"]
CALLS_PER_SEED = 12


@cache
def wrapping(ufunc):
    return g.map((lambda x: ufunc(x)) if ufunc.nin == 1 else (lambda x, y: ufunc(x, y)), name=ufunc.__name__)


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.usual = self.pick([*DTYPES, g.f32, g.f64, g.i32, "m8[s]"])

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, odds):
        return self.rng.random() < odds

    def dtype(self):
        is_time = self.chance(0.7 if isinstance(self.usual, str) else 0.05)
        return np.dtype(self.usual if self.chance(0.5) else self.pick(TIMES if is_time else DTYPES))

    def shape(self):
        return tuple(self.pick([0, 1, 2, 3, 3, 4, 5, 37]) for _ in range(self.pick([0, 1, 1, 2, 2, 3])))

    def part_of(self, shape):
        """A shape that most often broadcasts to another."""
        if self.chance(0.04):
            return self.shape()
        return tuple(1 if self.chance(0.2) else n for n in shape[self.pick([0, 0, 0, 1]) :])

    def array(self, shape, dtype):
        """Small whole numbers, whose casts and sums are exact and defined in every dtype."""
        array = np.asarray(self.rng.integers(0, 2 if dtype.kind == "b" else 4, shape)).astype(dtype)
        if dtype.kind in "mM":
            array[self.rng.random(shape) < 0.1] = "NaT"
        if array.ndim and self.chance(0.3):
            array = np.asfortranarray(array) if self.chance(0.5) else np.repeat(array, 2, -1)[..., ::-2]
        return array.astype(dtype.newbyteorder()) if self.chance(0.05) else array

    def operand(self, shape):
        if self.chance(0.15):
            return self.pick([True, 2, 3, 1.5, 300, self.array((), self.dtype())[()]])
        return self.array(shape, self.dtype())


def outcome(function, *args, out=None, **keywords):
    """The results, or the built-in class of the exception. The call gets a copy of any `out`."""
    if out is not None:
        keywords["out"] = tuple(x.copy() for x in out) if isinstance(out, tuple) else out.copy()
    try:
        with warnings.catch_warnings(action="ignore"):
            result = function(*args, **keywords)
    except (TypeError, ValueError, OverflowError) as error:
        return next(cls for cls in (TypeError, ValueError, OverflowError) if isinstance(error, cls))
    return [np.asarray(item) for item in (result if isinstance(result, tuple) else [result])]


def draw_call(draw, ufunc, method):
    shape, keywords = draw.shape(), {}
    inputs = [draw.operand(draw.part_of(shape)) for _ in range(ufunc.nin)]
    if method == "outer":
        inputs = [draw.operand(shape[:1]), draw.operand(shape[1:])]
    if ufunc.nin == 1 or ufunc is np.ldexp:  # NumPy does not adapt a Python number to these loops.
        inputs = list(map(np.asarray, inputs))
    if ufunc in (np.equal, np.less):  # NumPy crashes under `where=` if a Python integer is out of range.
        inputs = [3 if type(x) is int else x for x in inputs]
    # With a time among the inputs, NumPy ignores `dtype=` in some calls.
    if draw.chance(0.35) and not any(np.asarray(x).dtype.kind in "mM" for x in inputs):
        keywords["dtype"] = draw.usual if draw.chance(0.4) and draw.usual in DTYPES else draw.pick(DTYPES)
    if draw.chance(0.35):
        keywords["casting"] = draw.pick(RULES)
    if draw.chance(0.35):
        where = draw.array(draw.part_of(shape), np.dtype(bool if draw.chance(0.95) else int))
        keywords["where"] = draw.chance(0.5) if draw.chance(0.1) else where
    if draw.chance(0.35):
        plain = outcome(getattr(ufunc, method), *inputs, dtype=keywords.get("dtype"))
        is_exact = isinstance(plain, list) and draw.chance(0.6)
        dtypes = [x.dtype for x in plain] if is_exact else [np.dtype(draw.pick(DTYPES))] * ufunc.nout
        out = tuple(draw.array(shape, dtype).astype(dtype) for dtype in dtypes)
        keywords["out"] = out if ufunc.nout > 1 else out[0]
    return inputs, keywords


def expected_of_call(ufunc, method, inputs, keywords):
    """Return the outcomes that are right, or None if NumPy's own is undefined."""
    if has_no_order(ufunc, inputs, keywords):
        return [TypeError, ValueError]
    function, keywords = getattr(ufunc, method), dict(keywords)
    dtype, rule, out = keywords.get("dtype"), keywords.get("casting"), keywords.get("out")
    outs = [] if out is None else out if isinstance(out, tuple) else [out]
    loose = outcome(function, *inputs, dtype=dtype, casting="unsafe" if rule == "unsafe" else "same_kind")
    if ufunc is np.absolute and dtype in (g.f32, g.f64) and np.iscomplexobj(inputs[0]):
        return None  # 9. `dtype=` finds a cast that NumPy does not try.
    if not isinstance(loose, list) and outs:  # The call has a fault, and perhaps another in `out`.
        return [loose, TypeError]
    if isinstance(loose, list):
        for result, array in zip(loose, outs, strict=False):
            if result.dtype != array.dtype and (result.dtype.kind in "mM" or not (dtype or rule)):
                return [TypeError]  # 1. A result is cast only if the call asks, and a time never is.
            if result.dtype.kind in "fc" and array.dtype.kind in "iu" and not is_whole(result, array.dtype):
                return None  # 2. A float saturates.
        if "where" in keywords and not outs:  # 3. A new result has zeros outside the mask.
            shape = outcome(np.broadcast_arrays, loose[0], keywords["where"])
            if isinstance(shape, list):
                keywords["out"] = tuple(np.zeros(shape[0].shape, x.dtype) for x in loose)
    right = [outcome(function, *inputs, **keywords)]
    is_too_strict = rule in ("no", "equiv", "safe") and right == [TypeError] and isinstance(loose, list)
    if is_too_strict and all(np.can_cast(x.dtype, y.dtype, rule) for x, y in zip(loose, outs, strict=False)):
        # 4. `casting` does not govern promotion inside the function.
        relaxed = outcome(function, *inputs, **keywords | {"casting": "same_kind"})
        right = [relaxed] if dtype is None else [TypeError, relaxed]
    return right


def has_no_order(ufunc, inputs, keywords):
    """8. Complex numbers cannot be compared with `<`."""
    return ufunc is np.less and any(map(np.iscomplexobj, inputs))


def is_whole(values, dtype):
    info, wide = np.iinfo(dtype), values.real.astype(float)
    return bool(np.all((info.min <= wide) & (wide < info.max)))


def draw_fold(draw, ufunc, method):
    array, keywords = draw.array(shape := draw.shape(), draw.dtype()), {}
    if draw.chance(0.7):
        keywords["axis"] = draw.pick([0, 1, -1, -1, 2, None, (0,), (0, 1)])
    if draw.chance(0.25):
        keywords["dtype"] = draw.pick(DTYPES)
    if method == "reduce":
        if draw.chance(0.3):
            keywords["keepdims"] = draw.chance(0.7)
        if draw.chance(0.4):
            keywords["initial"] = True
            if draw.chance(0.6):
                keywords["where"] = draw.array(draw.part_of(shape), np.dtype(bool))
    return [array], keywords


def expected_of_fold(ufunc, method, inputs, keywords):
    (array,), keywords, axis = inputs, dict(keywords), keywords.get("axis", 0)
    if ufunc.nin == 1 or ufunc.nout > 1:
        return [ValueError, TypeError] if ufunc.nin == 2 else [ValueError]
    if array.dtype.kind in "mM" and keywords.keys() & {"dtype", "initial"}:
        return [TypeError, ValueError]  # 1. A time is never cast, to or from a number.
    if (
        ufunc is np.ldexp
        or has_no_order(ufunc, inputs, keywords)
        or (method == "accumulate" and not array.ndim)
    ):
        return [TypeError, ValueError]  # 5. Both of the map's inputs must take its result.
    if "dtype" not in keywords:
        if ufunc in (np.add, np.multiply) and array.dtype.kind in "biu":  # 5. A fold does not widen integers.
            keywords["dtype"] = array.dtype.type
        if ufunc is np.logical_and and array.dtype != bool:  # 5. Nor does it turn numbers into bools.
            return [TypeError, ValueError]
    if np.dtype(keywords.get("dtype", array.dtype)).char == "e" and ufunc in (np.divide, np.multiply):
        return None  # 5. It rounds f16 at every step, where NumPy carries an f32.
    if method == "accumulate":
        return [outcome(ufunc.accumulate, array, **keywords)]
    keywords.setdefault("initial", None)  # 6. A map has no identity.
    axes = tuple(range(array.ndim)) if axis is None else axis
    if isinstance(axes, tuple) and 1 < len(axes) <= array.ndim:  # 7. Several axes are folded in C order.
        mask = outcome(np.broadcast_to, keywords.get("where", True), array.shape)
        if not isinstance(mask, list):
            return [mask]
        flat = (int(np.prod(array.shape[: len(axes)])), *array.shape[len(axes) :])
        more = {"where": mask[0].reshape(flat)} if "where" in keywords else {}
        right = outcome(ufunc.reduce, array.reshape(flat), **keywords | more | {"axis": 0})
        if isinstance(right, list) and keywords.get("keepdims"):
            right = [right[0].reshape((1,) * len(axes) + flat[1:])]
        return [right]
    return [outcome(ufunc.reduce, array, **keywords)]


def agree(actual, expected):
    if not (isinstance(actual, list) and isinstance(expected, list)):
        return actual is expected
    return len(actual) == len(expected) and all(
        (a.dtype, a.shape) == (b.dtype, b.shape) and np.array_equal(a, b, equal_nan=True)
        for a, b in zip(actual, expected, strict=True)
    )


def compare_call(backend, seed):
    """Return whether the call had a result."""
    draw = Draw(seed)
    ufunc = draw.pick(UFUNCS)
    method = draw.pick(["__call__"] * 5 + ["outer", "reduce", "reduce", "accumulate"] * (ufunc.nin - 1))
    make, expect = (draw_fold, expected_of_fold) if method in FOLDS else (draw_call, expected_of_call)
    inputs, keywords = make(draw, ufunc, method)
    if (right := expect(ufunc, method, inputs, keywords)) is None:
        return False
    with g.Kernel(wrapping(ufunc), backend) as kernel:
        actual = outcome(getattr(kernel, method), *inputs, **keywords)
        again = outcome(getattr(kernel, method), *inputs, **keywords)  # A plan takes this one.
    shown = f"seed {seed}: {ufunc.__name__}.{method}{inputs} with {keywords} gives {actual}, not {right}"
    assert any(agree(actual, each) for each in right), shown
    assert agree(again, actual), shown
    return isinstance(actual, list)


FOLDS = "reduce", "accumulate"


@pytest.mark.parametrize("first", range(0, 40 * CALLS_PER_SEED, CALLS_PER_SEED))
@pytest.mark.sampled(every=10)
def test_a_spec_agrees_with_the_ufunc_that_it_wraps(backend, first):
    assert sum(compare_call(backend, seed) for seed in range(first, first + CALLS_PER_SEED))
