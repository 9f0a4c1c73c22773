"""A bundle of format 3 opens whole in this release, under this Python, and runs with no compiler."""

import hashlib

import numpy as np
import pytest

import gompute_py as g
from gompute_py.cli.main import main
from tests.artifacts.test_format1 import load_without_a_compiler
from tests.support import ROOT, assert_same_bits

FIXTURE = ROOT / "tests/fixtures/format3"
# The sums of these small whole numbers are exact. The longest rows are cut into rounds and blocks.
SHAPES = (5, 7), (3, 300), (300, 3), (1, 5000)


@pytest.fixture
def kernels(project, monkeypatch):
    return load_without_a_compiler(FIXTURE, project, monkeypatch)


def grid(shape):
    return (np.arange(np.prod(shape)) * 5 % 11).astype(g.f32).reshape(shape)


def test_the_fixture_is_the_first_file_of_its_format():
    stored = (FIXTURE / "kernels.gompute").read_bytes()
    assert stored[12] == 3 and hashlib.sha256(stored).hexdigest()[:16] == "de7bdcdae2fa988b"


def test_it_verifies(kernels):
    assert main(["verify", "kernels", "--cuda", "sm_75", "--hip", "gfx1100", "--cpu", "x86-64-v2"]) == 0


def test_every_form_of_its_reductions_runs(on):
    total, peak = on("total"), on("peak")
    for x in map(grid, SHAPES):
        for axis in (None, np.argmax(x.shape)):
            assert_same_bits(total(x, axis=axis), x.sum(axis))
            assert_same_bits(total(x, axis=axis, where=x > 3), x.sum(axis, where=x > 3))
            assert_same_bits(peak(x, axis=axis), x.argmax(axis))
    assert on("counts")(x).tolist() == np.histogram(x, 4, (0, 8))[0].tolist()

    # These sums are rounded at each step, so their bits show the order.
    uneven = (np.arange(20_001) % 997 / 7 - 71).astype(g.f32)
    assert total(uneven[None], axis=1).tobytes() == total(uneven).tobytes() == bytes.fromhex("25a098c4")
    assert on("running")(uneven)[-1].tobytes() == bytes.fromhex("10a098c4")


def test_its_scans_run(on):
    running = on("running")
    for x in map(grid, SHAPES):
        assert_same_bits(running(x, axis=1), x.cumsum(1))
    assert on("last_seen")(g.f32([1, np.nan, np.nan, 4])).tolist() == [1, 1, 1, 4]


def test_its_row_kernels_stencil_and_table_run(on):
    centred, slope = on("centred"), on("slope")
    for x in map(grid, SHAPES[:3]):
        expected = 2 * (x - x.max(1, keepdims=True)) + x.cumsum(1)[:, ::-1]
        assert_same_bits(centred(x, gain=2), expected)
        assert_same_bits(centred(x.T.copy(), gain=2, axis=0), expected.T)
        assert_same_bits(slope(x), np.roll(x, -1, 1) - np.roll(x, 1, 0))
    assert on("turned")(g.u8([[1, 2, 3], [4, 5, 6]])).tolist() == [[3, 2, 1], [6, 5, 4]]
    assert on("fare")([0, 1], [2, 0], prices=grid((2, 3))).tolist() == [10, 4]
