"""Maps, sums and means take part in torch's autograd. Under `make test-gpu`, the tensors are a GPU's too."""

import copy
import shutil
from typing import NamedTuple

import numpy as np
import pytest

import gompute_py as g
from tests.conformance.gradients.kernels import average, branching, cubic, mish, relu, total
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # torch's own


@pytest.fixture(params=["cpu", "cuda"])
def rand(torch, request):
    """Return a maker of f64 tensors from 0.5 to 1.5 that require grad."""
    if request.param == "cuda" and not (request.config.getoption("--gpu") and torch.cuda.is_available()):
        pytest.skip("this needs a real GPU, and a torch that is built for it")
    torch.manual_seed(1)
    return lambda *shape: (torch.rand(shape, dtype=torch.float64).to(request.param) + 0.5).requires_grad_()


@pytest.fixture
def close(torch):
    return torch.testing.assert_close


def with_parameter(x, y, k):
    return branching(x, y, k=k)


def test_gradcheck_passes_with_branches_loops_several_results_and_broadcasting(torch, rand):
    inputs = rand(3, 4), rand(4), rand()
    assert torch.autograd.gradcheck(with_parameter, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(with_parameter, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("spec", [total, average], ids=["sum", "mean"])
@pytest.mark.parametrize(
    "options", [{}, {"axis": 0}, {"axis": (0, 2), "keepdims": True}, {"axis": -1, "where": 1}]
)
def test_gradcheck_passes_for_sums_and_means(torch, rand, close, spec, options):
    x, y = rand(2, 3, 4), rand(3, 1)
    if "where" in options:
        options = options | {"where": torch.arange(4, device=x.device) != 2}
    else:
        reduce = torch.sum if spec is total else torch.mean
        close(spec(x, y, **options), reduce(cubic(x, y), **options))
    assert torch.autograd.gradcheck(lambda *xs: spec(*xs, **options), (x, y), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda *xs: spec(*xs, **options), (x, y))


@pytest.mark.parametrize(
    "call",
    [with_parameter, lambda x, y, k: average(x, y * k, axis=1), lambda x, y, k: branching(x.T, 1.5, k=3.0)],
)
def test_opcheck_passes_for_each_operator_of_both_passes(torch, rand, call):
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._python_dispatch import TorchDispatchMode

    def both_passes(*inputs):
        return torch.autograd.grad(sum(map(torch.sum, call(*inputs))), inputs[0])

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.gompute.call.default:
                seen.append(args)
            return function(*args, **kwargs or {})

    inputs, seen = (rand(3, 4), rand(4), rand()), []
    graph = make_fx(both_passes)(*inputs)
    with Calls():
        graph(*(each.detach() for each in inputs))
    assert len(seen) == 2
    for name, tensors, numbers in seen:
        leaves = [each.detach().requires_grad_() for each in tensors]
        torch.library.opcheck(torch.ops.gompute.call.default, (name, leaves, numbers))


def test_the_backward_pass_saves_only_the_inputs_and_has_the_bits_of_grad(torch, rand):
    x, saved = rand(50), []
    for _ in range(3):  # The later calls are a plan's.
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = mish(x)
        (slope,) = torch.autograd.grad(y.sum(), x)
        assert slope.tolist() == g.grad(mish)(x.detach().cpu().numpy()).tolist()
    assert [each.data_ptr() for each in saved] == [x.data_ptr()] * 3


def test_a_repeated_call_takes_a_plan_and_notices_each_change(torch, rand, close, monkeypatch):
    scale, x = g.map(lambda x, y, *, k=1.0: x * y * k), rand(3)
    assert scale(x, x, k=2.0).requires_grad
    with monkeypatch.context() as patch:
        patch.setattr(
            "gompute_py.interop.autodiff.torch.make_step", lambda *_: pytest.fail("no plan took it")
        )
        assert scale(x, x, k=2.0).requires_grad
    close(scale(x, x, k=3.0), 3 * x * x)
    close(scale(x, x, k=x[0]), x[0] * x * x)
    assert scale(x.float(), x.float(), k=2.0).dtype == torch.float32
    assert not scale(x.detach(), x.detach(), k=2.0).requires_grad
    with torch.no_grad():
        assert not scale(x, x, k=2.0).requires_grad
    close(torch.vmap(lambda v: scale(v, x, k=2.0))(x[None]), 2 * x[None] * x)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        close(torch.autograd.forward_ad.unpack_dual(scale(dual, x, k=2.0)).tangent, 2 * x)
    assert [scale(x, x, k=zero).signbit().all() for zero in (0.0, 0.0, -0.0)] == [False, False, True]


def test_a_branch_that_is_not_taken_gives_no_nan_across_torchs_operations(torch, rand):
    x = (rand(2) * 0 + torch.tensor([-1, 4], device=rand().device)).detach().requires_grad_()
    root, pair = g.map(lambda v: np.sqrt(v)), g.map(lambda v: (np.sqrt(v), v / 4))
    for y in (relu(x).sqrt(), torch.where(x > 0, root(x), 0), root(x, where=x > 0)):
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0, 0.25]
    assert torch.autograd.grad(pair(x)[1].sum(), x)[0].tolist() == [0.25, 0.25]
    assert torch.autograd.functional.jvp(root, x[1], x[1])[1] == 1  # It differentiates at a weight of zero.


def test_results_and_inputs_that_are_not_floats(torch, rand):
    x = rand(4)
    scaled, is_high = g.map(lambda n, v, *, t: (t[n] * v, v > 1))(g.index(4), x, t=x.detach() * 2)
    assert not is_high.requires_grad and not g.argmax()(x).requires_grad
    assert torch.autograd.grad(scaled.sum(), x)[0].tolist() == (2 * x).tolist()


def test_an_argument_that_changes_later_does_not_change_the_gradient(torch):
    x, factors = torch.ones(2, requires_grad=True), np.array([2, 3], g.f32)
    y = g.map(lambda a, b: a * b)(x, factors)
    factors[:] = 0
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 3]
    y = mish(inner := x * 1)
    inner += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


