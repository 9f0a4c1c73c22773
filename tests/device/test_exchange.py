"""Other libraries' arrays: real ones on the host, and a producer's and a consumer's on the stand-ins."""

import ctypes
import gc
import importlib
import sys
import types
import weakref

import numpy as np
import pytest

import gompute_py as g
from gompute_py.device import exchange
from gompute_py.device.context import Context
from tests import standins
from tests.producers import WithDLPack, WithInterface, capsule_words
from tests.standins import libraries
from tests.standins.clients import connect
from tests.support import DTYPES, assert_same_bits, edge_values, run_python

X = np.arange(24, dtype=g.f32).reshape(4, 6)
VIEWS = [lambda a: a, lambda a: a.T, lambda a: a[1:, ::2], lambda a: a[2, 3, ...], lambda a: a[:0]]
PRODUCERS = pytest.mark.parametrize("producer", [WithDLPack, WithInterface])
double = g.map(lambda x: x * 2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_reads_and_gives_every_dtype(dtype):
    x = edge_values(dtype)
    assert_same_bits(np.from_dlpack(g.to_device(x, "cpu")), x)
    assert_same_bits(g.from_dlpack(x).to_host(), x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_reads_and_gives_every_dtype(dtype, torch):
    x = edge_values(dtype)
    assert_same_bits(torch.from_dlpack(g.to_device(x, "cpu")).numpy(), x)
    assert_same_bits(g.from_dlpack(torch.from_numpy(x)).to_host(), x)


@pytest.mark.parametrize("name", ["numpy", pytest.param("torch", marks=pytest.mark.frameworks)])
def test_strided_memory_is_shared_in_both_directions(name):
    library = importlib.import_module(name)
    make = np.array if library is np else library.tensor
    for view in VIEWS:
        theirs, ours, expected = make(X), g.to_device(X, "cpu"), X.copy()
        view(expected)[...] *= 2
        double(part := g.from_dlpack(view(theirs)), out=part)
        library.from_dlpack(view(ours))[...] *= 2
        assert_same_bits(np.asarray(theirs), expected)
        assert_same_bits(ours.to_host(), expected)


def test_each_side_keeps_the_memory_until_the_other_is_done(torch):
    x = X.copy()
    alive, ours = weakref.ref(x), g.from_dlpack(x)
    tensor, unused = torch.from_dlpack(ours), ours.__dlpack__()
    ours.free()
    del x
    assert tensor.tolist() == X.tolist()
    del tensor
    assert alive() is not None
    del unused
    assert alive() is None


def test_dlpacks_options(torch):
    array, frozen = g.to_device(X, "cpu"), g.from_dlpack(np.broadcast_to(X, X.shape))
    np.from_dlpack(array, copy=True)[...] = 0
    assert_same_bits(torch.utils.dlpack.from_dlpack(array.__dlpack__()).numpy(), X)
    assert not np.from_dlpack(frozen).flags.writeable and not hasattr(array, "__cuda_array_interface__")
    with pytest.raises(ValueError, match="read-only"):
        double(frozen, out=frozen)
    with pytest.raises(BufferError, match="only be copied to the host"):
        array.__dlpack__(dl_device=(2, 0))
    with pytest.raises(BufferError, match="reversed"):
        torch.from_dlpack(array[::-1])
    with pytest.raises(TypeError, match="no __dlpack__"):
        g.from_dlpack([1])


def test_host_tensors_come_back_in_kind(backend, torch):
    tensor = torch.tensor(X).T
    with g.Kernel(g.map(lambda a, b: (a + b, a > b)), backend) as kernel:
        for results in (kernel(tensor, 1), kernel(np.float32(1), torch.nn.Parameter(tensor, False))):
            assert [type(result) for result in results] == [torch.Tensor] * 2
            assert torch.equal(results[0], tensor + 1) and results[1].dtype == torch.bool
    assert torch.equal(g.bincount(bins=3)(torch.tensor([2, 2])), torch.tensor([0, 0, 2]))
    assert type(g.map(lambda i, *, t: t[i])(np.arange(2), t=tensor[0])) is np.ndarray
    assert type(g.sum()(tensor)) is np.float32 and double(tensor, out=X.T.copy()).shape == (6, 4)


def test_jax_arrays_come_back_in_kind_at_full_width(jnp):
    x = jnp.arange(4, dtype="int32")
    assert_same_bits(np.asarray(g.map(lambda a, b: a * b)(X.T, jnp.float32(2))), X.T * 2)
    result = g.map(lambda x: x / 3)(x)
    assert type(result) is type(x)
    assert_same_bits(np.asarray(result), np.arange(4) / 3)
    for out in (x, g.from_dlpack(x)):
        with pytest.raises(ValueError, match="read-only"):
            double(out, out=out)


def test_a_tensor_with_more_to_it_than_its_memory_is_refused(torch):
    for tensor, message in [
        (torch.ones(2, requires_grad=True), r"requires grad.*\.detach\(\)"),
        (torch.ones(2, dtype=torch.complex64).conj().imag, r"\.resolve_neg\(\)"),
        (torch.ones(2, dtype=torch.complex64).conj(), "conj"),
    ]:
        for use in (double.reference, g.from_dlpack, lambda tensor: g.to_device(tensor, "cpu")):
            with pytest.raises(TypeError, match=message):
                use(tensor)
        if not tensor.requires_grad:
            with pytest.raises(TypeError, match=message):
                double(tensor)


@pytest.fixture
def client(drivers, gpu):
    with connect(gpu) as client:
        yield client
        g.release_memory()


def after_the_producer(client, gpu, producer):
    for view in [*VIEWS, lambda a: a[::-1, ::-2]]:
        result = double(producer(client, X, view))
        assert (type(result), result.backend) == (g.DeviceArray, gpu)
        assert_same_bits(result.to_host(), view(X) * 2)
    theirs, stream = producer(client, X, lambda a: a[:, 1]), g.Stream(gpu)
    with g.Kernel(double, gpu) as kernel:
        kernel.launch(theirs, stream=stream)
        stream.synchronize()
    assert_same_bits(theirs.read(), X * np.float32([1, 2, 1, 1, 1, 1]))
    assert_same_bits(g.from_dlpack(producer(client, X)).to_host(), X)


@PRODUCERS
def test_a_kernel_waits_for_an_input_that_is_still_being_filled(client, gpu, producer):
    after_the_producer(client, gpu, producer)


def test_a_negative_stride_that_was_divided_as_unsigned_is_still_negative(client):
    class LikeCuPy(WithDLPack):
        def __dlpack__(self, *, stream=None):
            capsule = super().__dlpack__(stream=stream)
            strides = ctypes.c_uint64.from_address(ctypes.addressof(capsule_words(capsule)[0]) + 32).value
            (ctypes.c_uint64 * 2).from_address(strides)[:] = [s % 2**64 // 4 for s in self.view.strides]
            return capsule

    assert_same_bits(double(LikeCuPy(client, X, lambda a: a[::-1, ::-2])).to_host(), X[::-1, ::-2] * 2)


def test_an_interface_with_no_stream_may_have_work_on_the_default_one(client, gpu):
    """numba's arrays do."""
    theirs, stream = WithInterface(client, X), g.Stream(gpu)
    theirs.changes = {"stream": None}
    client.follow(0, theirs.stream)
    with g.Kernel(double, gpu) as kernel:
        kernel.launch(theirs, stream=stream)
        stream.synchronize()
        with client.capture(capturing := client.stream()) as made:
            kernel.launch(theirs, stream=capturing)
        client.do("destroy_executable", *made)
    assert_same_bits(theirs.read(), X * 2)


@PRODUCERS
def test_each_replay_waits_for_the_producer_and_sees_if_its_array_has_moved(client, gpu, producer):
    theirs, stream, later = producer(client, X), g.Stream(gpu), -X
    with g.Kernel(double, gpu) as kernel:
        out = kernel.alloc(X.shape, g.f32)
        with g.Graph() as inner:
            kernel.launch(theirs, out=out)
        with g.Graph() as outer:
            inner.replay()
        for graph, on, values in [(inner, stream, X), (inner, None, later), (outer, stream, X)]:
            client.do("upload_later", theirs.base, values.ctypes.data, X.nbytes, theirs.stream)
            graph.replay(on)
            assert_same_bits(out.to_host(), values * 2)
        theirs.address = client.upload(X)  # as `tensor.data = other` and `resize_` do
        with pytest.raises(ValueError, match="x has moved or changed shape since"):
            inner.replay()


def test_wrappers_used_on_the_callers_stream_keep_little_of_its_memory(client, gpu, monkeypatch):
    monkeypatch.setattr("gompute_py.device.pool._MAX_BORROWED", 2 * X.nbytes)
    alive, stream = [], client.stream()
    with g.Kernel(double, gpu) as kernel:
        for _ in range(8):
            theirs = WithDLPack(client, X.copy())
            alive.append(weakref.ref(theirs.values))
            kernel.launch(g.from_dlpack(theirs), stream=stream)
            assert sum(each() is not None for each in alive) <= 3


def test_nothing_is_exchanged_between_two_hip_runtimes(drivers, tmp_path):
    """torch's wheels bring their own, whose streams mean nothing to another."""
    (twin := tmp_path / "lib" / "libamdhip64.so").parent.mkdir()
    twin.write_bytes(libraries.path("hip").read_bytes())
    script = f"""
        import ctypes, sys
        import gompute_py as g
        x = g.to_device([1], "hip")
        class Theirs:
            __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__
        assert g.from_dlpack(Theirs()).item() == 1
        sys.modules["theirs"] = ctypes.CDLL("{twin}")
        uses = [x.__dlpack__, lambda: x.__cuda_array_interface__, lambda: x.copy_from(2, stream=64)]
        for use in [*uses, lambda: g.from_dlpack(Theirs())]:
            try:
                use()
            except g.BrokenBuildError as error:
                print("ROCM_PATH={tmp_path} " in str(error))
        print(x.item() == 1)
    """
    assert run_python(script, standins.environment(hip={})).stdout.split() == ["True"] * 5


def test_not_waiting_for_the_interfaces_stream_is_caught(client, gpu, monkeypatch):
    monkeypatch.setattr(Context, "follow", lambda *_: None)
    with pytest.raises(AssertionError, match="differ"):
        after_the_producer(client, gpu, WithInterface)


def test_not_giving_dlpack_our_stream_is_caught(client, gpu, monkeypatch):
    def unordered(value, stream, default_stream, right=exchange._export_capsule):
        return right(value, -1, default_stream)

    monkeypatch.setattr(exchange, "_export_capsule", unordered)
    with pytest.raises(AssertionError, match="differ"):
        after_the_producer(client, gpu, WithDLPack)


@PRODUCERS
def test_a_launch_keeps_the_producers_array_until_it_has_run(client, gpu, producer):
    with g.Kernel(double, gpu) as kernel:
        for stream in (None, g.Stream(gpu), client.stream()):
            theirs = producer(client, X.copy())
            alive = weakref.ref(theirs.values)
            kernel.launch(theirs, stream=stream)
            del theirs
            gc.collect(0)
            assert alive() is not None
            kernel.synchronize(stream)
            assert alive() is None


@PRODUCERS
def test_work_with_no_stream_keeps_its_place_among_launches_on_a_producers_array(client, gpu, producer):
    theirs, stream = producer(client, X), g.Stream(gpu)
    with g.Kernel(g.map(lambda x, *, k: x * 2 + k), gpu) as kernel:
        with g.Graph() as graph:
            kernel.launch(theirs, k=3)
        kernel.launch(theirs, k=1)
        kernel.launch(theirs, k=2, stream=stream)
        graph.replay(stream)
        assert_same_bits(double(theirs).to_host(), X * 16 + 22)
        kernel.launch(theirs, k=0, stream=client.stream())
        assert_same_bits(g.from_dlpack(theirs).to_host(), X * 16 + 22)


@PRODUCERS
def test_a_spec_runs_on_the_producers_device(client, gpu, producer):
    client.standin.configure(devices=[client.arch] * 2)
    client.select(1)
    theirs = producer(client, X, device=1)
    client.select(0)
    assert_same_bits((result := double(theirs)).to_host(), X * 2)
    assert result.device == 1
    with g.Kernel(double, gpu) as kernel, pytest.raises(ValueError, match="different devices"):
        kernel(theirs)
    client.select(1)
    client.free(theirs.base)
    client.destroy_stream(theirs.stream)
    client.select(0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"mask": a}, TypeError, "has a mask"),
        (lambda a: {"typestr": ">f4"}, TypeError, "has dtype >f4"),
        (lambda a: {"typestr": "|V4"}, TypeError, r"has dtype \|V4"),
        (lambda a: {"strides": (4,)}, TypeError, "has shape"),
        (lambda a: {"strides": (24, 2)}, ValueError, "not aligned to 4 bytes"),
        (lambda a: {"strides": (0, 4)}, ValueError, "same memory"),
        (lambda a: {"data": (a.address + 1, False)}, ValueError, "not aligned to 4 bytes"),
        (lambda a: {"data": (a.address, True)}, ValueError, "read-only"),
        (lambda a: {"data": (0, False)}, TypeError, "address is null"),
        (lambda a: {"data": (X.ctypes.data, False)}, ValueError, "no GPU of this process knows"),
    ],
)
def test_a_bad_interface_is_refused_before_any_launch(client, gpu, change, error, message):
    theirs = WithInterface(client, X)
    theirs.changes = change(theirs)
    with g.Kernel(double, gpu) as kernel, pytest.raises(error, match=message):
        kernel.launch(theirs)
    assert not client.standin.launches


