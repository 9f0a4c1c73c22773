"""The benchmark's kernels solve their problems, and its check can fail. It needs no peer but numba."""

import numpy as np
import pytest

from benchmarks import layouts, small_calls
from benchmarks.axes import __main__ as axes
from benchmarks.axes import scaling
from benchmarks.axes import workloads as axis_workloads
from benchmarks.compare import results_of
from benchmarks.contenders import OURS, prepare
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.sampled(every=3)
def test_a_workload_agrees_with_numba_and_a_wrong_result_is_refused(name):
    workload = WORKLOADS[name]
    data = workload.data(20_000)
    ours, theirs = (results_of(prepare(who, name, data), data) for who in (OURS, "numba.vectorize"))
    workload.check(ours, theirs, OURS)
    ours[-1] += ours[-1] // 64 + 2
    with pytest.raises(AssertionError, match="differ"):
        workload.check(ours, theirs, OURS)


def test_the_small_calls_agree_with_their_peers_and_a_wrong_result_is_refused():
    for name, calls in small_calls.array_cases():
        small_calls.check(name, calls)
    with pytest.raises(AssertionError, match="differs"):
        small_calls.check(name, calls | {"a wrong peer": lambda: calls[OURS]() + 1})


def test_the_small_calls_fail_on_one_low_ratio_or_a_low_mean():
    assert small_calls.shortfalls({"a": 0.8, "b": 2.0}) == []
    assert small_calls.shortfalls({"a": 0.7, "b": 9.0}) == ["a is under 0.8"]
    assert small_calls.shortfalls({"a": 1.0, "b": 1.4}) == ["the geometric mean is under 1.2"]


def test_the_layouts_fail_on_a_wrong_result_a_low_ratio_or_a_low_mean():
    plain, lenient = layouts.Case("plain", dict), layouts.Case("lenient", dict, least=0.5)
    with pytest.raises(AssertionError, match="a peer differs"):
        layouts.check(plain, {OURS: lambda: 1.0, "a peer": lambda: 1.00001})
    assert layouts.shortfalls({plain: 3.0, lenient: 0.5}) == []
    assert layouts.shortfalls({plain: 0.9, lenient: 9.0}) == ["plain is under 0.95"]
    assert layouts.shortfalls({plain: 1.0, lenient: 1.4}) == ["the geometric mean is under 1.2"]


@pytest.mark.parametrize("name", axis_workloads.WORKLOADS)
@pytest.mark.sampled(every=6)
def test_a_workload_with_axes_agrees_with_numpy_and_a_wrong_result_is_refused(name):
    inputs = axis_workloads.WORKLOADS[name].data(1 / 1000)
    expected = axis_workloads.prepare("numpy", name, inputs)["numpy"]()
    axes.check(name, axis_workloads.prepare(OURS, name, inputs), expected)
    with pytest.raises(AssertionError, match="a wrong peer differs"):
        axes.check(name, {"a wrong peer": lambda: np.roll(expected, 1)}, expected)


def test_the_axes_fail_on_a_low_ratio_a_low_mean_added_memory_or_poor_scaling():
    assert axes.shortfalls({"a": 0.8, "b": 3.0}) == axes.shortfalls({}) == []
    assert axes.shortfalls({"a": 0.7, "b": 9.0}) == ["a is under 0.8"]
    assert axes.shortfalls({"a": 1.0, "b": 2.0}) == ["the geometric mean is under 1.5"]
    assert scaling.shortfalls({"a": scaling.Scaling(0.1, 1.0, 1.2)}) == []
    assert len(scaling.shortfalls({"a": scaling.Scaling(0.11, 1.0, 1.3)})) == 2


def test_the_training_workloads_agree_with_torch_and_a_wrong_gradient_is_refused(torch):
    from benchmarks import training

    for name, workload in training.WORKLOADS.items():
        inputs = training.make_inputs(workload, 1000)
        seed = torch.ones_like(workload.ours(*inputs))
        value, gradient = ours = training.both_passes(workload.ours, inputs, seed)
        for peer in workload.theirs:
            training.check(name, training.both_passes(peer, inputs, seed), ours)
        assert training.saved_bytes(workload.ours, inputs) == 4000 * len(inputs)
        with pytest.raises(AssertionError, match="differs"):
            training.check(name, [value, gradient * 1.01], ours)
