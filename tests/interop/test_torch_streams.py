"""On a GPU, a step is only queued, on torch's current stream. Device arrays stand in for its tensors here."""

import numpy as np
import pytest

import gompute_py as g
from gompute_py.core.derived import Derivation, Rule
from gompute_py.device.placing import context_for
from tests.support import assert_same_bits

X = np.linspace(0.5, 2, 24).reshape(2, 3, 4).astype(g.f16)


def widened(x: g.f32, y):
    return x * np.sin(y)


def checked(x, y):
    if x > 1:
        raise ValueError("too large")
    return y


@pytest.fixture
def fill(torch, drivers, gpu, monkeypatch):
    """Return a function that runs a step as torch's adapter does, and the stream that it takes as current."""
    from gompute_py.interop.autodiff import steps, torch_runs

    class DeviceArrays(torch_runs.Tensors):
        def dtype_of(self, array):
            return array.dtype

        def new_results(self, step, arrays):
            shape = step.geometry(self, [each.shape for each in arrays]).result
            return [g.to_device(np.zeros(shape, step.results(self, arrays).dtypes), gpu)]

    def fill(spec, *arrays, **keywords):
        step = steps.Step(spec, dict.fromkeys(range(len(arrays))) | keywords, tuple(range(len(arrays))))
        outputs = DeviceArrays().new_results(step, arrays)
        monkeypatch.setattr(DeviceArrays, "new_results", lambda *_: outputs)
        DeviceArrays().fill(step, arrays)  # The first call loads the kernels, which may wait.
        stream.synchronize()
        drivers[gpu].calls.clear()
        return DeviceArrays().fill(step, arrays)[0]

    stream = g.Stream(gpu)
    monkeypatch.setattr(torch_runs, "_plain", lambda array: array)
    monkeypatch.setattr(torch_runs, "current_stream", lambda array: stream.handle)
    return fill, stream


def pullback():
    return g.mean(widened)._definition.derive(Derivation(Rule.PULLBACK, (1,)), 2, 1)


@pytest.mark.parametrize(
    ("make", "count", "keywords"),
    [
        (lambda: g.map(widened), 2, {}),
        (lambda: g.mean(widened), 2, {"axis": (0, 2)}),
        (pullback, 3, {"__divisor": 24}),
    ],
    ids=["a cast", "a mean", "a pullback"],
)
def test_a_step_does_not_wait(fill, drivers, gpu, make, count, keywords):
    (fill, stream), spec = fill, make()
    arrays = [X, X[0, 0], np.float32(2)][:count]
    result = fill(spec, *(g.to_device(each, gpu) for each in arrays), **keywords)
    calls = " ".join(name for name, number in drivers[gpu].calls.items() if number)
    assert "Launch" in calls and "Synchronize" not in calls and "DtoH" not in calls
    stream.synchronize()
    assert_same_bits(result.to_host(), spec(*arrays, **keywords))


class Tensor:
    """Another library's array, which offers its memory through DLPack."""

    def __init__(self, array):
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype
        self.__dlpack_device__, self.__dlpack__ = array.__dlpack_device__, array.__dlpack__


def test_a_step_leaves_it_to_torch_to_keep_the_memory(fill, gpu):
    (fill, stream), spec, tensor = fill, g.map(lambda x: x * 2), Tensor(g.to_device(X, gpu))
    result, loans = fill(spec, tensor), context_for(gpu, 0).pool.loans
    assert not loans
    with g.Kernel(spec, gpu) as kernel:  # An ordinary launch does keep it.
        kernel.launch(tensor, out=result, stream=stream)
        assert loans
    assert_same_bits(result.to_host(), X * 2)


def test_a_kernel_that_can_raise_waits_to_do_so(fill, gpu):
    with pytest.raises(ValueError, match="too large"):
        fill[0](g.map(checked), *[g.to_device(X, gpu)] * 2)
