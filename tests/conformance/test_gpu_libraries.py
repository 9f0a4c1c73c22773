"""torch, CuPy, JAX and numba on a real GPU. These run only under `make test-gpu`, with each installed."""

import numpy as np
import pytest

import gompute_py as g
from tests.support import assert_same_bits

pytestmark = pytest.mark.frameworks

X = np.arange(1 << 16, dtype=g.f32).reshape(256, 256)
double = g.map(lambda x: x * 2)
add = g.map(lambda a, b: a + b)
total = g.sum()


@pytest.fixture(autouse=True)
def _real_hardware(request):
    if not request.config.getoption("--gpu"):
        pytest.skip("other libraries do not run on the stand-ins")


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or bool(torch.version.hip) != (gpu == "hip"):
        pytest.skip(f"this torch is not built for {gpu}")
    return torch


@pytest.fixture
def cupy(gpu):
    cupy = pytest.importorskip("cupy")
    if cupy.cuda.runtime.is_hip != (gpu == "hip"):
        pytest.skip(f"this CuPy is not built for {gpu}")
    return cupy


def test_torch_tensors_are_shared_and_come_back_in_kind(torch, gpu):
    tensor = torch.tensor(X, device="cuda")
    result = add(tensor.T[1:, ::2], tensor[0, ::2])
    assert type(result) is torch.Tensor and result.device == tensor.device
    assert_same_bits(result.cpu().numpy(), X.T[1:, ::2] + X[0, ::2])
    assert_same_bits(total(tensor.T), total(X.T))
    assert double(tensor, out=tensor) is tensor
    ours = g.from_dlpack(tensor)
    assert ours.backend == gpu and torch.from_dlpack(ours).data_ptr() == tensor.data_ptr()
    assert_same_bits(ours.to_host(), X * 2)


def test_a_kernel_waits_for_torchs_side_stream(torch):
    tensor = torch.zeros(X.shape, device="cuda")
    result = torch.empty_like(tensor)  # an allocation of ours may wait for the whole device
    double(tensor.fill_(0), out=result)  # and so may loading a kernel
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        tensor.fill_(3)
        double(tensor, out=result)
    assert (result == 6).all().item()


def test_a_replay_waits_for_torch(torch, gpu):
    tensor, stream = torch.empty(X.shape, device="cuda").fill_(0), g.Stream(gpu)
    with g.Kernel(double, gpu) as kernel, g.Graph() as graph:
        kernel.launch(tensor)
    for value in (1, 2):
        torch.cuda._sleep(200_000_000)
        tensor.fill_(value)
        graph.replay(stream)
        stream.synchronize()
        assert (tensor == 2 * value).all().item()


def test_launches_join_torchs_stream_and_its_graphs(torch, gpu):
    tensor, stream, graph = torch.ones(1000, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with g.Kernel(double, gpu) as kernel:
        with torch.cuda.stream(stream):
            kernel.launch(tensor, stream=stream)
            tensor += 1
        stream.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            kernel.launch(tensor, stream=stream)
            tensor += 1
        graph.replay()
        graph.replay()
        assert (tensor == 15).all().item()


def test_reductions_and_finalisers_leave_torchs_capture_whole(torch, gpu):
    tensor, sums = torch.ones(100_000, device="cuda"), torch.zeros(2, device="cuda")
    stream, graph, dropped = torch.cuda.Stream(), torch.cuda.CUDAGraph(), [g.from_dlpack(tensor)]
    torch.cuda.synchronize()
    with g.Kernel(total, gpu) as kernel:
        kernel.launch(tensor, out=sums[0], stream=stream)
        stream.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            kernel.launch(tensor, out=sums[0], stream=stream)
            dropped.clear()
            kernel.launch(tensor[:50_000], out=sums[1], stream=stream)
        tensor += 1
        graph.replay()
        assert sums.tolist() == [200_000, 100_000]


def test_torch_mistakes(torch):
    with pytest.raises(TypeError, match="requires grad"):
        g.from_dlpack(torch.ones(4, device="cuda", requires_grad=True))
    with pytest.raises(TypeError, match="host array"):
        add(torch.ones(4, device="cuda"), torch.ones(4))
    with pytest.raises(TypeError, match="float8"):
        double(torch.empty(4, device="cuda", dtype=torch.float8_e4m3fn))


def test_torch_tensors_on_a_second_device(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    first, second = (torch.ones(4, device=f"cuda:{index}") for index in range(2))
    result = double(second)
    assert result.device == second.device and result.tolist() == [2] * 4 and torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="different devices"):
        add(first, second)


def test_cupy_arrays_are_shared_and_come_back_in_kind(cupy, gpu):
    array = cupy.asarray(X)
    result = double(array[::-1, ::3])
    assert type(result) is cupy.ndarray
    assert_same_bits(result.get(), X[::-1, ::3] * 2)
    ours = g.to_device(X, gpu)
    cupy.from_dlpack(ours[1:]).fill(5)
    assert ours.to_host()[:2, 1].tolist() == [1, 5]


def test_a_kernel_waits_for_cupys_stream_and_can_run_on_it(cupy, gpu):
    with g.Kernel(double, gpu) as kernel, cupy.cuda.Stream(non_blocking=True) as stream:
        array = cupy.zeros(1 << 26, cupy.float32)
        kernel.run(array)
        for _ in range(100):
            array += 1
        kernel.run(array)
        kernel.launch(array, stream=stream)
        assert bool((array == 400).all())


def test_the_cuda_array_interface_in_both_directions(cupy, gpu):
    if gpu != "cuda":
        pytest.skip("CuPy has this interface only on CUDA")

    class OnlyInterface:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    result = double(OnlyInterface(cupy.asarray(X).T))
    assert_same_bits(cupy.asarray(OnlyInterface(result)).get(), X.T * 2)


def test_numbas_arrays(gpu):
    cuda = pytest.importorskip("numba.cuda")
    if gpu != "cuda" or not cuda.is_available():
        pytest.skip("numba has no GPU here")
    result = double(cuda.to_device(X, stream=cuda.stream()))
    assert_same_bits(cuda.as_cuda_array(result).copy_to_host(), X * 2)


def test_jax_arrays_come_back_in_kind(gpu):
    array = pytest.importorskip("jax.numpy").asarray(X)
    if array.__dlpack_device__()[0] != {"cuda": 2, "hip": 10}[gpu]:
        pytest.skip(f"this JAX is not built for {gpu}")
    result = double(array)
    assert type(result) is type(array)
    assert_same_bits(np.asarray(result), X * 2)
