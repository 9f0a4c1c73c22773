"""Calls along the axes of Dask arrays give what they give in memory, wherever the chunks are cut."""

import math
import pickle

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
from dask.base import tokenize

import gompute_py as g
from gompute_py.core.recipes import as_tuple
from tests.interop import axis_specs as specs
from tests.interop.axis_specs import random
from tests.interop.lazy import never_computing
from tests.support import run_python

CUBE = random(7, 6, 5)
AXES = [None, 0, -1, (0, 2), (2, 1, 0), ()]


def cut(array, rng, whole=()):
    """Return an array in chunks of random lengths, some of them empty."""

    def chunks(axis, extent):
        cuts = rng.integers(0, extent + 1, 0 if axis in whole else rng.integers(4))
        return tuple(np.diff([0, *sorted(cuts), extent]).tolist())

    return da.from_array(array, tuple(chunks(*pair) for pair in enumerate(array.shape)))


def assert_lazy(call, expected):
    with never_computing():
        results = as_tuple(call())
    for lazy, wanted in zip(results, map(np.asarray, as_tuple(expected)), strict=True):
        assert isinstance(lazy, da.Array) and (lazy.shape, lazy.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(lazy.compute(scheduler="sync"), wanted, 1e-12, 1e-12, strict=True)
        for cell in list(np.ndindex(lazy.numblocks))[-1:] if lazy.ndim else ():
            assert lazy.blocks[cell].compute(scheduler="sync").shape == lazy.blocks[cell].shape


def assert_as_in_memory(spec, *inputs, **options):
    local, local_options = dask.compute(inputs, options, scheduler="sync")
    assert_lazy(lambda: spec(*inputs, **options), spec(*local, **local_options))


@pytest.mark.parametrize(
    ("spec", "function"),
    [
        (specs.total, np.sum),
        pytest.param(specs.mean, np.mean, marks=pytest.mark.slow),
        pytest.param(g.var(), np.var, marks=pytest.mark.slow),
        pytest.param(g.min(), np.min, marks=pytest.mark.slow),
    ],
)
def test_reductions_cross_chunks(spec, function):
    rng = np.random.default_rng(1)
    for axis in AXES:
        for keepdims in (False, True):
            options = {"axis": axis, "keepdims": keepdims}
            assert_lazy(lambda o=options: spec(cut(CUBE, rng), **o), function(CUBE, **options))
    assert_lazy(lambda: spec(da.from_array(CUBE, (1, 6, 2)), axis=(0, 2)), function(CUBE, (0, 2)))


def test_positions_are_global_and_the_first_wins_a_tie():
    rng = np.random.default_rng(2)
    for axis in [None, 0, 2] * 3:
        assert_lazy(lambda axis=axis: specs.peak(cut(CUBE, rng), axis=axis), CUBE.argmax(axis))
    assert_as_in_memory(specs.peak, cut(CUBE, rng), axis=(0, 2), keepdims=True)


@pytest.mark.slow
def test_positions_of_several_results_under_a_mask():
    rng, both = np.random.default_rng(3), g.argmin(lambda x: (x, -x), skipna=True)
    holed, mask = np.where(CUBE == -4, np.nan, CUBE), random(7, 1, 5, seed=4) > -3
    for axis in [None, 0, (0, 1)] * 2:
        assert_as_in_memory(both, cut(holed, rng), axis=axis, where=cut(mask, rng))
        assert_as_in_memory(specs.spread, cut(holed + 1e6, rng), axis=axis, where=mask)


def test_a_mask_may_be_lazy_or_not():
    rng, mask = np.random.default_rng(5), random(6, 1, seed=6) > 0
    for axis in (None, 1):
        expected = CUBE.sum(axis, where=mask)
        for x, where in ((cut(CUBE, rng), mask), (cut(CUBE, rng), cut(mask, rng)), (CUBE, cut(mask, rng))):
            assert_lazy(lambda x=x, w=where, axis=axis: specs.total(x, axis=axis, where=w), expected)
        assert_as_in_memory(specs.total, cut(CUBE, rng), axis=axis, where=False)


@pytest.mark.slow
def test_an_identity_is_combined_once():
    pairs = g.reduce(lambda a, b: (a[0] + b[0], max(a[1], b[1])), (100.0, -9.0), of=lambda x: (x, x))
    lazy = da.from_array(CUBE, ((0, 2, 0, 5), 3, 2))
    assert_lazy(lambda: pairs(lazy, axis=0), (100 + CUBE.sum(0), CUBE.max(0)))
    assert_lazy(lambda: g.scan(lambda a, b: a + b, 100.0)(lazy, axis=0), 100 + CUBE.cumsum(0))


def test_empty_axes_are_as_in_numpy():
    nothing = da.zeros((0, 4), chunks=2)
    for axis in (0, 1):
        assert_as_in_memory(specs.total, nothing, axis=axis)
        assert_as_in_memory(specs.running, nothing, axis=axis)
    a, b = da.ones((4, 1), chunks=((1, 3), (1, 0))), da.ones((4, 0), chunks=((2, 2, 0), (0, 0)))
    for axis in (None, 0, 1):
        assert_as_in_memory(specs.recurrence, a, b, axis=axis)
    assert_as_in_memory(specs.running, da.ones((1, 3, 2), chunks=((1, 0), (3, 0, 0), (2,))))
    with pytest.raises(ValueError, match="empty array"):
        specs.peak(nothing, axis=0)


def test_chunks_of_unknown_length():
    grid = da.from_array(CUBE[:, 0], 2)
    kept, expected = grid[grid[:, 0] > -2], CUBE[CUBE[:, 0, 0] > -2, 0]
    for spec, function in ((specs.total, np.sum), (specs.running, np.cumsum)):
        for axis in (0, 1):
            np.testing.assert_array_equal(spec(kept, axis=axis).compute(), function(expected, axis))
    for call in (lambda: specs.peak(kept, axis=0), lambda: specs.step(kept, axis=0)):
        with pytest.raises(ValueError, match="compute_chunk_sizes"):
            call()


def test_scans_cross_chunks_in_order():
    rng, signs = np.random.default_rng(7), np.sign(random(6, 1, seed=8) + 0.5)
    for axis in [None, 0, 1, -1] * 2:
        assert_lazy(lambda axis=axis: specs.running(cut(CUBE, rng), axis=axis), CUBE.cumsum(axis))
        assert_as_in_memory(specs.recurrence, signs, cut(CUBE, rng), axis=axis)
    assert_as_in_memory(specs.running, da.from_array(random(20_000), 9000))
    assert_as_in_memory(specs.running, da.from_array(CUBE).max())


def test_no_chunk_of_a_scan_waits_for_the_result_of_another():
    lazy = specs.running(da.ones(12, chunks=2))
    needs, _ = dask.core.get_deps(dict(lazy.dask))
    assert not any(key[0] == lazy.name for keys in needs.values() for key in keys)


@pytest.mark.parametrize(
    "mode",
    [
        "wrap",
        "mirror",
        *(pytest.param(m, marks=pytest.mark.slow) for m in ("reflect", "nearest", "constant")),
    ],
)
def test_stencils_are_right_at_every_edge(mode):
    rng = np.random.default_rng(9)
    spec = specs.wrapped if mode == "wrap" else g.stencil(specs.lopsided, mode=mode, cval=7)
    for shape in ((11, 9), (2, 3), (3, 2), (4, 1), (0, 5)):
        for lazy in (cut(random(*shape), rng), cut(random(*shape), rng), da.from_array(random(*shape), 1)):
            assert_as_in_memory(spec, lazy)
    assert_as_in_memory(spec, cut(CUBE, rng), axis=(2, 0))


@pytest.mark.slow
def test_a_stencil_of_several_inputs_and_results():
    rng = np.random.default_rng(10)
    both = g.stencil(lambda a, b: (a[-2, 0] + b[1, 1], b[0, -1]), mode="constant", cval=3)
    for other in (random(6, 1), cut(random(5), rng), cut(random(7, 6, 5, seed=1), rng)):
        assert_as_in_memory(both, cut(CUBE, rng), other)
    assert_as_in_memory(g.fuse(lambda x: x + 1, g.stencil(specs.lopsided, mode="constant")), cut(CUBE, rng))


def test_row_kernels_map_over_chunks():
    rng = np.random.default_rng(11)
    assert_as_in_memory(specs.centred, cut(CUBE, rng, [2]))
    assert_as_in_memory(specs.centred, cut(CUBE, rng, [0]), axis=0)
    assert_as_in_memory(specs.ends, cut(CUBE, rng, [1]), axis=1)
    assert_as_in_memory(specs.dot, cut(CUBE, rng, [0]), random(7), axis=0, keepdims=True)
    assert_as_in_memory(specs.dot, cut(CUBE, rng, [2]), cut(random(6, 5), rng, [1]))
    assert_as_in_memory(specs.transform, random(3, 5), cut(CUBE, rng, [2]))


def test_histograms_sum_and_tables_have_axes():
    assert_lazy(lambda: specs.counts(da.from_array(CUBE, 3)), np.histogram(CUBE, 5, (-2, 2))[0])
    look, places = g.map(lambda i, *, table: table[i, 1]), da.arange(4, chunks=3)
    for table in (random(4, 4), random(100, 100), da.from_array(random(4, 4), 2)):
        assert_as_in_memory(look, places, table=table)
        assert look(places, table=table).name != look(places, table=table.T).name


@pytest.mark.slow
def test_every_backend_merges_and_resumes(backend):
    lazy = da.from_array(CUBE, (2, 4, 5))
    for spec, inputs in ((specs.peak, [lazy]), (specs.recurrence, [np.sign(CUBE), lazy])):
        with g.Kernel(spec, backend) as kernel:
            assert_as_in_memory(kernel, *inputs, axis=0)


LAZY = da.ones((4, 6), chunks=(4, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: specs.centred(LAZY), ValueError, r"core axis n in 2 chunks.*x\.rechunk\(\{1: -1\}\)"),
        (lambda: specs.dot(LAZY, np.ones(1), axis=0), ValueError, "must have 4 items, and has 1 in b"),
        (lambda: specs.dot(LAZY, 1.0, axis=0), ValueError, "must have the axes"),
        (lambda: specs.total(LAZY, axis=2), np.exceptions.AxisError, "out of bounds"),
        (lambda: specs.total(LAZY, axis=(0, 0)), ValueError, "twice"),
        (lambda: specs.total(LAZY, dim="x"), TypeError, "Pass axis="),
        (lambda: specs.total(LAZY, where=LAZY), TypeError, "where"),
        (lambda: specs.total(LAZY[0], where=LAZY > 0), ValueError, r"where has shape \(4, 6\)"),
        (lambda: specs.total(LAZY, where=np.ma.masked_array([True])), TypeError, "masked array"),
        (lambda: specs.running(LAZY, axis=(0, 1)), TypeError, "one axis"),
        (lambda: specs.wrapped(LAZY[0]), ValueError, "offsets along 2 axes"),
    ],
)
def test_a_bad_call_is_refused_before_anything_runs(call, error, message):
    with never_computing(), pytest.raises(error, match=message):
        call()


