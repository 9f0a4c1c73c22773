"""What a task of a lazy library does with one chunk, wherever it runs."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import numpy as np

from gompute_py.api.kernels import Kernel, Opening, runner_of
from gompute_py.api.specs import KernelSpec
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import DType
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.spec import definition_of
from gompute_py.core.targets import Backend
from gompute_py.dispatch.operation import CarryingOperation, CombiningOperation
from gompute_py.dispatch.reporting import noting_the_index
from gompute_py.dispatch.tasks import as_task
from gompute_py.interop.request import in_numpy
from gompute_py.interop.sameness import Expected, check_same

_CHUNK_INDEX = "counts from the start of a Dask chunk"


def opening_of(function: Any) -> Opening:
    """Return how a worker opens the handle that stands for a spec, a handle or a method of one."""
    target = getattr(function, "__self__", function)
    if isinstance(target, KernelSpec):
        return Opening(Kernel, target, (("backend", Backend.CPU), ("device", 0)))
    return runner_of(target).opening


@lru_cache(maxsize=128)
def _open_once(opening: Any, is_task: bool, settings: object) -> Any:
    with as_task() if is_task else nullcontext():
        return opening.open()


def shared_handle(opening: Opening, is_task: bool = True) -> Any:
    """Return the handle that serves all of a process's tasks, for as long as the settings that chose it hold.

    A task's handle leaves the other cores to the library that runs the task.
    """
    names = "GOMPUTE_BACKENDS", "GOMPUTE_STRICT", "GOMPUTE_NUM_THREADS"
    with COMPILE_LOCK:
        return _open_once(cast(Any, opening), is_task, (os.getpid(), *map(os.environ.get, names)))


@dataclass(frozen=True, eq=False)
class ChunkCall:
    """A call in which chunks take the place of the arguments in `dtypes`, by position or by name."""

    opening: Opening
    expected: Expected
    signature: Signature
    inputs: tuple[Any, ...]
    params: dict[str, Any]
    dtypes: dict[int | str, DType]
    # Each axis whose chunks have unknown lengths, with the inputs that are cut there. An input that has it
    # elsewhere is a pair, of its key and its own axis.
    unknown: tuple[tuple[int, tuple[Any, ...]], ...]
    token: str

    def __dask_tokenize__(self) -> str:
        return self.token

    def __call__(self, *chunks: Any) -> Any:
        inputs, params = self._arguments(chunks)
        with noting_the_index(_CHUNK_INDEX):
            return in_numpy(self._handle()(*inputs, **params))

    # Pickled graphs name these three methods, which reduce a chunk, merge parts, and give the result.

    def lanes(self, *chunks: Any) -> Any:
        with noting_the_index(_CHUNK_INDEX):
            return self._operation.reduce_chunk(runner_of(self._handle()), *self._arguments(chunks))

    def narrowed(self, parts: Sequence[Any]) -> Any:
        return self._operation.merge(runner_of(self._handle()), self.signature, parts, finish=False)

    def finished(self, parts: Sequence[Any]) -> Any:
        return self._operation.merge(runner_of(self._handle()), self.signature, parts, finish=True)

    def placed(self, extents: Sequence[int], *arguments: Any) -> Any:
        """Reduce a chunk. The arguments start with its two ends along each of the axes of these extents."""
        box = [range(*ends.ravel()) for ends in arguments[: len(extents)]]
        return self._operation.place(self.lanes(*arguments[len(extents) :]), box, extents)

    def resumed(self, before: Any, *chunks: Any) -> Any:
        operation, runner = cast(CarryingOperation, self._operation), runner_of(self._handle())
        with noting_the_index(_CHUNK_INDEX):
            return in_numpy(operation.resume(runner, self.signature, before, *self._arguments(chunks)))

    @property
    def _operation(self) -> CombiningOperation:
        return cast(CombiningOperation, definition_of(self.opening.spec))

    def _handle(self) -> Any:
        with COMPILE_LOCK:
            check_same(self.opening.spec, self.signature, self.expected)
            return shared_handle(self.opening)

    def _arguments(self, chunks: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = {
            key: self._checked(c, dtype) for c, (key, dtype) in zip(chunks, self.dtypes.items(), strict=True)
        }
        for axis, keys in self.unknown:  # a chunk of length 1 would otherwise broadcast
            places = (key if isinstance(key, tuple) else (key, axis) for key in keys)
            if len(lengths := {values[key].shape[place] for key, place in places}) > 1:
                raise ValueError(
                    f"{self.opening.spec.__name__}: chunks of unknown length do not line up, and have "
                    f"{sorted(lengths)} elements. Call .compute_chunk_sizes() on each array first"
                )
        inputs = tuple(values.get(k, value) for k, value in enumerate(self.inputs))
        return inputs, {name: values.get(name, value) for name, value in self.params.items()}

    def _checked(self, chunk: Any, dtype: DType) -> Any:
        """Dask takes an array's dtype on trust, and the graph was built for it."""
        chunk = chunk if hasattr(chunk, "dtype") else np.asarray(chunk)
        if not (
            np.can_cast(chunk.dtype, dtype) and (dtype.names is None or chunk.dtype.names == dtype.names)
        ):
            raise TypeError(
                f"{self.opening.spec.__name__}: a Dask array of {dtype} has a chunk of {chunk.dtype}. "
                "Give the step that made it its true dtype"
            )
        return chunk if chunk.dtype == dtype else chunk.astype(dtype)
