"""NumPy's masked arrays, against `np.ma`."""

import math

import numpy as np
import pandas as pd
import pytest

import gompute_py as g
from tests.support import run

add = g.map(lambda x, y: x + y)
RNG = np.random.default_rng(0)
GRID = np.ma.array(RNG.integers(1, 9, (4, 5, 40)).astype(float), mask=RNG.random((4, 5, 40)) < 0.4)
GRID[1, 2] = GRID[:, 3, 7] = np.ma.masked
GRID.data[GRID.mask] = -1


@g.map
def checked(x):
    if x < 0:
        raise ValueError("it is negative")
    return x


def assert_same(actual, expected):
    assert type(actual) is type(expected) and (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.array_equal(np.ma.getmaskarray(actual), np.ma.getmaskarray(expected))
    assert np.allclose(np.ma.filled(actual, 0), np.ma.filled(expected, 0), rtol=1e-13, atol=0)


def test_a_map_is_masked_where_any_input_is_and_computes_nothing_there(backend):
    row = np.ma.array(np.arange(40), mask=np.arange(40) % 7 == 0)
    total, root = run(backend, lambda x, y: (checked(x) + y, math.sqrt(x)), GRID, row)
    assert_same(total, GRID + row)
    assert_same(root, np.ma.sqrt(GRID + 0 * row))
    total[0, 0, 1] = np.ma.masked
    assert not np.shares_memory(total.mask, root.mask) and not np.shares_memory(total.mask, GRID.mask)


def test_fill_values_scalars_records_and_keywords():
    x = np.ma.array([1.0, 2.0, 3.0], mask=[False, True, False], fill_value=-5)
    assert add(x, 1).filled().tolist() == [2, -5, 4] and add(x, 1, dtype=g.f32).fill_value > 1e19
    assert add(x, np.ma.masked).mask.all() and add(x[0], x[1]).mask
    assert add(np.ma.array([1, 2]), 1).mask.tolist() == [False, False]
    assert add(x, 1, where=[True, True, False]).tolist() == [2, None, None]
    assert_same(add.outer(x, x), np.ma.add.outer(x, x))
    assert_same(checked.reference(GRID[0]), GRID[0])
    points = np.ma.array([(1, 2.0), (3, 4.0)], [("a", "i4"), ("b", "f8")], mask=[(0, 1), (0, 0)])
    assert g.map(lambda p: p.a + p.b)(points).tolist() == [None, 7]
    g.check(checked, GRID[0])
    g.check(g.max(checked), GRID[1], axis=1)


def test_out_and_run_in_place_set_the_mask(backend):
    x = np.ma.array([1.0, -2.0, 3.0, 4.0], mask=[False, True, False, False])
    out = np.ma.array([9.0] * 4, mask=[True, False, False, True])
    with g.Kernel(g.map(lambda x: 2 * checked(x)), backend) as kernel:
        assert kernel(x, out=out, where=[True, True, False, False]) is out
        assert out.tolist() == [2, None, 9, None]
        kernel(x.data[2:], out=out.harden_mask()[2:])
        assert out.data.tolist() == [2, 9, 6, 9] and out.tolist() == [2, None, 6, None]
        assert kernel.run(x) is None and x.data.tolist() == [2, -2, 6, 8] and x.mask[1]


@pytest.mark.parametrize("name", ["sum", "prod", "min", "max", "mean", "var", "std"])
@pytest.mark.sampled(every=4)
def test_a_reduction_skips_masked_elements(backend, name):
    with g.Kernel(getattr(g, name)(checked), backend) as kernel:
        for options in ({}, {"axis": 0}, {"axis": 2, "keepdims": True}, {"axis": (0, 2)}):
            assert_same(kernel(GRID, **options), getattr(GRID, name)(**options))
        assert kernel(GRID[1, 2]) is np.ma.masked and kernel(GRID[1, 2:3], axis=1).mask.all()


def test_positions_counts_scans_and_folds(backend):
    positions = run(backend, g.argmin(), GRID, axis=2)
    assert np.array_equal(positions.filled(0), GRID.argmin(axis=2)) and positions[1, 2] is np.ma.masked
    counts = run(backend, g.bincount(lambda x: int(x), bins=9), GRID)
    assert_same(counts, np.bincount(GRID.compressed().astype(int)))
    for axis in (None, 0, 2):
        assert_same(run(backend, g.cumsum(checked), GRID, axis=axis), GRID.cumsum(axis))
    assert g.cumsum()(GRID[1, 2]).mask.all()
    with g.Kernel(add, backend) as kernel:
        assert_same(kernel.reduce(GRID), GRID.sum(axis=0))
        assert_same(kernel.accumulate(GRID, axis=1), GRID.cumsum(axis=1))


def test_a_scan_combines_no_element_that_is_not_there():
    def rising(before, x):
        if x <= before:
            raise ValueError("it does not rise")
        return x

    rows = np.ma.masked_equal([[1, 2, 3], [4, 0, 0], [0, 5, 6]], 0)
    assert_same(g.map(rising).accumulate(rows, axis=1), rows)
    assert_same(g.var(ddof=1)(rows, axis=1), rows.var(axis=1, ddof=1))


def test_out_sets_the_mask_of_its_own_array_alone():
    first = np.ma.masked_equal([1.0, 2.0, 3.0], 2)
    second = -first
    add(np.ones(3), 1, out=second)
    assert (first.tolist(), second.tolist()) == ([1, None, 3], [2, 2, 2])
    add(first[1:], 1, out=second[:2])
    assert second.tolist() == [None, 4, 2]
    assert g.histogram(bins=2, range=(0, 4))(first, out=np.zeros(2, int)).tolist() == [1, 1]


def test_a_reduction_takes_its_own_mask_and_a_masked_out():
    out = np.ma.zeros((4, 5))
    assert g.sum()(GRID, axis=2, where=GRID.data > 3, out=out) is out
    assert_same(out, np.ma.masked_less_equal(GRID, 3).sum(axis=2))


def test_a_mask_is_never_lost():
    x, out = GRID[0, 0], np.zeros(40)
    for call in [
        lambda: add(x, 1, out=out),
        lambda: add(1, 1, where=x > 2),
        lambda: add(x, pd.Series(out)),
        lambda: g.map(lambda x, where: x + where)(x, 1),
        lambda: g.stencil()(lambda a: a[0])(x),
        lambda: g.map(lambda row: row[0], signature="(n)->()")(x),
        lambda: g.map(lambda i, *, table: table[i])(np.ma.array([0]), table=x),
        lambda: g.gather()(out, np.ma.array([0])),
    ]:
        with pytest.raises(TypeError, match="is a masked array"):
            call()
    assert not out.any()
    with pytest.raises(ValueError, match="do not broadcast"):
        add(x, x[:3])
