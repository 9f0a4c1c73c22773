"""`DeviceArray`, and the functions that make one."""

import ctypes
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from gompute_py.core.dtypes import (
    NUMBER_KINDS,
    Array,
    DType,
    ScalarType,
    dtype_kind,
    dtype_named,
    is_bfloat16,
    type_of_number,
)
from gompute_py.core.errors import DriverError
from gompute_py.core.numbers import checked_number, is_python_time, numpy_time, whole_number
from gompute_py.core.records import aligned_record, input_type
from gompute_py.core.targets import Backend, backend_info
from gompute_py.device import exchange
from gompute_py.device.capture import RECORDER, refuse_in_capture
from gompute_py.device.context import CONTEXTS, HOST, Context
from gompute_py.device.driver import PORTABLE_MEMORY, Command
from gompute_py.device.exchange import is_on_device
from gompute_py.device.host_arrays import cast_safely, host_view, is_array
from gompute_py.device.placing import context_for, place_of, queue_for
from gompute_py.device.reader import Reader, as_array
from gompute_py.device.views import Claim, DeviceArrayBase, View, overlap, same_elements, storage_of, view_of
from gompute_py.device.work import Work
from gompute_py.plan.trace import Trace

_MAX_BYTES, _MAX_AXES = 2**62, 64


