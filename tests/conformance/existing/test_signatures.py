"""The annotations, defaults and named arguments of existing functions keep their meaning."""

import numbers
import typing

import numpy as np
import numpy.typing as npt
import pytest

import gompute_py as g
from tests.conformance.existing.test_constructs import X, by_name
from tests.support import assert_same_bits


@pytest.mark.parametrize(
    "annotation",
    [npt.ArrayLike, np.ndarray, npt.NDArray, npt.NDArray[np.floating], float | None, float | np.ndarray,
     numbers.Real, typing.SupportsFloat, "pd.Series", "ArrayLike | xr.DataArray"],
    ids=lambda annotation: str(annotation)[:30],
)  # fmt: skip
def test_an_annotation_for_arrays_is_generic(annotation):
    def twice(x, *, k):
        return x * k

    twice.__annotations__ = {"x": annotation, "k": annotation, "return": annotation}
    assert repr(g.map(twice)) == "<gompute_py.map twice(x, *, k)>"


def test_an_annotation_with_a_dtype_casts():
    def half(x: npt.NDArray[np.float32]) -> "NDArray[np.float16]":  # noqa: F821
        return x / 2

    assert_same_bits(g.map(half)(np.array([3], np.int16)), np.array([1.5], np.float16))
    with pytest.raises(TypeError, match="f32"):
        g.map(half)(X)


def test_an_input_may_be_named_or_left_out(backend):
    with g.Kernel(g.map(lambda x, a=2.0, b=1.0: a * x + b), backend) as line:
        for _ in range(3):
            assert_same_bits(line(X, b=X), 3 * X)
            assert_same_bits(line(a=X, x=X), X * X + 1)
        line.run(data := X.copy(), b=0.5)
        assert_same_bits(data, 2 * X + 0.5)
        with pytest.raises(TypeError, match="both by position and by name"):
            line(X, x=X)
        with pytest.raises(TypeError, match="Pass x too"):
            line(a=X)


def test_a_named_input_is_aligned_and_chunked_as_any_other():
    import dask.array as da
    import pandas as pd

    spec, series = g.map(by_name), pd.Series(X)
    expected = np.minimum(2 * X + 5, X * X)
    assert_same_bits(spec(series, limit=(series * series)[::-1]).to_numpy(), expected)
    assert_same_bits(spec(X, limit=da.from_array(X * X, 3)).compute(), expected)
    assert_same_bits(spec(da.from_array(X, 3), "LINEAR").compute(), X)


def test_star_args_take_any_number_of_inputs():
    def total(first, *rest, scale=1, **options):
        return scale * sum(rest, first) * options.get("factor", 1)

    spec = g.map(total)
    for count in (1, 3, 2, 3):
        assert_same_bits(spec(*[X] * count, scale=2), 2 * count * X)
    assert_same_bits(spec.reference(X, 1.0), X + 1)
    assert_same_bits(g.fuse(spec, lambda y: -y)(X, X), -2 * X)
    assert_same_bits(g.map(lambda x: spec(x, x, x))(X), 3 * X)


def test_each_string_and_none_gets_a_kernel_of_its_own(backend):
    with g.Kernel(g.map(by_name), backend) as kernel:
        for _ in range(3):
            assert_same_bits(kernel(X, "linear"), X)
            assert_same_bits(kernel(X, "".join(["shift", "ed"])), 2 * X + 5)
            assert_same_bits(kernel(X, "shifted", 6.0), np.minimum(2 * X + 5, 6))
            assert_same_bits(kernel(X, "shifted", None), 2 * X + 5)


@pytest.mark.parametrize("annotated", [False, True])
def test_a_flag_that_changes_the_form_of_the_result_is_a_constant(annotated):
    def solve(x, full_output=False, *, terms=2):
        powers = [x**k for k in range(terms)]
        return (sum(powers), powers[-1]) if full_output else sum(powers)

    solve.__annotations__ = {"x": float, "full_output": bool, "terms": int} if annotated else {}
    spec = g.map(solve)
    for _ in range(3):
        assert_same_bits(spec(X), 1 + X)
        assert_same_bits(spec(X, True, terms=3), (1 + X + X * X, X * X))


def test_a_bundle_has_the_kernel_for_a_call_that_takes_the_defaults(drivers, project):
    project.write(
        """
        def _line(x, gain=2.0, limit=None, mode="plus", *, offset=1):
            y = gain * x + (offset if mode == "plus" else -offset)
            return y if limit is None else min(y, limit)

        line = g.map(_line, dtypes=[g.f64])
        """
    )
    g.emit_kernels(project.load(), cuda="sm_75", hip="off", cpu="off")
    with g.Kernel(project.load().line, "cuda") as kernel:
        assert_same_bits(kernel(X), 2 * X + 1)
        assert_same_bits(kernel(X, X, X), np.minimum(X * X + 1, X))
        with pytest.raises(g.BrokenBuildError, match="'minus'"):
            kernel(X, mode="minus")
