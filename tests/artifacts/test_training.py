"""A bundle that holds a `g.grad` also holds what training needs, and runs it with no compiler."""

import hashlib

import numpy as np
import pytest

import gompute_py as g
from gompute_py.cli.main import main
from gompute_py.core.derived import Derivation, Rule
from tests.artifacts.test_format1 import load_without_a_compiler
from tests.support import ROOT, run_python

FIXTURE = ROOT / "tests/fixtures/format4_training"
SOURCE = (FIXTURE / "kernels.py").read_text()
X = np.array([-2, 1, 3], g.f32)


@pytest.fixture
def kernels(project, monkeypatch):
    return load_without_a_compiler(FIXTURE, project, monkeypatch)


def test_the_fixture_is_the_first_file_of_its_kind():
    assert hashlib.sha256((FIXTURE / "kernels.gompute").read_bytes()).hexdigest()[:16] == "730fa70fd92cb020"


def test_it_verifies(kernels):
    assert main(["verify", "kernels", "--cuda", "sm_75", "--hip", "gfx1100", "--cpu", "x86-64-v2"]) == 0


def test_its_derivatives_run(on):
    assert [each.tolist() for each in on("leaky_slopes")(X, slope=0.5)] == [[0.5, 2, 6], [-2, 0, 0]]


def test_torch_trains_with_it(kernels, torch):
    x, slope = torch.tensor(X, requires_grad=True), torch.tensor(0.5, requires_grad=True)
    kernels.loss(kernels.leaky(x, slope=slope), torch.zeros(3)).backward()
    np.testing.assert_allclose(x.grad, [-1 / 3, 4 / 3, 36], rtol=1e-6)
    np.testing.assert_allclose(slope.grad, 4 / 3, rtol=1e-6)
    # The kernel for both arguments also serves a call in which one is frozen, or is a Python float.
    assert torch.autograd.grad(kernels.leaky(x.detach(), slope=slope).sum(), slope)[0] == -2
    assert torch.autograd.grad(kernels.leaky(x, slope=0.5).sum(), x)[0].tolist() == [0.5, 2, 6]


def test_jax_trains_with_it(kernels, jnp):
    import jax

    def loss(x, slope):
        return kernels.loss(kernels.leaky(x, slope=slope), jnp.zeros(3))

    by_x, by_slope = jax.jit(jax.grad(loss, (0, 1)))(jnp.asarray(X), jnp.float32(0.5))
    np.testing.assert_allclose([*by_x, by_slope], [-1 / 3, 4 / 3, 36, 4 / 3], rtol=1e-6)


@pytest.mark.slow
def test_a_new_bundle_trains_in_a_process_with_no_numba(project, torch):
    project.write(SOURCE)
    project.build()
    script = """
        import sys
        sys.modules["numba"] = None
        import kernels, torch
        x, slope = torch.ones(2, requires_grad=True), torch.tensor(0.5, requires_grad=True)
        kernels.loss(kernels.leaky(x, slope=slope), torch.zeros(2)).backward()
        assert x.grad.tolist() == [2, 2]
    """
    run_python(
        script, {"GOMPUTE_STRICT": "1", "PYTHONPATH": f"{ROOT}:{ROOT / 'backends'}"}, cwd=project.folder
    )


def test_an_edit_makes_the_derivatives_stale(project, capsys):
    project.write(SOURCE.partition("def squared_error")[0].replace('(0, "slope")', "0"))
    project.build()
    project.edit("x * x", "x * x * x")
    project.forget()
    assert main(["verify", "kernels", "--cuda", "off", "--hip", "off"]) == 1
    report = "".join(capsys.readouterr())
    assert "is stale: in leaky_slopes" in report and "is stale: in leaky.pullback(0)" in report


def test_a_tuple_of_one_argument_is_another_kernel(project):
    project.write(SOURCE.partition("def squared_error")[0].replace('(0, "slope")', "0"))
    project.build()
    project.edit("(leaky, 0)", "(leaky, (0,))")
    with pytest.warns(g.BrokenBuildWarning, match="stale"):
        assert type(project.load().leaky_slopes(X)) is tuple


def test_a_gpu_says_which_derivative_its_bundle_lacks(project, drivers):
    project.write(SOURCE.partition("def squared_error")[0].replace('(0, "slope")', "0"))
    project.build(cuda="sm_75")
    absent = project.load().leaky._definition.derive(Derivation(Rule.PUSHFORWARD, (0,)), 1, 1)
    with pytest.raises(g.BrokenBuildError, match=r"give kernels a public g\.grad of it"):
        g.Kernel(absent, "cuda")