GAIN = 2.0


def test_the_backward_pass_sees_the_constants_of_the_forward_pass(torch, monkeypatch):
    x = torch.ones(2, requires_grad=True)
    y = g.sum(lambda v: GAIN * v)(x)
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    assert torch.autograd.grad(y, x)[0].tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")  # `linearize` gives it for any function
def test_torch_func(torch, rand, close):
    func, x, y, native = torch.func, rand(3, 4), rand(4), torch.nn.functional.mish
    close(torch.vmap(mish, 1)(x), native(x).T)
    close(torch.vmap(func.grad(mish))(y), torch.vmap(func.grad(native))(y))
    for first in (func.jacfwd, func.jacrev):
        for second in (func.jacfwd, func.jacrev):
            close(second(first(mish))(y), func.hessian(native)(y))
    for spec, reduce in ((total, torch.sum), (average, torch.mean)):
        close(func.jacfwd(func.jacfwd(spec))(y, x), func.hessian(lambda v, f=reduce: f(cubic(v, x)))(y))
    close(func.linearize(mish, y.detach())[1](y), func.jvp(native, (y,), (y,))[1])
    close(torch.vmap(average, (0, None))(x, y), cubic(x, y).mean(1))
    close(torch.vmap(lambda v: total(x, v, axis=0))(y), cubic(x[..., None], y).sum(0).T)
    close(torch.vmap(lambda mask: g.sum()(y, where=mask))(x > 1), (y * (x > 1)).sum(1))
    close(torch.vmap(lambda k: branching(x, y, k=k)[0])(y), torch.stack([branching(x, y, k=k)[0] for k in y]))
    close(torch.vmap(g.argmax())(x.detach().reshape(3, 2, 2)), x.argmax(1))


@pytest.mark.parametrize("backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_takes_the_whole_graph(torch, rand, close, backend_name):
    if backend_name == "inductor" and not shutil.which("g++"):
        pytest.skip("Inductor needs g++")
    handle = g.Kernel(mish, "cpu")

    def model(x, y, k, gain):
        return average(handle(x) * 2, branching(x, y, k=k)[0]) + branching(x, y, k=gain)[1].sum()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend_name)
    for rows, gain in [(3, 1.5), *[(5, 2.5), (6, 2.5)] * (backend_name != "inductor")]:
        inputs = rand(rows, 4), rand(4), rand()
        results = [function(*inputs, gain) for function in (compiled, model)]
        close(*results)
        close(*(torch.autograd.grad(result, inputs) for result in results))


def test_a_mask_leaves_zeros_in_a_compiled_graph(torch, rand, close, monkeypatch):
    def masked(x):
        return mish(x, where=x > 1) + total(x, x * 2, where=x > 1)

    x, empty = rand(8), torch.empty
    torch.compiler.reset()
    compiled, expected = torch.compile(masked, fullgraph=True, backend="aot_eager"), masked(x)
    torch.autograd.grad(compiled(x).sum(), x)
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: empty(*shape, **options).fill_(7))
    close(found := compiled(x), expected)
    close(*(torch.autograd.grad(each.sum(), x) for each in (found, expected)))


def test_a_default_may_be_an_array_or_a_parameter(torch):
    table, gain, x = (
        np.array([2], g.f32),
        torch.tensor(3.0, requires_grad=True),
        torch.ones(2, requires_grad=True),
    )
    spec = g.map(lambda v, *, t=table, k=gain: v * t[0] * k)
    torch.compiler.reset()
    compiled = torch.compile(lambda v: spec(v), backend="eager")
    for value in (2, 5, 7):
        table[0] = value
        assert torch.autograd.grad(compiled(x).sum(), gain)[0] == 2 * value
    assert torch.autograd.grad(g.map(lambda v, *, k=gain: v * k)(x.detach()).sum(), gain)[0] == 2


def test_a_compiled_graph_tells_kernels_apart_and_takes_a_changing_integer(torch, close):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        lambda f, x, n: f(x, n=n), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    x = torch.ones(2, requires_grad=True)
    for sign in (1, -1):
        spec = g.map((lambda v, *, n: v * n) if sign > 0 else lambda v, *, n: -v * n)
        for n in range(2, 8):
            close(compiled(spec, x, n), sign * n * x)
    assert len(graphs) == 3


