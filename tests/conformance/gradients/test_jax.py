"""Specs work under JAX's transformations. Under `make test-gpu`, the arrays are on JAX's default device."""

import numpy as np
import pytest

import gompute_py as g
from tests.conformance.gradients.kernels import average, branching, cubic, mish, relu, total
from tests.support import assert_same_bits, run_python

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
    from gompute_py.interop.autodiff import jax_primitive as adapter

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


def test_a_batch_of_tangents_can_be_transposed(jax, jnp):
    x, seeds = jnp.asarray(X, g.f32), jnp.arange(6.0).reshape(2, 3)
    found = []
    for function in (lambda v: average(v, 0.5, axis=1), lambda v: cubic(v, 0.5).mean(1)):
        pushed = jax.vmap(jax.linearize(function, x)[1])
        found += jax.linear_transpose(pushed, jnp.stack([x, x]))(seeds)
    np.testing.assert_allclose(*found, rtol=1e-5, atol=1e-7)


def test_a_branch_that_is_not_taken_gives_no_nan(jax, jnp):
    root = g.map(lambda v: np.sqrt(v))
    for function in (lambda v: jnp.sqrt(relu(v)), lambda v: jnp.where(v > 0, root(v), 0)):
        assert jax.vmap(jax.grad(function))(jnp.array([-1.0, 4.0])).tolist() == [0, 0.25]


def test_a_mask_leaves_zeros_in_compiled_code(jax, jnp):
    def masked(x):
        x = jnp.exp(x) + 1  # It leaves a buffer that XLA can reuse.
        return (mish(x, where=x > 4) + total(x, x * 2, where=x > 4)).sum()

    x = jnp.linspace(0, 2, 999)
    for found, expected in zip(
        jax.jit(jax.value_and_grad(masked))(x), jax.value_and_grad(masked)(x), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_a_python_number_stays_weak(jax, jnp):
    def declared(v: g.f32, k: g.f32):
        return v * k

    product, ones = g.map(lambda a, b: a * b), jnp.ones(2, g.f16)
    assert jax.jit(g.map(declared))(ones, 1e5).tolist() == [1e5, 1e5]
    for found, expected in [
        (jax.jit(product)(ones, 2), [2, 2]),
        (jax.lax.fori_loop(1, 4, lambda i, carry: product(carry, i), ones), [6, 6]),
        (jax.vmap(product, (None, 0))(ones[0], jnp.full(2, 1.5)), [1.5, 1.5]),
    ]:
        assert (found.dtype, found.tolist()) == (g.f16, expected)
    assert jax.grad(lambda k: product(ones, k).sum().astype(g.f32))(3.0) == 2


def test_a_gradient_adds_up_over_devices(jnp):
    script = """
        import gompute_py as g, jax, jax.numpy as jnp
        spec, x = g.map(lambda a, b: a * b * b), jnp.arange(1.0, 5)
        mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
        total = lambda v, k: jax.lax.psum(spec(v, k).sum(), "i")
        spread = jax.shard_map(total, mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P())
        for transform in (jax.jit, lambda function: function):
            by_x, by_k = transform(jax.grad(spread, (0, 1)))(x, jnp.float32(2))
            assert (by_x.tolist(), by_k) == ([4] * 4, 40)
        slopes = jax.grad(g.sum(lambda v: v * v))
        assert slopes(jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))).tolist() == [2, 4, 6, 8]
        assert slopes(jax.device_put(x, jax.devices()[1])).devices() == {jax.devices()[1]}
    """
    run_python(script, {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"})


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


def test_a_plain_call_works_with_a_jax_that_lacks_what_the_primitive_needs(jax):
    source = """
        import sys
        import jax.numpy as jnp
        import gompute_py as g

        sys.modules["jax.experimental.buffer_callback"] = None
        print(g.map(lambda x: x * 2)(jnp.ones(2)).tolist())
    """
    assert run_python(source).stdout.strip() == "[2.0, 2.0]"
