"""pandas and xarray objects come back as a ufunc would leave them. NumPy's own ufuncs are the oracle."""

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

import gompute_py as g
from tests.interop.lazy import never_computing
from tests.support import assert_same_bits, run_python

# np.add and its like reach pandas as operators, with rules of their own, so these stand for a true ufunc.
larger = g.map(lambda a, b: np.maximum(a, b))
root = g.map(lambda x: np.sqrt(x))
halves = g.map(lambda x: (x - np.trunc(x), np.trunc(x)))
dot = g.sum(lambda a, b: a * b)
lookup = g.map(lambda i, *, table: table[i])

A = pd.Series([1.0, 4.0, 9.0], list("abc"), name="v")
B = pd.Series([5.0, 2.0, 7.0], list("cbd"), name="v")
FRAME = pd.DataFrame({"p": [1.5, 4.0], "q": [9.0, 16.25]}, ["r", "s"])
GRID = xr.DataArray(
    np.arange(6.0).reshape(2, 3) + 0.5,
    {"y": [10, 20], "x": [1, 2, 3], "run": 7},
    ("y", "x"),
    name="t",
    attrs={"units": "K"},
)
ROW = xr.DataArray([9.0, 0.0, 5.0], {"x": [3, 2, 4]}, "x")


def assert_alike(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, pd.Series | pd.DataFrame):
        same = pd.testing.assert_series_equal if expected.ndim == 1 else pd.testing.assert_frame_equal
        same(actual, expected, check_exact=True)
        assert actual.attrs == expected.attrs
    elif isinstance(expected, pd.Index):
        pd.testing.assert_index_equal(actual, expected)
    elif isinstance(expected, pd.api.extensions.ExtensionArray):
        pd.testing.assert_extension_array_equal(actual, expected)
    else:
        xr.testing.assert_identical(actual, expected)


def with_attrs(value):
    value = value.copy()
    value.attrs["source"] = "meter"
    return value


PAIRS = {
    "labels that differ": (A, B),
    "names that differ": (A, B.rename("w")),
    "the same labels, unsorted": (B, B * 2),
    "duplicate labels": (A.set_axis(list("aab")), B.set_axis(list("abb"))),
    "a scalar first": (3.0, with_attrs(A)),
    "an array": (A, np.array([3.0, 3.0, 3.0])),
    "an Index": (pd.Index([2.0, 2.0, 20.0], name="v"), A),
    "two Indexes": (pd.Index([2.0, 3.0], name="v"), pd.Index([5.0, 1.0], name="v")),
    "nothing": (A[:0], A[:0]),
    "nullable": (pd.Series([1, None, 5], dtype="Int64"), pd.Series([4, 2], [2, 3], dtype="Int64")),
    "nullable and plain": (pd.Series([1, None, 5], dtype="Int64"), np.array([3, 3, 3])),
    "columns": (pd.array([1, None, 5]), pd.array([None, 2, 7])),
    "frames": (FRAME, pd.DataFrame({"q": [10.0, 0.0], "z": [1.0, 1.0]}, ["s", "t"])),
    "a frame and a row": (FRAME, np.array([2.0, 10.0])),
    "dimensions by name": (GRID, GRID.T * 0.5 + 1),
    "coordinates that differ": (GRID, ROW),
    "a DataArray and an array": (np.array([2.0, 2.0, 2.0]), GRID),
    "a Dataset": (xr.Dataset({"t": GRID, "u": GRID[0].drop_vars("y") * 3}), ROW),
    "Variables": (GRID.variable, ROW.variable),
}


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_two_inputs_align_as_for_a_ufunc(pair):
    assert_alike(larger(*pair), np.maximum(*pair))


SINGLES = {
    "Series": with_attrs(A),
    "nullable": pd.Series([2.25, None, 4.0], dtype="Float64"),
    "Index": pd.Index([2.25, 4.0], name="k"),
    "frame": with_attrs(FRAME),
    "DataArray": GRID,
    "0-d DataArray": GRID[0, 1],
    "Dataset": xr.Dataset({"t": GRID, "u": GRID * 3}, attrs={"title": "run"}),
}


@pytest.mark.parametrize("value", SINGLES.values(), ids=SINGLES)
def test_one_output_and_several_are_labelled_as_by_a_ufunc(value):
    assert_alike(root(value), np.sqrt(value))
    assert_alike(halves(value), np.modf(value))
    assert_alike(root.reference(value), np.sqrt(value))