class DeviceArray(DeviceArrayBase):
    """An array in a device's memory. `g.to_device`, `g.from_dlpack` and `kernel.alloc` make one.

    The array supports basic indexing and assignment, but no arithmetic. Other libraries can share its memory
    through DLPack or `__cuda_array_interface__`. The memory returns to a pool when the last reference to the
    array or to a view of it is dropped. A copy that is given no `stream` waits for all earlier work on the
    array, and then for its own work.
    """

    __slots__ = ()

    def __init__(self) -> None:
        raise TypeError("make a DeviceArray with g.to_device, g.from_dlpack or kernel.alloc")

    @property
    def shape(self) -> tuple[int, ...]:
        """This tuple gives the length of each axis."""
        return self._storage.layout.shape

    @property
    def dtype(self) -> DType:
        """This is the NumPy dtype of the elements."""
        return self._storage.layout.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """This tuple gives the step along each axis in bytes, as in NumPy."""
        return self._storage.layout.strides

    @property
    def ndim(self) -> int:
        """This is the number of axes."""
        return self._storage.layout.ndim

    @property
    def size(self) -> int:
        """This is the number of elements."""
        return int(self._storage.layout.size)

    @property
    def nbytes(self) -> int:
        """This is the total size of the elements in bytes."""
        return int(self._storage.layout.nbytes)

    @property
    def backend(self) -> Backend:
        """This is the `Backend` of the device that holds the array."""
        return self._storage.context.place[0]

    @property
    def device(self) -> int:
        """This is the number of the device that holds the array."""
        return self._storage.context.place[1]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["DeviceArray"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        freed = ", freed" * (self._storage.claim.buffer is None)
        return f"<DeviceArray {self.shape} of {self.dtype} on {self._storage.context.name}{freed}>"

    # Views.

    def __getitem__(self, key: Any) -> "DeviceArray":
        """Return the view that integers, slices, `None` and `...` select. One element is a 0-d array."""
        items = key if isinstance(key, tuple) else (key,)
        return self._part(
            lambda ghost: ghost[(*map(_index, items), *[...] * (not any(item is ... for item in items)))]
        )

    def reshape(self, *shape: Any) -> "DeviceArray":
        """Return a view with another shape. Raise `ValueError` if the array is not C-contiguous."""
        if not view_of(self, "the array").is_dense():  # NumPy might copy it
            raise ValueError("only a C-contiguous device array can be reshaped. Reshape its .copy()")
        return self._part(lambda ghost: ghost.reshape(shape[0] if len(shape) == 1 else shape))

    def transpose(self, *axes: Any) -> "DeviceArray":
        """Return a view with its axes in the given order, or reversed if no order is given."""
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        return self._part(lambda ghost: ghost.transpose(order or range(self.ndim)[::-1]))

    @property
    def T(self) -> "DeviceArray":
        """This is a view with the axes reversed."""
        return self.transpose()

    def _part(self, cut: Callable[[Array], Array]) -> "DeviceArray":
        """Return the view that NumPy cuts from the ghost.

        With an ellipsis in an index, it reads no element.
        """
        context, claim, layout, _ = self._storage
        return wrap_view(context, layout.like(cut(view_of(self, "the array").source)), claim)

    # Copies.

    def to_host(self, out: Any = None, *, stream: Any = None) -> Any:
        """Copy the array to the host, and return a new ndarray or `out`.

        Args:
            out: A host array of the same shape and dtype to fill.
            stream: A stream on which to queue the copy without waiting. This needs a C-contiguous `out`,
                ideally from `g.pinned_empty`.
        """
        target = None if out is None else self._checked_target(out)
        if stream is not None and (target is None or not target.flags.c_contiguous):
            raise ValueError("to_host with a stream needs a C-contiguous out=, such as g.pinned_empty gives")
        with self._copying("to_host", stream) as work:
            view = work.array(self, None, "the array", records=True)
            if target is not None and target.flags.c_contiguous:
                work.download(view, target)
                return out
            order = view.outermost_first()  # so that a transposed array needs no kernel
            work.download(view := view.transpose(order), dense := np.empty(view.shape, view.dtype))
            result = dense.transpose(np.argsort(order))
        if target is None:
            return result
        target[...] = result
        return out

    def _checked_target(self, out: Any) -> Array:
        if isinstance(out, tuple) or is_on_device(out):
            raise TypeError("to_host: out must be a host array. Between device arrays, use copy_from")
        (target,) = Reader().outputs(out, [self.dtype], "to_host")
        if target.shape != self.shape:
            raise ValueError(f"to_host: out has shape {target.shape}, and the array has shape {self.shape}")
        array: Array = target.array()
        return array

    @contextmanager
    def _copying(self, name: str, stream: Any, *, on_device: bool = False) -> Iterator[Work]:
        """Give the work of one copy, and submit it after the block."""
        context, recorder, queue = self._storage.context, RECORDER.get(), None
        if stream is None and not (on_device and recorder):
            refuse_in_capture(f"{name} with no stream= waits")
        else:
            queue = queue_for(stream, context)
        with context.driver.current():
            yield (work := Work(name, context, queue=queue, recorder=recorder, may_copy=True))
            work.submit()

    def copy_from(self, source: Any, *, stream: Any = None) -> None:
        """Overwrite the array with the values of `source`.

        Args:
            source: A number, or a host or device array of the same shape whose dtype casts safely.
            stream: A stream on which to queue the copy without waiting. A host array must then be
                C-contiguous and have the same dtype.
        """
        path, on_device = "copy_from: the source", is_on_device(source)
        if on_device and place_of(source, path, self._storage.context) != self._storage.context.place:
            if stream is not None:
                raise ValueError("a copy between devices goes through the host, and takes no stream")
            source, on_device = from_dlpack(source).to_host(), False
        source = numpy_time(source, path) if is_python_time(source) else source
        if type_of_number(source):
            source = np.array(checked_number(ScalarType(self.dtype), source, path))
        elif not on_device:
            source = as_array(source, self.dtype, path)
        with self._copying("copy_from", stream, on_device=on_device or not source.ndim) as work:
            target = work.writable(self, "the array")
            source = work.array(source, None, path, records=True) if on_device else source
            cast_safely(source.dtype, input_type(self.dtype), path)
            if source.shape not in ((), self.shape):
                raise ValueError(
                    f"{path} has shape {source.shape}, and the array has shape {self.shape}. "
                    "A copy cannot go past the end of either: slice them to match"
                )
            if on_device:
                _copy_within(work, target, source)
            elif not source.ndim:
                work.fill(target, source.astype(self.dtype))
            elif work.waits or (source.dtype == self.dtype and source.flags.c_contiguous):
                work.upload(target, np.ascontiguousarray(source, self.dtype))
            else:
                raise ValueError(f"{path} must be C-contiguous and {self.dtype} to be copied on a stream")

    def __setitem__(self, key: Any, source: Any) -> None:
        """Copy `source` into the view `array[key]`, as `copy_from` does."""
        self[key].copy_from(source)

    def copy(self) -> "DeviceArray":
        """Return a C-contiguous copy on the same device."""
        view_of(self, "the array")
        result = allocate_array(self._storage.context, self.shape, self.dtype)
        result.copy_from(self)
        return result

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> "DeviceArray":
        return self.copy()

    def item(self) -> Any:
        """Return the only element as a Python number. Raise `ValueError` if the size is not 1."""
        if self.size != 1:
            raise ValueError(f"only an array of one element is a number, and this has {self.size}")
        return self.to_host().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __eq__(self, other: object) -> bool:
        """Python's own answer, that `x[0] == 0` is False, would pass for one about the values."""
        if other is not self and (type_of_number(other) or isinstance(other, list) or is_array(other)):
            raise TypeError("a DeviceArray does not compare its values. Compare its .item() or .to_host()")
        return other is self

    __hash__ = object.__hash__

    def free(self) -> None:
        """Release the memory now, after which the array and its views cannot be used.

        Work in flight, a `Graph` or another library that shares the memory keeps it for as long as necessary.
        It is safe to call this twice.
        """
        self._storage.claim.buffer = None

    # Other libraries.

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("a DeviceArray is never copied to the host unasked. Call its .to_host()")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceArray cannot leave its process. Pickle its .to_host()")

    def __dlpack_device__(self) -> tuple[int, int]:
        return exchange.dlpack_device(self._storage.context)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dtype_kind(self.dtype) not in NUMBER_KINDS:
            raise BufferError(f"DLPack has no type for {self.dtype}. Copy the array with .to_host()")
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != exchange.dlpack_device(HOST) or copy is False:
                raise BufferError(
                    f"the array is on {self._storage.context.name}, and can only be copied to the host"
                )
            return exchange.capsule_of(self.to_host(), max_version)
        return exchange.export_array(
            _exact_view(self.copy() if copy else self), self._storage.context, stream, max_version
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._storage.context is HOST:
            raise AttributeError("an array on the cpu has no __cuda_array_interface__")
        if is_bfloat16(self.dtype):
            raise AttributeError("__cuda_array_interface__ has no type for bf16. Share it through DLPack")
        view, context = _exact_view(self), self._storage.context
        stream = backend_info(self.backend).default_stream or None  # the interface cannot name stream 0
        context.driver.check_single_runtime()
        with context.driver.current():
            context.order([view.owner], context.default)
            if stream is None:
                context.wait(context.default)
        self._storage.claim.promised, view.owner.block.exported = view.owner, bool(view.owner.block.size)
        return {
            "version": 3,
            "shape": view.shape,
            "typestr": view.dtype.str,
            **({"descr": view.dtype.descr} if view.dtype.names else {}),
            "strides": None if view.is_dense() else view.strides,
            "data": (view.address if view.size else 0, not view.writable),
            "stream": stream,
        }


def _index(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    raise TypeError(
        f"a DeviceArray takes integers and slices as an index, not {type(item).__name__}. "
        "For an array of indices, use g.gather or g.scatter"
    )


def _exact_view(array: DeviceArray) -> View:
    """Return a view that keeps the memory alive.

    Unlike a ghost, it has the true address of an empty array.
    """
    layout: View = storage_of(array).layout
    return replace(layout, owner=view_of(array, "the array").owner)


def _copy_within(work: Work, target: View, source: View) -> None:
    if source.shape == target.shape and source.dtype == target.dtype and same_elements(source, target):
        return
    work.copy(target, work.copied(source, source.dtype, "") if overlap(source, target) else source)


def wrap_view(context: Context, view: View, claim: Claim | None = None) -> DeviceArray:
    array = object.__new__(DeviceArray)
    DeviceArrayBase.__init__(array, context, view, claim)
    return array


def _checked_shape(shape: Any, dtype: DType) -> tuple[int, ...]:
    items = shape if isinstance(shape, tuple | list) else (shape,)
    extents = tuple(whole_number(extent, "each extent of a shape") for extent in items)
    if min(extents, default=0) < 0 or len(extents) > _MAX_AXES:
        raise ValueError(f"a shape has up to {_MAX_AXES} extents, none negative, and this is {shape}")
    if math.prod(filter(None, extents)) * dtype.itemsize > _MAX_BYTES:
        raise ValueError(f"the shape {shape} is too large for any device")
    return extents


def _stored_type(dtype: Any) -> DType:
    """Return the dtype that a device keeps for one that a caller names. A GPU needs aligned fields."""
    if not (isinstance(dtype, np.dtype) and dtype.names):
        return dtype_named(dtype)
    if (aligned := aligned_record(dtype)) is None:
        raise TypeError(f"a device cannot hold every field of {dtype}. Select the fields that are numbers")
    return aligned


def allocate_array(context: Context, shape: Any, dtype: Any) -> DeviceArray:
    element = _stored_type(dtype)
    extents = _checked_shape(shape, element)
    with context.driver.current():
        buffer = context.allocate(math.prod(extents) * element.itemsize)
    buffer.users.add(context.default)  # so that its first launch needs no ordering
    return wrap_view(context, View.dense(buffer.address, extents, element, buffer))


def to_device(array: Any, backend: Backend | str, device: int = 0) -> DeviceArray:
    """Copy a host or device array to a device, and return it as a C-contiguous `DeviceArray`.

    `backend` and `device` are as for `g.Kernel`.
    """
    context, source = context_for(backend, device), array
    if is_on_device(array):
        refuse_in_capture("to_device of a device array waits")
        source = from_dlpack(array)
    else:
        source = as_array(array, None, "to_device: the array")
    result = allocate_array(context, source.shape, cast_safely(source.dtype, None, ""))
    token = RECORDER.set(None)  # no captured work can have changed host data
    try:
        result.copy_from(source)
    finally:
        RECORDER.reset(token)
    return result


def from_dlpack(array: Any) -> DeviceArray:
    """Return a `DeviceArray` that shares the memory of another library's array, without a copy.

    The array must support DLPack or `__cuda_array_interface__`, or this raises `TypeError`. Later work on the
    result runs after the work that the other library has already queued.
    """
    path = "from_dlpack: the array"
    if isinstance(array, DeviceArray):
        return array
    if is_on_device(array):
        context = context_for(*place_of(array, path))
    elif hasattr(array, "__dlpack__") and host_view(array, path) is not None:
        context = HOST
    else:
        raise TypeError(f"{path} is a {type(array).__name__}, which has no __dlpack__. Use g.to_device")
    with context.driver.current():
        context.pool.collect(may_wait=True)
        context.pool.order_loans(context.default, context.default)
        view = exchange.import_array(Trace(), array, context, path)
    view = replace(view, owner=context.pool.guard(view.owner, view.address, view.nbytes))
    view.owner.users.add(context.default)
    return wrap_view(context, view)


def to_host(value: Any) -> Any:
    """Return a host copy of a device array, or of each in a plain tuple. Anything else stays as it is."""
    if type(value) is tuple:
        return tuple(map(to_host, value))
    return from_dlpack(value).to_host() if is_on_device(value) else value


def pinned_empty(shape: Any, dtype: Any, backend: Backend | str, device: int = 0) -> Array:
    """Return an uninitialised ndarray in page-locked memory.

    A GPU copies such memory faster, and can do so while it computes. `backend` and `device` are as for
    `g.Kernel`. The result is ordinary memory on the CPU, and under a driver that cannot pin memory.
    """
    context, element = context_for(backend, device), dtype_named(dtype)
    extents, driver = _checked_shape(shape, element), context.driver
    size = math.prod(extents) * element.itemsize
    with driver.current():
        address = size and driver.attempt(Command.ALLOCATE_PINNED, size, PORTABLE_MEMORY)
    if not address:
        return np.empty(extents, element)
    memory = (ctypes.c_uint8 * size).from_address(address)
    driver.when_dropped(memory, driver.do, Command.FREE_PINNED, address)
    return np.asarray(memory).view(element).reshape(extents)


def release_memory() -> int:
    """Give every GPU's pooled memory back to its driver, and return the number of bytes released."""
    total = 0
    for context in list(CONTEXTS.values()):
        with suppress(DriverError), context.driver.current():  # a device that has faulted has none to give
            total += context.pool.release()
    return total