def new_specs():
    """Return specs that no module holds, each of which differs from another only in its recipe."""
    return [
        *(g.sum(skipna=skipna) for skipna in (False, True)),
        *(g.cumsum(skipna=skipna) for skipna in (False, True)),
        *(g.var(ddof=ddof, skipna=skipna) for ddof, skipna in ((0, False), (1, False), (0, True))),
        *(make(name="same") for make in (g.prod, g.mean, g.std, g.argmin, g.argmax)),
        *(g.histogram(bins=bins, range=(0, top)) for bins, top in ((2, 1), (2, 4), (3, 4))),
        *(g.scan(combine, start) for combine, start in ((np.add, 0.0), (np.add, 1.0), (np.maximum, 1.0))),
        *(
            g.stencil(specs.lopsided, mode=m, cval=c)
            for m, c in (("wrap", 0), ("constant", 0), ("constant", 1))
        ),
        *(g.map(lambda x: x + 1, signature=signature) for signature in ("(n)->(n)", "(m,n)->(m,n)")),
    ]


def test_a_token_follows_the_recipe_and_the_options():
    tokens = list(map(tokenize, new_specs()))
    assert len(set(tokens)) == len(tokens) and tokens == list(map(tokenize, new_specs()))
    options = [{}, {"axis": 0}, {"axis": 1}, {"axis": 0, "keepdims": True}, {"where": False}]
    options += [{"where": np.arange(6) > k} for k in range(2)]
    assert len({specs.total(LAZY, **each).name for each in options}) == len(options)
    assert specs.running(LAZY, axis=0).name != specs.running(LAZY, axis=1).name
    assert specs.total(LAZY, axis=0).name == specs.total(LAZY, axis=0).name