def test_a_handle_takes_them_on_every_backend(backend):
    with g.Kernel(larger, backend) as kernel:
        assert_alike(kernel(A, B), np.maximum(A, B))
        assert_alike(kernel(GRID, ROW), np.maximum(GRID, ROW))
        out = np.empty(4)
        assert kernel.run(A, B, out=out) is None
        assert_same_bits(out, np.maximum(A, B).to_numpy())


def test_three_series_align_on_all_their_labels():
    total = g.map(lambda a, b, c: a + b + c)
    assert_alike(total(A, B, A[::-1]), A + B + A[::-1])
    assert_alike(total(B, B, B), B * 3)
    nested = pd.Series([1.0, 2, 3, 4], pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["k", "n"]))
    twice = A.set_axis(list("aab"))
    for a, b, c in (
        (nested, nested.swaplevel(), nested),
        (nested, nested, A[:2].rename_axis("k")),
        (A[:2].rename_axis("k"), A[:2].rename_axis("n"), nested),
        (twice, twice, B),
    ):
        assert_alike(total(a, b, c), a + b.rename_axis(a.index.names) + c if len(a) == 2 else a + b + c)


def test_xarrays_options_hold():
    with xr.set_options(arithmetic_join="outer", keep_attrs=False):
        assert_alike(larger(GRID, ROW), np.maximum(GRID, ROW))
    with xr.set_options(arithmetic_join="exact"), pytest.raises(ValueError, match="exact"):
        dot(GRID, ROW)


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]"])
def test_missing_values_stay_missing_and_large_integers_exact(dtype):
    column = pd.Series([2**62 + 1, None, 3], dtype=dtype)
    doubled, odd = g.map(lambda x, i: (x + i, x % 2 == 1))(column, g.index(3))
    assert_alike(doubled, pd.Series([2**62 + 1, None, 5], dtype=dtype))
    assert_alike(odd, pd.Series([True, None, True], dtype="boolean" if dtype == "Int64" else "bool[pyarrow]"))
    odd[0] = None  # each output has a mask of its own
    assert doubled.notna()[0] and column.notna()[0]
    assert root(column[1:2]).isna().all()


def test_a_kernel_never_sees_what_lies_under_a_gap():
    places = pd.Series([1, None, 2], dtype="Int8")
    shifted = g.map(lambda i, *, table: table[100 if i == 0 else i])
    assert_alike(shifted(places, table=np.array([5, 6, 7])), pd.Series([6, None, 7], dtype="Int64"))


def test_each_column_of_a_frame_keeps_its_own_type():
    frame = pd.DataFrame({"n": [1, 7], "x": np.array([2.5, 8], g.f32), "m": pd.array([None, 9])})
    frame.columns = ["n", "x", "n"]
    assert_alike(larger(frame, 3), frame.clip(lower=3))
    assert_alike(
        g.map(lambda x, k: (x + k, x))(frame, np.array([1, 2, 3], g.i8))[0], frame + np.int8([1, 2, 3])
    )