def test_a_gpu_tensor_that_requires_grad_is_refused(client):
    theirs = WithDLPack(client, X)
    theirs.requires_grad = True
    with pytest.raises(TypeError, match="requires grad"):
        double(theirs)
    assert not client.standin.launches


def test_a_gpu_result_is_handed_to_the_inputs_library(client, gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(from_dlpack=lambda a: a.__dlpack__()))
    capsule = double(type("ndarray", (WithDLPack,), {"__module__": "cupy._core"})(client, X))
    data, device = capsule_words(capsule)
    assert device[:] == [{"cuda": 2, "hip": 10}[gpu], 0]
    assert_same_bits(client.download(data.value, 24, g.f32), X.ravel() * 2)


def test_a_number_in_a_host_tensor_does_not_decide_a_device_results_kind(backend, torch):
    result = g.map(lambda a, b: a + b)(torch.tensor(2.0), g.to_device(X, backend))
    assert_same_bits(result.to_host(), X + 2)


def test_a_consumer_comes_after_our_work_and_its_own_is_safe_from_the_pool(client, gpu):
    def by_dlpack(array, stream):
        capsule = array.__dlpack__(stream=stream)
        return capsule, capsule_words(capsule)[0].value

    def by_interface(array, stream):
        interface = array.__cuda_array_interface__
        assert (interface["shape"], interface["strides"], interface["typestr"]) == ((4, 6), None, "<f4")
        assert interface["stream"] == {"cuda": 1, "hip": None}[gpu]
        if interface["stream"]:
            client.follow(stream, 0)
        return array, interface["data"][0]

    with g.Kernel(double, gpu) as kernel:
        for export in (by_dlpack, by_interface):
            array, theirs = g.to_device(X, gpu), client.stream()
            kernel.launch(array, stream=g.Stream(gpu))
            held, address = export(array, theirs)
            array.free()
            client.synchronize(theirs)
            assert_same_bits(client.download(address, 24, g.f32), X.ravel() * 2)
            client.do("upload_later", address, X.ctypes.data, X.nbytes, theirs)
            del held, array
            others = [g.to_device(-X, gpu) for _ in range(3)]
            client.synchronize(theirs)
            assert all((other.to_host() == -X).all() for other in others)
    assert_same_bits(np.from_dlpack(others[0].T, device="cpu"), -X.T)
