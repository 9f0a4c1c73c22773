"""Tables of several axes, and slices of tables, in maps and raw kernels."""

import itertools

import numpy as np
import pytest

import gompute_py as g
from tests.conformance.axes.support import assert_identical, layouts, scramble, whole
from tests.support import assert_same_bits, run

TABLE = np.arange(35, dtype=g.f32).reshape(5, 7)


@g.map
def look_up(i, j, *, t: g.Array[g.f32, 2]):
    return t[i, j]


@g.raw
def transpose(a: g.Array[g.f32, 2], out: g.Array[g.f32, 2]):
    i, j = g.block_idx().x, g.thread_idx().x
    if i < a.shape[0] and j < a.shape[1]:
        out[j, i] = a[i, j]


def test_any_layout_and_negative_indices(backend):
    rng = np.random.default_rng(0)
    with g.Kernel(look_up, backend) as kernel:
        for m, n in [(5, 7), (1, 1), (7, 5), (2, 300), (40, 1)]:
            table, i, j = whole(rng, (m, n)), rng.integers(-m, m, (20, 1)), rng.integers(-n, n, 30)
            for t in [*layouts(rng, table), np.broadcast_to(table[0], (m, n)), table.astype(g.i8)]:
                assert_same_bits(kernel(i, j, t=t), t[i, j].astype(g.f32), what=(t.shape, t.strides))
        assert kernel([1], [0], t=[[1.0, 2.0], [3.0, 4.0]]).tolist() == [3]


def test_each_index_is_checked_against_its_own_axis(backend):
    with g.Kernel(look_up, backend) as kernel:
        for i, j, t in [(0, 7, TABLE), (5, 0, TABLE), (1, -8, TABLE), (-6, 6, TABLE), (0, 0, TABLE[:, :0])]:
            with pytest.raises(IndexError):
                kernel([0, i], [0, j], t=t)
        assert kernel([4], [6], t=TABLE).tolist() == [34]


def rows_and_columns(i, *, t: g.Array[g.f32, 2]):
    row, total = t[i], 0.0
    for value in t[:, i]:
        total += value
    return row[-1] + t[i][0], total, t.shape[0] * 1000 + t.shape[1] * 100 + len(t) * 10 + len(row) + t.size


def slices(i, *, t: g.Array[g.f32, 2]):
    return t[i, 1:].sum(), t[i:, ::2].max(), t[::-1, i][0] + t[1:, 2:][-1, i], t[:i, -100:100].sum()


def slices_in_a_map(i, *, t):
    total = t[0, 0]
    for row in t[i:, ::-2]:
        for item in row[1:]:
            total += item
    return total, t[::-1, i][0] + t[1:, 2:][-1, i], t.T[i, 1], len(t[i:-1:3]), t[:i, -100:100].size


def three_axes(i, *, t: g.Array[g.f32, 3]):
    return t[i, 1, -i], t[i][2, i], t[1, i].sum(), t[:, i, 0][1]


def one_axis(i, *, t: g.Array[g.f32]):
    return t[i : i + 3].sum(), t[::-2][i], len(t[i:-1:3]), len(t[3:i])


def unannotated(i, *, t):
    return t[i, i + 1], t[i].min()


@pytest.mark.parametrize(
    ("function", "shape", "signature"),
    [
        (slices, (5, 7), "()->(),(),(),()"),
        (rows_and_columns, (5, 7), None),
        (slices_in_a_map, (5, 7), None),
        (three_axes, (5, 6, 7), "()->(),(),(),()"),
        (one_axis, (11,), "()->(),(),(),()"),
        (unannotated, (5, 7), "()->(),()"),
    ],
)
@pytest.mark.sampled(every=5)
def test_indexing_and_slicing_are_numpys(backend, function, shape, signature):
    rng, indices = np.random.default_rng(1), range(-4, 5)
    table = whole(rng, shape)
    expected = tuple(map(np.array, zip(*(function(i, t=table) for i in indices), strict=True)))
    with g.Kernel(g.map(function, signature=signature), backend) as kernel:
        for t in layouts(rng, table):
            assert_identical(kernel(np.array(indices), t=t), expected, t.strides)


