"""Tangents, tracers and autograd's version counters are respected, on a first call and on a repeated one."""

import dataclasses

import numpy as np
import pytest

import gompute_py as g
from tests.support import run_python

TIMES = pytest.mark.parametrize("earlier_calls", [0, 2], ids=["first", "repeated"])


@dataclasses.dataclass
class Holder:
    table: g.Array[g.f32]


def fill(a):
    a[g.thread_idx().x] = 7


def reads(backend):
    """Return new functions that each read an f32 tensor of two elements, where torch cannot follow."""
    triple, gather = g.Kernel(g.map(lambda v: v * 3), backend), g.Kernel(g.gather(), backend)
    in_struct = g.Kernel(g.map(lambda i, *, p: p.table[i]), backend)
    return [
        g.Kernel(g.cumsum(), backend),
        lambda t: triple(np.ones(2, g.f32), out=t),
        lambda t: gather(t, np.arange(2)),
        lambda t: in_struct(np.arange(2), p=Holder(t)),
        lambda t: triple([t, t]),
        lambda t: g.to_device(t, backend),
        g.from_dlpack,
        g.map(lambda v: v * 3).reference,
    ]


def of_one_argument(function):
    """torch reads the signature of what it traces."""
    return lambda x: function(x)


def transforms(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    def with_tangent(function, x):
        with torch.autograd.forward_ad.dual_level():
            function(torch.autograd.forward_ad.make_dual(x, x.clone()))

    return [
        (with_tangent, "has a tangent|has no derivative|cannot follow a write"),
        (lambda f, x: make_fx(f)(x), "torch is tracing it"),
        (lambda f, x: make_fx(f, pre_dispatch=True)(x), "torch is tracing it"),
        (lambda f, x: make_fx(f, tracing_mode="fake")(x), "torch is tracing it"),
        (lambda f, x: torch.jit.trace(f, x), "torch is tracing it"),
        (lambda f, x: torch.func.functionalize(f)(x), "torch.func transform"),
        (lambda f, x: torch.func.jvp(f, (x,), (x,)), "torch.func transform"),
        (lambda f, x: torch.vmap(f)(x.expand(2, 2)), "torch.func transform"),
        (lambda f, x: f(x.requires_grad_()), "requires grad|has no derivative"),
        (lambda f, x: f(torch._neg_view(x)), "lazily negated"),
        (lambda f, x: f(torch._efficientzerotensor(2)), "cannot be read"),
        (lambda f, x: f(x.to_sparse()), "cannot be read"),
    ]


@TIMES
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_or_a_tracer_is_refused(torch, backend, earlier_calls):
    for function in reads(backend):
        for _ in range(earlier_calls):
            function(torch.ones(2))
        for transform, message in transforms(torch):
            with pytest.raises(TypeError, match=message):
                transform(of_one_argument(function), torch.ones(2))


@TIMES
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_map_or_a_sum_is_followed_or_else_refused(torch, backend, earlier_calls):
    from torch.fx.experimental.proxy_tensor import make_fx

    triple, total = g.Kernel(g.map(lambda v: v * 3), backend), g.Kernel(g.sum(lambda v: v * 3), backend)
    for kernel, expected in ((triple, [6, 6]), (total, 12)):
        function, x = of_one_argument(kernel), torch.ones(2)
        for _ in range(earlier_calls):
            function(x)
        for options in ({}, {"pre_dispatch": True}, {"tracing_mode": "fake"}):
            assert make_fx(function, **options)(x)(2 * x).tolist() == expected
        assert torch.func.jvp(function, (x,), (2 * x,))[1].tolist() == expected
        assert torch.vmap(function)(2 * x[None]).tolist() == [expected]
        assert torch.func.functionalize(function)(2 * x).tolist() == expected
        for transform, message in [transforms(torch)[4], *transforms(torch)[-3:]]:
            with pytest.raises(TypeError, match=message):
                transform(function, x)


def test_a_repeated_call_notices_a_conjugate_and_a_tensor_with_no_memory(torch):
    double, z = g.map(lambda z: z * 2), torch.tensor([1j])
    assert double(z).tolist() == double(z).tolist() == [2j]
    with pytest.raises(TypeError, match="conj"):
        double(z.conj())
    assert double(z.to("meta")).is_meta


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modes_that_lose_nothing_are_allowed(torch):
    from torch.utils.flop_counter import FlopCounterMode

    triple, forward = g.map(lambda v: v * 3), torch.autograd.forward_ad
    for mode in (torch.device("cpu"), FlopCounterMode(display=False), torch.inference_mode()):
        with mode:
            x = torch.ones(2)
            assert [triple(x, out=x).tolist() for _ in range(2)] == [[3, 3], [9, 9]]
    with forward.dual_level():
        dual = forward.make_dual(x := torch.ones(2), torch.ones(2))
        assert triple(x).tolist() == triple(dual.detach()).tolist() == [3, 3]
        assert forward.unpack_dual(triple(dual)).tangent.tolist() == [3, 3]


def test_a_custom_op_lets_torch_trace_a_kernel(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    triple = g.map(lambda v: v * 3)
    op = torch.library.custom_op(
        "gompute_tests::triple", lambda x: triple(x), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    assert make_fx(lambda x: op(x))(torch.ones(2))(torch.full((2,), 5.0)).tolist() == [15, 15]


@TIMES
def test_a_write_moves_the_version_counter(torch, backend, earlier_calls):
    spec, x = g.map(lambda v: v * 3), np.ones(2, g.f32)
    triple, total, scatter, raw = (g.Kernel(s, backend) for s in (spec, g.sum(), g.scatter(), g.raw(fill)))
    for write in [
        triple.run,
        lambda t: triple(x, out=t),
        lambda t: triple(x, out=t.detach()[::1]),
        lambda t: total(x, out=t[0]),
        lambda t: scatter(x, np.arange(2), out=t),
        raw[1, 2],
        g.raw(fill)[1, 2].reference,
        lambda t: spec.reference(x, out=t),
        g.to_device(x, backend).to_host,
    ]:
        for _ in range(earlier_calls):
            write(torch.ones(2))
        a, weight = torch.ones(2), torch.ones(2, requires_grad=True)
        loss = (a * weight).sum()
        write(a)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_call_that_does_not_write_leaves_the_version_counter(torch, backend):
    triple, a = g.Kernel(g.map(lambda v: v * 3), backend), torch.ones(2)
    for _ in range(2):
        triple(a)
        with pytest.raises(ValueError, match="out has shape"):
            triple(torch.ones(3), out=a)
    triple.tune(a, out=a, block_size=[32])
    assert a._version == 0


@pytest.mark.parametrize(("first", "earlier_calls"), [("gompute_py", 3), ("torch._dynamo", 0)])
def test_any_call_but_a_maps_or_a_reductions_is_a_graph_break(torch, first, earlier_calls):
    script = f"""
        import warnings, {first}
        import gompute_py as g, torch
        def fill(a):
            a[g.thread_idx().x] = 7
        triple, raw, graphs = g.map(lambda v: v * 3), g.raw(fill), []
        kernel = g.Kernel(g.map(lambda v: v + 10), "cpu")
        for _ in range({earlier_calls}):
            triple(torch.ones(2))

        def backend(graph, inputs):
            graphs.append([node.target.__name__ for node in graph.graph.nodes if node.op == "call_function"])
            return graph

        def model(x):
            y = triple(x + 1) * 2
            kernel.run(y)
            raw[1, 1](y)
            return g.cumsum(lambda v: -v)(y) - g.to_device([1.0], "cpu").item()

        compiled = torch.compile(model, backend=backend)
        warnings.simplefilter("error")
        for value in (1.0, 2.0, 3.0, 4.0):
            assert compiled(torch.full((2,), value)).tolist() == [-8, -6 * value - 24]
        assert graphs == [["add", "_in_graph", "mul"], ["sub"]], graphs
        assert torch.compile(triple, backend=backend)(torch.ones(2)).tolist() == [3, 3]
    """
    run_python(script)


def test_jaxs_tracers_are_refused_where_it_cannot_follow_them(jnp):
    import jax

    triple, x = g.cumsum(lambda v: v * 3), jnp.ones(2)
    assert triple(x).tolist() == triple(x).tolist() == [3, 6]
    for transformed in (jax.jit(triple), jax.vmap(triple), lambda x: jax.jvp(triple, (x,), (x,))):
        with pytest.raises(TypeError, match=r"(?i)trace"):
            transformed(x)