def test_reductions_align_and_give_a_scalar():
    assert_same_bits(dot(A[1:], B[:2]), np.float64(4 * 2 + 9 * 5))
    assert np.isnan(dot(A, B))
    assert_same_bits(g.sum()(pd.Series([1, 2], dtype="Int8")), np.int64(3))
    assert g.max()(FRAME) == 16.25
    assert g.bincount(bins=3)(pd.Series([2, 2, 0])).tolist() == [1, 0, 2]
    assert_alike(g.sum()(GRID), np.sum(GRID))
    assert_alike(dot(GRID[0], GRID[1]), (GRID[0] * GRID[1]).sum())  # it lies at neither's y
    assert dot(GRID, ROW).item() == (GRID * ROW).sum().item()
    assert g.bincount(lambda x: int(x) // 3, bins=2)(GRID).tolist() == [3, 3]


def test_a_gather_is_labelled_as_its_indices_and_reads_by_position():
    places = pd.Series([2, None, 0], list("xyz"), dtype="Int64")
    assert_alike(g.gather()(A, places), pd.Series([9.0, None, 1.0], list("xyz"), dtype="Float64"))
    assert g.gather()(A, [1]).tolist() == [4]
    assert g.scatter()(A, pd.Series([0, 1, 2], list("cba")), out=np.zeros(3)).tolist() == [9, 4, 1]


def test_a_dask_backed_data_array_stays_lazy():
    lazy = GRID.chunk(x=2)
    centred = g.map(lambda x, *, mean: x - mean)
    with never_computing():
        results = larger(lazy, ROW), *halves(lazy), g.sum()(lazy), centred(GRID, mean=lazy.mean())
    assert all(isinstance(result.data, da.Array) for result in results)
    expected = np.maximum(GRID, ROW), *np.modf(GRID), np.sum(GRID), GRID - GRID.mean()
    assert_alike(tuple(result.compute() for result in results), expected)
    assert g.sum()(ROW.chunk()).name is None


def test_a_tensor_beside_them_does_not_decide_the_results_kind(torch):
    table = torch.ones(2, dtype=float)
    assert_alike(
        lookup(pd.Series([1, None], dtype="Int8"), table=table), pd.Series([1, None], dtype="Float64")
    )
    assert type(lookup(da.arange(2), table=table).compute()) is np.ndarray


def test_check_aligns_its_inputs():
    g.check(larger, A, B[::-1].set_axis(list("cba")))
    g.check(dot, GRID, ROW)


GAPPED = pd.Series([1, None], dtype="Int64")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: g.sum()(GAPPED), r"sum: x has missing values.*dropna"),
        (lambda: g.bincount(bins=2)(GAPPED.astype("int64[pyarrow]")), "has missing values"),
        (lambda: g.sum()(GAPPED.to_frame()), "has missing values"),
        (lambda: root(GAPPED, out=np.zeros(2)), "has missing values"),
        (lambda: lookup([0], table=GAPPED), "table has missing values"),
        (lambda: g.gather()(GAPPED, [0]), "src has missing values"),
        (lambda: root([GAPPED, GAPPED]), "has missing values"),
        (lambda: root(pa.array([1, None])), "has missing values"),
        (lambda: root(pa.chunked_array([[1.0], [None]])), "has missing values"),
        (lambda: g.map(lambda x: x * 1j)(GAPPED), "a complex column cannot hold missing values"),
        (lambda: root(pd.Series(["a"])), "x has dtype .*astype"),
        (lambda: root(pd.Series([1, None], dtype="category")), "x has dtype category"),
        (lambda: root(pd.Series(pd.to_datetime(["2020-01-01"]))), "sqrt is not defined for datetime64"),
        (lambda: root(pd.MultiIndex.from_arrays([[1], [2]])), "x has dtype object"),
        (lambda: g.sum()(FRAME.astype({"p": "i8"})), "columns of several dtypes"),
        (lambda: g.bincount(bins=9)(GRID.to_dataset()), "is a Dataset.*one of its variables"),
        (lambda: larger(FRAME, A), "a DataFrame and a Series"),
        (lambda: larger(GRID, A), "to_xarray"),
        (lambda: larger(A, da.ones(3)), "b is lazy"),
        (lambda: g.Kernel(root, "cpu").run(A), r"run\(\) cannot write into a Series"),
        (lambda: g.Kernel(root, "cpu").run(GRID), r"run\(\) cannot write into a DataArray"),
        (lambda: root(A, out=A), "out must be a NumPy array"),
        (lambda: g.map(lambda a: g.i64(a))(A, A), "takes 1 input"),
    ],
)
def test_what_cannot_be_kept_is_refused_with_the_fix(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_gap_that_alignment_makes_is_explained():
    def both(a: g.i64, b: g.i64):
        return a & b

    with pytest.raises(TypeError, match=r"(?s)would narrow.*join='inner'"):
        g.map(both)(A.astype(int), B.astype(int))
    with pytest.raises(ValueError, match=r"b has shape \(2, 3\), which does not fit labels of shape \(3,\)"):
        larger(A, np.ones((2, 3)))


def test_a_library_is_imported_only_when_its_objects_appear():
    run_python("""
        import sys
        import numpy as np
        import gompute_py as g

        double = g.map(lambda x: 2 * x)
        double(np.arange(3.0)), double([1.0])
        assert not {"pandas", "xarray", "dask", "cloudpickle"} & set(sys.modules)
        import pandas as pd
        assert double(pd.Series([1.0])).tolist() == [2]
        assert not {"xarray", "dask"} & set(sys.modules)
    """)