@pytest.mark.slow
def test_an_index_is_checked_against_the_slice(backend):
    with g.Kernel(g.map(lambda i, *, t: t[1:3][i]), backend) as kernel:
        assert kernel([0, 1, -2], t=TABLE[0]).tolist() == [1, 2, 1]
        for bad in (2, -3):
            with pytest.raises(IndexError):
                kernel([bad], t=TABLE[0])


def test_a_raw_kernel_writes_any_layout_and_nothing_beside_it(backend):
    rng = np.random.default_rng(2)
    with g.Kernel(transpose, backend) as kernel:
        for a, out in itertools.product(layouts(rng, TABLE), layouts(rng, TABLE.T * 0)):
            out[...] = -1
            kernel[6, 8](a, out)
            assert_same_bits(out, TABLE.T, what=(a.strides, out.strides))
        framed = np.zeros((9, 7), g.f32)
        kernel[6, 8](TABLE, framed[1:-1, 1:-1])
        assert_same_bits(framed, np.pad(TABLE.T, 1))
        with pytest.raises(IndexError):
            kernel[6, 8](TABLE, np.zeros((9, 4), g.f32))


@pytest.mark.slow
def test_a_raw_kernel_writes_through_a_row_and_a_slice(backend):
    @g.raw
    def mark(t: g.Array[g.f32, 2]):
        i = g.thread_idx().x
        row = t[i]
        row[0] += 100
        t[i, 2:][i] = -1

    t, expected = scramble(np.random.default_rng(3), TABLE), TABLE.copy()
    expected[:, 0] += 100
    expected[range(5), range(2, 7)] = -1
    with g.Kernel(mark, backend) as kernel:
        kernel[1, 5](t)
    assert_same_bits(t, expected)


def test_tables_on_a_device_and_in_repeated_launches(backend):
    table, i = g.to_device(TABLE, backend), g.to_device(np.arange(3), backend)
    with g.Kernel(look_up, backend) as kernel, g.Kernel(transpose, backend) as raw:
        out = kernel.alloc(3, g.f32)
        for view in [lambda t: t] * 3 + [lambda t: t.T, lambda t: t[::-1, ::2], lambda t: t[1:, 2:]]:
            kernel.launch(i, i, t=view(table), out=out)
            assert_same_bits(out.to_host(), view(TABLE).diagonal()[:3])
            turned = kernel.alloc(view(TABLE).T.shape, g.f32)
            raw[8, 8].launch(view(table), turned)
            assert_same_bits(turned.to_host(), view(TABLE).T)


def test_the_reference_and_check_take_tables():
    i = np.arange(5)
    assert_same_bits(look_up.reference(i, -i, t=TABLE), TABLE[i, -i])
    g.check(look_up, i, -i, t=TABLE)
    g.check(transpose[6, 8], TABLE, np.zeros((7, 5), g.f32))


def test_a_table_with_other_axes_is_refused(backend):
    out = np.full(1, 7, g.f32)
    for t in (TABLE[0], TABLE[None]):
        with pytest.raises((TypeError, ValueError)):
            run(backend, look_up, [0], [0], t=t, out=out)
    assert out == 7


def too_many_indices(i, *, t: g.Array[g.f32, 2]):
    return t[i, i, i]


def writes_a_row(i, *, t: g.Array[g.f32, 2]):
    t[i][0] = 1
    return i


@pytest.mark.parametrize("function", [too_many_indices, writes_a_row])
def test_a_bad_use_of_a_table_is_refused(function):
    with pytest.raises(g.CompileError):
        g.map(function)([0], t=TABLE.copy())
