"""Running a job on a GPU: upload, launch, download. Vendors differ only in `Vendor`."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from gompute_py.core.artifact import Artifact
from gompute_py.core.dtypes import Array
from gompute_py.core.errors import DeviceMemoryError, DriverError
from gompute_py.core.layout import gpu_lanes, gpu_rank, layout_words
from gompute_py.core.program import Interface
from gompute_py.runtime.arrays import same_elements, without_repeats
from gompute_py.runtime.backend import Device, Loaded
from gompute_py.runtime.job import Job, address_of, layout_of

# Eight times what a multiprocessor holds at once: enough to keep it busy until the end of a launch.
_THREADS_PER_MULTIPROCESSOR = 16384
_ERROR_WORD = -1  # its key among the buffers, whose others are operand numbers


class Vendor(Protocol):
    """One device of one driver. Addresses are integers, and a failed call raises DriverError."""

    arch: str
    description: str
    multiprocessors: int

    def current(self) -> AbstractContextManager[None]:
        """Makes the device this thread's for the calls below, and then puts back the caller's."""

    def load_module(self, image: bytes) -> Any: ...
    def unload_module(self, module: Any) -> None: ...
    def function(self, module: Any, symbol: str) -> Any: ...
    def max_block_size(self, function: Any) -> int: ...
    def allocate(self, size: int) -> int: ...
    def free(self, address: int) -> None: ...
    def upload(self, device: int, host: int, size: int) -> None: ...
    def download(self, host: int, device: int, size: int) -> None: ...
    def launch(self, function: Any, grid: int, block: int, arguments: int) -> None:
        """`arguments` is the address of an array with a pointer to each argument."""

    def synchronize(self) -> None: ...


def check_device_number(index: int, count: int, backend: str) -> None:
    if index >= count:
        raise ValueError(f"there is no {backend} device {index}. This machine has {count}, numbered from 0")


@dataclass
class _Resources:
    """What a handle holds on the device, apart from the handle so that it can outlive it."""

    vendor: Vendor
    modules: list[Any] = field(default_factory=list)
    buffers: dict[int, tuple[int, int]] = field(default_factory=dict)  # address and size

    def reserve(self, sizes: dict[int, int]) -> dict[int, int]:
        """A buffer of at least each size. They are kept from run to run, and only ever grow."""
        had_spare = bool(self.buffers)
        try:
            return {key: self._buffer(key, size) for key, size in sizes.items()}
        except DeviceMemoryError:
            self.free_buffers()
            if not had_spare:
                raise
        return self.reserve(sizes)

    def _buffer(self, key: int, size: int) -> int:
        if key in self.buffers and self.buffers[key][1] < size:
            self.vendor.free(self.buffers.pop(key)[0])
        if key not in self.buffers:
            self.buffers[key] = self.vendor.allocate(size), size
        return self.buffers[key][0]

    def free_buffers(self) -> None:
        while self.buffers:
            self.vendor.free(self.buffers.popitem()[1][0])

    def release(self) -> None:
        # After a fault or a fork the driver refuses every call, and has nothing left to free.
        with suppress(DriverError), self.vendor.current():
            self.free_buffers()
            while self.modules:
                self.vendor.unload_module(self.modules.pop())


class GpuDevice(Device):
    def __init__(self, vendor: Vendor) -> None:
        self.arch, self.description = vendor.arch, vendor.description
        self._vendor = vendor
        self._resources = _Resources(vendor)
        self._lock = threading.RLock()  # the buffers serve one run at a time
        self._release = weakref.finalize(self, self._resources.release)
        self._release.atexit = False  # the driver may have shut down by then

    def load(self, artifact: Artifact) -> Loaded:
        vendor = self._vendor
        with self._lock, vendor.current():
            self._check_open()
            module = vendor.load_module(artifact.code)
            self._resources.modules.append(module)
            function = vendor.function(module, artifact._symbol)
            return _GpuKernel(self, function, artifact._interface, vendor.max_block_size(function))

    def close(self) -> None:
        with self._lock:
            self._release()

    def _check_open(self) -> None:
        if not self._release.alive:
            raise ValueError("the kernel was closed by another thread")

    def run(self, kernel: "_GpuKernel", job: Job) -> int:
        inputs, layout = _packed(job, gpu_rank(kernel.interface))
        # An output that is an input shares its buffer, so a run in place needs no more memory than its data.
        keys = list(range(len(job.operands)))
        for k, output in enumerate(job.outputs, len(inputs)):
            keys[k] = next((i for i, array in enumerate(job.inputs) if same_elements(array, output)), k)
        sizes = {key: array.nbytes for key, array in zip(keys, [*inputs, *job.outputs], strict=True)}
        error = np.zeros(1, np.uint32)
        uploads = dict(enumerate(inputs))
        if kernel.interface.can_fail:
            uploads[_ERROR_WORD], sizes[_ERROR_WORD] = error, error.nbytes

        vendor = self._vendor
        with self._lock, vendor.current():
            self._check_open()
            buffers = self._resources.reserve(sizes)
            for key, array in uploads.items():
                vendor.upload(buffers[key], address_of(array), array.nbytes)
            addresses = [buffers.get(_ERROR_WORD, 0), *(buffers[key] for key in keys)]
            kernel.launch(vendor, range(job.size), addresses, layout, job.params, job.block_size)
            # Waiting first means that a fault leaves the caller's arrays as they were.
            vendor.synchronize()
            if kernel.interface.can_fail:
                self._download(error, buffers[_ERROR_WORD])
            if not error[0]:
                for key, output in zip(keys[len(inputs) :], job.outputs, strict=True):
                    self._download(output, buffers[key])
        return int(error[0])

    def _download(self, array: Array, address: int) -> None:
        target = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        self._vendor.download(address_of(target), address, target.nbytes)
        if target is not array:
            array[...] = target


def _packed(job: Job, max_rank: int) -> tuple[list[Array], list[int]]:
    """The inputs as they go to the device, where outputs are in C order, and the layout of them all."""
    shape = job.outputs[0].shape
    itemsizes = [array.itemsize for array in job.operands]

    def layout(inputs: Sequence[Array]) -> list[int]:
        shapes = [*(array.shape for array in inputs), *[shape] * len(job.outputs)]
        return layout_of(shape, list(map(_packed_strides, shapes, itemsizes)), itemsizes)

    inputs: Sequence[Array] = [without_repeats(array) for array in job.inputs]
    if layout(inputs)[0] > max_rank:
        inputs = job.inputs
    return [np.asarray(array, order="C") for array in inputs], layout(inputs)


def _packed_strides(shape: tuple[int, ...], itemsize: int) -> list[int]:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize if extent > 1 else 0)
        itemsize *= extent
    return strides[::-1]


@dataclass
class _GpuKernel(Loaded):
    device: GpuDevice
    function: Any
    interface: Interface
    max_block_size: int

    def run(self, job: Job) -> int:
        return self.device.run(self, job)

    def launch(
        self,
        vendor: Vendor,
        indices: range,
        addresses: list[int],
        layout: list[int],
        params: bytes,
        block_size: int,
    ) -> None:
        """`addresses` holds the error word's, then each operand's."""
        # A kernel that needs many registers cannot run the largest blocks. Its results do not depend on them.
        block = min(block_size, self.max_block_size)
        wanted = -(-len(indices) // (gpu_lanes(self.interface) * block))
        grid = min(wanted, vendor.multiprocessors * _THREADS_PER_MULTIPROCESSOR // block)

        scalars = [indices.start, indices.stop, *addresses]
        capacity = layout_words(gpu_rank(self.interface), len(self.interface.operands))
        words = struct.pack(f"{len(scalars)}Q{capacity}q", *scalars, *layout, *[0] * (capacity - len(layout)))
        values = ctypes.create_string_buffer(
            words + params, len(words) + len(params) + 8
        )  # the block's padding
        offsets = [*range(0, 8 * len(scalars) + 1, 8), len(words)]
        pointers = (ctypes.c_void_p * len(offsets))(
            *(ctypes.addressof(values) + offset for offset in offsets)
        )
        vendor.launch(self.function, grid, block, ctypes.addressof(pointers))
