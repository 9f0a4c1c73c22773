"""The programs in `examples/`, on small inputs."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support import ROOT


def run_example(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_option_pricing_gives_the_textbook_prices(monkeypatch, capsys):
    monkeypatch.setenv("GOMPUTE_BACKENDS", "cpu")
    book = run_example("option_pricing.py", monkeypatch=monkeypatch)["book"].set_index("strike")
    np.testing.assert_allclose(book.loc[100, ["call", "put"]], [10.4505836, 5.5735260], atol=1e-7)
    greeks = book.loc[100, ["delta", "gamma", "vega", "theta", "rho"]]
    np.testing.assert_allclose(greeks, [0.636831, 0.018762, 37.524035, -6.414028, 53.232482], atol=1e-6)
    np.testing.assert_allclose(book.implied, 0.2, atol=1e-9)
    assert f"at 100, the calls are worth {(book.held * book.call).sum():.2f}" in capsys.readouterr().out


def test_the_image_filter_saves_the_edges(monkeypatch, tmp_path):
    monkeypatch.setenv("GOMPUTE_BACKENDS", "cpu")
    source, output = tmp_path / "step.png", tmp_path / "edges.png"
    Image.fromarray(np.array([[0, 0, 10, 10, 200]] * 3, np.uint8)).save(source)
    run_example("image_filter.py", source, "--output", output, monkeypatch=monkeypatch)
    with Image.open(output) as picture:
        assert np.asarray(picture).shape == (3, 5, 3)
        np.testing.assert_allclose(np.asarray(picture)[1].T, [[0, 40, 40, 255, 255]] * 3, atol=1)
    run_example("image_filter.py", "--output", output, monkeypatch=monkeypatch)
    with Image.open(output) as picture:
        assert picture.size == (800, 600) and picture.getextrema()[2] == (0, 255)


def test_the_custom_activation_trains_and_is_plotted(torch, monkeypatch, tmp_path):
    found = run_example("custom_activation.py", "--output", tmp_path / "plot.png", monkeypatch=monkeypatch)
    assert found["losses"][-1] < found["losses"][0] / 100 and found["frequency"] != 2
    value, slope = (axes.lines[0].get_ydata() for axes in found["figure"].axes)
    np.testing.assert_allclose(np.gradient(value, found["x"])[1:-1], slope[1:-1], atol=2e-3)
    with Image.open(tmp_path / "plot.png") as picture:
        assert picture.size == (900, 350)


@pytest.mark.slow
def test_monte_carlo_finds_pi_on_a_cluster():
    command = [sys.executable, ROOT / "examples/monte_carlo.py", "--points", "5000000", "--workers", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "Completed" in done.stdout
    assert abs(float(done.stdout.split()[-1]) - np.pi) < 3e-3  # four standard errors
