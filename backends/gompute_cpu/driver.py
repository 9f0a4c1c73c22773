"""Loads CPU code and runs it on the pool."""

import ctypes
from collections.abc import Mapping
from typing import Any

from gompute_cpu import loader, native, resources
from gompute_cpu.host import native_machine
from gompute_cpu.patterns import Patterns
from gompute_cpu.pool import CHUNK_MULTIPLE
from gompute_cpu.records import KERNEL, TASK
from gompute_py.core.artifact import Artifact
from gompute_py.core.program import Interface
from gompute_py.runtime.backend import Device, Loaded, no_shortcut
from gompute_py.runtime.job import Job, address_of, layout_of

# Work is counted in bytes that pass through a vector unit or the cache, some 150 a nanosecond.
_WORK_PER_GRAIN = 256 << 10  # less is over before a spinning worker has joined in
_WORK_UNDER_GIL = 64 << 10  # less is over sooner than a contended GIL comes back
_MAX_PATTERNS = 64


def work_per_element(interface: Interface) -> int:
    sizes = [dtype.itemsize for dtype in interface.operands]
    return sum(sizes) + interface.operations * min(max(sizes), 8) // 4


def thread_grain(interface: Interface) -> int:
    """The fewest elements that are worth a worker that is awake."""
    return max(CHUNK_MULTIPLE // 2, _WORK_PER_GRAIN // work_per_element(interface))


class CpuDevice(Device):
    arch = "native"

    def __init__(self) -> None:
        self.threads = resources.thread_count()
        self.description = f"{native_machine().cpu}, {self.threads} thread{'s' * (self.threads > 1)}"
        self._patterns = Patterns()
        self.shortcut = native.runtime().shortcut(self._patterns)

    def load(self, artifact: Artifact) -> Loaded:
        return _CpuKernel(artifact, self.threads, self._patterns)

    def close(self) -> None:
        """The code is unloaded with its last reference, which a run in flight holds."""
        self._patterns, self.shortcut = Patterns(), no_shortcut


class _CpuKernel(Loaded):
    def __init__(self, artifact: Artifact, threads: int, patterns: Patterns) -> None:
        self._interface = interface = artifact._interface
        self._runtime = native.runtime()
        self._patterns = patterns
        self._offered: set[tuple[Any, ...]] = set()
        self._stream_from = resources.cache_bytes() // sum(dtype.itemsize for dtype in interface.operands)
        library = loader.link(artifact.code, [artifact._symbol])
        patterns.keep(library)
        record = KERNEL.pack(
            entry=library[artifact._symbol],
            first_output=len(interface.inputs),
            output_size=interface.outputs[0].itemsize,
            threads=threads,
            grain=thread_grain(interface),
            keep_gil=0 if interface.has_loops else _WORK_UNDER_GIL // work_per_element(interface),
            stream_from=self._stream_from,
        )
        self._record = patterns.place(record)

    def run(self, job: Job) -> int:
        operands = job.operands
        addresses = [address_of(array) for array in operands]
        layout = layout_of(operands[0].shape, [a.strides for a in operands], [a.itemsize for a in operands])
        words = (ctypes.c_int64 * (len(addresses) + len(layout)))(*addresses, *layout)
        params = ctypes.create_string_buffer(job.params, len(job.params) + 8)  # the block's padding
        # An output that was just allocated, or just read as an input, is in the cache already.
        cached = job.fresh or addresses[len(job.inputs)] in addresses[: len(job.inputs)]
        record = TASK.pack(
            kernel=self._record,
            data=ctypes.addressof(words),
            layout=ctypes.addressof(words) + 8 * len(addresses),
            params=ctypes.addressof(params),
            count=job.size,
            stream=job.size >= self._stream_from and not cached,
        )
        task = (ctypes.c_int64 * len(TASK.fields)).from_buffer_copy(record)
        self._runtime.run_task(self._runtime.pool, task)
        return int(task[TASK.fields.index("error")])

    def remember(self, job: Job, params: Mapping[str, tuple[int, Any]]) -> None:
        key = tuple(sorted((name, id(type(value))) for name, (_, value) in params.items()))
        if key not in self._offered and len(self._patterns) < _MAX_PATTERNS:
            self._offered.add(key)
            self._patterns.add(self._record, self._interface, job.params, params)


def open_device(index: int) -> Device:
    if index:
        raise ValueError(f"there is no cpu device {index}. The CPU is device 0, whatever its cores")
    return CpuDevice()
