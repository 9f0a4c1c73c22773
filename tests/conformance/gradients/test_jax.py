"""Specs work under JAX's transformations. Under `make test-gpu`, the arrays are on JAX's default device."""

import numpy as np
import pytest

import gompute_py as g
from tests.conformance.gradients.kernels import average, branching, cubic, mish, relu, total
from tests.support import assert_same_bits

RNG = np.random.default_rng(0)
X, Y, K = (RNG.uniform(0.5, 1.5, shape) for shape in ((3, 4), 4, ()))


@pytest.fixture
def jax(jnp):
    import jax
    import jax.test_util

    return jax


@pytest.fixture
def x64(jax):
    with jax.enable_x64(True):
        yield


def test_check_grads_passes_with_branches_loops_several_results_and_broadcasting(jax, jnp, x64):
    def call(x, y, k):
        return branching(x, y, k=k)

    inputs = tuple(map(jnp.asarray, (X, Y, K)))
    jax.test_util.check_grads(call, inputs, order=2)
    jax.test_util.check_grads(jax.jit(jax.vmap(call, (0, None, None))), inputs, order=1)


@pytest.mark.parametrize("spec", [total, average], ids=["sum", "mean"])
@pytest.mark.parametrize("options", [{}, {"axis": 0, "keepdims": True}, {"axis": 1, "where": Y.min() < Y}])
def test_check_grads_passes_for_sums_and_means(jax, jnp, x64, spec, options):
    inputs = jnp.asarray(X), jnp.asarray(Y)
    expected = getattr(np, "sum" if spec is total else "mean")(cubic(X, Y), **options)
    np.testing.assert_allclose(jax.jit(lambda *xs: spec(*xs, **options))(*inputs), expected, rtol=1e-14)
    jax.test_util.check_grads(lambda *xs: spec(*xs, **options), inputs, order=2)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_compiled_code_gives_the_kernels_bits(jax, jnp, dtype):
    x = np.array([1e-39, -3, 0.1, 8]).astype(getattr(g, dtype))  # XLA itself flushes the subnormal.
    half = g.map(lambda v, k: v * k)
    for found, expected in [
        (jax.jit(half)(x, 0.5), half(x, 0.5)),
        (jax.jit(jax.vmap(jax.grad(mish)))(x), g.grad(mish)(x)),
    ]:
        assert found.dtype == x.dtype and np.asarray(found).tobytes() == expected.tobytes()


def test_other_platforms_get_the_same_results_through_copies(jax, jnp):
    from gompute_py.interop.autodiff import jax as adapter

    x = X.astype(g.f32)
    (equation,) = jax.make_jaxpr(mish)(x).eqns
    assert_same_bits(jax.jit(lambda v: adapter._run_on_copies(v, **equation.params))(x)[0], mish(x))


def test_transformations_compose(jax, jnp):
    y = jnp.asarray(Y, g.f32)
    np.testing.assert_allclose(jax.hessian(mish)(y), jax.hessian(jax.nn.mish)(y), atol=1e-6)
    np.testing.assert_allclose(jax.grad(mish)(1.0), jax.grad(jax.nn.mish)(1.0), rtol=1e-6)

    def repeated(function):
        step = jax.checkpoint(lambda carry, _: (function(carry), None))
        return jax.grad(lambda v: jax.lax.scan(step, v, length=3)[0].sum())(y)

    np.testing.assert_allclose(repeated(mish), repeated(jax.nn.mish), rtol=1e-5)
    assert jax.vmap(g.max(), 1)(jnp.asarray(X, g.f32)).tolist() == X.astype(g.f32).max(0).tolist()


def test_a_branch_that_is_not_taken_gives_no_nan(jax, jnp):
    root = g.map(lambda v: np.sqrt(v))
    for function in (lambda v: jnp.sqrt(relu(v)), lambda v: jnp.where(v > 0, root(v), 0)):
        assert jax.vmap(jax.grad(function))(jnp.array([-1.0, 4.0])).tolist() == [0, 0.25]


def test_integers_beside_floats(jax, jnp):
    spec = g.map(lambda v, n: (v > 1, v * n))
    assert jax.grad(lambda v: spec(v, jnp.arange(2))[1].sum())(jnp.ones(2)).tolist() == [0, 1]
    assert jax.jit(g.sum())(jnp.arange(5)).dtype == jnp.int32
    with pytest.raises(OverflowError, match="does not fit i32"):
        jax.vmap(g.sum())(jnp.full((1, 3), 2**30))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (g.max(), "has no derivative"),
        (lambda x: g.cumsum()(x)[0], "JAX cannot trace this call"),
        (lambda x: g.stencil(lambda a: a[1])(x)[0], "JAX cannot trace this call"),
        (lambda x: mish(x, out=np.empty(2, g.f32))[0], "JAX cannot trace this call"),
        (lambda x: g.sum(lambda v, *, t: v * t[0])(x, t=x), "the table t cannot have a gradient"),
        (lambda x: g.sum(lambda v: v * 1j)(x).real, "no derivative for complex numbers"),
    ],
)
def test_a_gradient_that_cannot_be_given_is_an_error(jax, jnp, call, message):
    with pytest.raises(TypeError, match=message):
        jax.grad(call)(jnp.ones(2))