@pytest.mark.slow
def test_specs_and_graphs_load_in_another_process(tmp_path):
    grid = np.where(CUBE[0] == 4, np.nan, CUBE[0])
    by_value, by_name = new_specs(), [specs.peak, specs.running, specs.counts, specs.centred, specs.wrapped]
    assert all(b"import_spec" in pickle.dumps(spec) for spec in by_name)
    graphs = [spec(da.from_array(grid)) for spec in by_value]
    assert len({graph.name for graph in graphs}) == len(graphs)
    cases = [(spec, spec(da.from_array(grid)), spec(grid)) for spec in by_value + by_name]
    cases += [
        (specs.total, s(da.from_array(grid, 2)), s(grid)) for s in (specs.peak, specs.running, specs.wrapped)
    ]
    (tmp_path / "cases").write_bytes(cloudpickle.dumps((grid, len(by_value + by_name), cases)))
    run_python(f"""
        import pickle
        import numpy as np
        grid, count, cases = pickle.loads(open({str(tmp_path / "cases")!r}, "rb").read())
        for k, (spec, graph, expected) in enumerate(cases):
            np.testing.assert_allclose(graph.compute(scheduler="sync"), expected)
            if k < count:
                np.testing.assert_array_equal(spec(grid), expected)
    """)


@pytest.mark.slow
def test_graphs_run_on_distributed_workers():
    from distributed import Client

    lazy = da.from_array(CUBE, (2, 6, 2))
    calls = [
        (specs.peak, 0),
        (specs.running, 2),
        (specs.centred, 1),
        (specs.wrapped, (0, 2)),
        (g.var(), (0, 1)),
    ]
    with Client(n_workers=1, threads_per_worker=2, dashboard_address=None, host="127.0.0.1"):
        for spec, axis in calls:
            np.testing.assert_allclose(spec(lazy, axis=axis).compute(), spec(CUBE, axis=axis))


@pytest.mark.slow
def test_memory_is_bounded_by_the_chunks():
    import tracemalloc

    lazy = da.random.default_rng(0).random((200 * 64, 512), chunks=(64, 512))
    for result in (
        specs.mean(lazy, axis=0),
        specs.running(lazy, axis=0).max(),
        specs.step(lazy, axis=0).max(),
    ):
        result.compute(scheduler="sync")  # It compiles the kernels.
        tracemalloc.start()
        result.compute(scheduler="sync")
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert most < math.prod(lazy.shape) * 8 / 4