def test_an_exported_module_trains(torch, close):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.k, self.kernel = torch.nn.Parameter(torch.tensor(2.0)), branching

        def forward(self, x):
            return self.kernel(x, x, k=self.k)[0]

    model, x = Model(), torch.tensor([0.5, 0.75])
    exported = torch.export.export(copy.deepcopy(model), (x,)).module()
    for each in (model, exported):
        each(x).sum().backward()
        close(each.k.grad, (x * x).sum())
    with pytest.raises(TypeError, match="forward mode cannot pass through"):
        torch.func.jvp(torch.func.functionalize(mish), (x,), (x,))
    assert mish(x.to("meta")).shape == (2,)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_autocast_leaves_a_kernel_the_dtype_of_its_inputs(torch, rand, close, name):
    def in_f32(x: g.f32):
        return mish(x)

    x, half = rand(8, 4).detach().float(), getattr(torch, name)
    layer = torch.nn.Linear(4, 4, device=x.device)
    found = []
    for function, dtype in ((torch.nn.functional.mish, half), (mish, half), (g.map(in_f32), torch.float32)):
        with torch.autocast(x.device.type, half):
            y = function(layer(x))
            loss = g.mean(lambda v: v * v)(y)
        assert y.dtype == loss.dtype == dtype
        found.append(torch.autograd.grad(loss, layer.weight)[0])
        close(found[-1], found[0], rtol=0.05, atol=0.002)


def test_under_no_grad_a_parameter_can_be_read_and_written(torch, rand):
    weight, rate = rand(3), rand()
    step, before = g.map(lambda w, *, rate: w - rate), weight.detach().clone()
    loss = (weight * weight).sum()
    with torch.no_grad():
        assert step(weight, rate=rate, out=weight) is weight
        assert g.cumsum()(weight).tolist() == g.cumsum()(before - rate).tolist()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Pair(NamedTuple):
    first: float
    second: float


def fill(a):
    a[0] = 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: mish(x, out=x), "cannot follow a write in place"),
        (lambda x: mish(x.detach(), out=x), "cannot follow a write in place"),
        (lambda x: g.Kernel(mish, "cpu").run(x), "cannot follow a write in place"),
        (lambda x: g.raw(fill)[1, 1](x), "requires grad"),
        (g.map(lambda row: row * 2, signature="(n)->(n)"), "has no derivative"),
        (g.stencil(lambda a: a[1]), "has no derivative"),
        (g.cumsum(), "has no derivative"),
        (g.max(), "has no derivative"),
        (g.mean(skipna=True), "has no derivative"),
        (lambda x: g.gather()(x, [0]), "has no derivative"),
        (lambda x: g.map(cubic).reduce(x), "has no derivative"),
        (g.map(lambda v: v * 1j), "no derivative for complex numbers"),
        (lambda x: g.map(lambda v, *, t: v * t[0])(x, t=x), "the table t cannot have a gradient"),
        (
            lambda x: g.map(lambda v, *, p: v * p.first)(x, p=Pair(x[0], 1.0)),
            "p holds an array that would lose",
        ),
        (lambda x: g.map(cubic)(x, [x[0], x[1]]), "y holds an array that would lose"),
        (mish.reference, "requires grad"),
    ],
)
def test_a_gradient_that_cannot_be_given_is_an_error(torch, call, message):
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=message):
        call(x)
    assert x.tolist() == [1, 1]


def test_a_bad_call_and_a_kernels_exception_are_raised_as_usual(torch, rand):
    def narrow(v, *, n: g.u8):
        return v * n

    def checked(v):
        if v < 0:
            raise ValueError("not positive")
        return v

    x = rand(3)
    with pytest.raises(ValueError, match="do not broadcast"):
        total(x, rand(4))
    with pytest.raises(TypeError, match="u8"):
        g.map(narrow)(x, n=torch.tensor(300))
    with pytest.raises(TypeError, match="takes 2 inputs"):
        branching(x)
    with pytest.raises(ValueError, match="not positive"):
        g.map(checked)(-x)


def test_both_passes_use_the_current_stream_and_do_not_wait(torch, rand, close):
    if (x := rand(1 << 16)).is_cpu:
        pytest.skip("the CPU has no streams")
    expected = torch.autograd.grad(average(mish(x * 2), x), x)  # It loads the kernels, which may wait.
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for _ in range(2):  # The first round fills the allocators' pools for this stream.
            side.synchronize()
            torch.cuda._sleep(1_000_000_000)
            found = torch.autograd.grad(average(mish(x * 2), x), x)
        assert not side.query()
    side.synchronize()
    close(found, expected, rtol=0, atol=0)


def test_a_plain_call_works_with_a_torch_that_lacks_what_the_operator_needs(torch):
    source = """
        import torch
        import gompute_py as g

        del torch.library.custom_op
        print(g.map(lambda x: x * 2)(torch.ones(2)).tolist())
    """
    assert run_python(source).stdout.strip() == "[2.0, 2.0]"
