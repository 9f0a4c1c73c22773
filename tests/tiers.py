"""A pytest plugin that sorts the tests into those of `make test` and those that `make test-all` adds.

`make test` leaves out the tests marked `slow` or `frameworks`. Plain `pytest` runs everything.
"""

import importlib
import sys
from collections import defaultdict

import pytest

FRAMEWORK_FIXTURES = {"torch", "jnp", "sympy"}
PLACES = {"gpu", "backend", "any_target"}  # the parameters that say where a case runs


def case_of(item):
    """Return what tells a parametrised test's case from the others, wherever it runs."""
    return tuple(repr(value) for name, value in item.callspec.params.items() if name not in PLACES)


@pytest.hookimpl(tryfirst=True)  # before -m selects by the marks
def pytest_collection_modifyitems(items):
    numbers = defaultdict(dict)
    for item in items:
        if FRAMEWORK_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.frameworks)
        if sampled := item.get_closest_marker("sampled"):
            cases = numbers[item.function]
            if cases.setdefault(case_of(item), len(cases)) % sampled.kwargs["every"]:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _no_framework_unless_marked(request):
    """Fail a run that imports torch or JAX with no test marked for them, even where they are installed."""
    yield
    if not any(item.get_closest_marker("frameworks") for item in request.session.items):
        assert not {"torch", "jax"} & sys.modules.keys(), "take the `torch` or `jnp` fixture to use one"


@pytest.fixture
def torch(request):
    """Return torch. A test that needs it fails if it is missing, so that CI cannot skip it unseen."""
    return _import_framework(request, "torch")


@pytest.fixture
def jnp(request):
    """Return `jax.numpy`, on the same terms as `torch`."""
    return _import_framework(request, "jax.numpy")


@pytest.fixture
def sympy(request):
    """Return SymPy, on the same terms as `torch`."""
    return _import_framework(request, "sympy")


@pytest.fixture(scope="session")
def special(request):
    """Return `scipy.special`. The quick tests have it, but a machine with a real GPU may not."""
    return _import_framework(request, "scipy.special")


@pytest.fixture(scope="session")
def ndimage(request):
    """Return `scipy.ndimage`, on the same terms as `special`."""
    return _import_framework(request, "scipy.ndimage")


def _import_framework(request, name):
    """A machine with a real GPU may have no network to install one from, so there the test is skipped."""
    return pytest.importorskip(name) if request.config.getoption("--gpu") else importlib.import_module(name)
