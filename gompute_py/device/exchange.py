"""Arrays of other libraries, through DLPack and `__cuda_array_interface__`, in both directions."""

import ctypes
import operator
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from ctypes import c_int32, c_int64, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

import numpy as np

from gompute_py.core.dtypes import (
    ELEMENT_TYPES,
    I16,
    SUPPORTED_NAMES,
    Array,
    DType,
    bfloat16,
    element_type,
    is_bfloat16,
    parts_of,
)
from gompute_py.core.targets import Backend, backend_info
from gompute_py.device.context import HOST, Context, Place
from gompute_py.device.metadata import may_have_metadata, refuse_unit_or_mask
from gompute_py.device.tensors import is_eager, is_plain_tensor, is_tensor, refuse_pending_math
from gompute_py.device.views import DeviceArrayBase, View, dense_strides
from gompute_py.plan.trace import Trace
from gompute_py.plan.values import (
    Int,
    address_of,
    any_of,
    apply,
    attribute,
    examine,
    peek,
    pin,
    pin_equal,
    read_integer,
    unpack,
    watch,
)

_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
# DLPack's word for a dtype holds its code, its bits and its lanes.
_DTYPES = {_TYPE_CODES[dtype.kind] | 8 * dtype.itemsize << 8 | 1 << 16: dtype for dtype in ELEMENT_TYPES}
_BFLOAT16 = 4 | 16 << 8 | 1 << 16
_VERSION, _READ_ONLY, _COPIED = (1, 0), 1, 2
_PLAIN_NAME, _VERSIONED_NAME = map(ctypes.create_string_buffer, (b"dltensor", b"dltensor_versioned"))
_NO_ORDER = -1  # a consumer's stream, when it will see to the order itself
_MAX_AXES = 64
_MAX_STEP = 1 << 58  # No real stride is this many elements.
# For each package that defines an array's class, the module that has its `from_dlpack`.
_LIBRARIES = {"torch": "torch", "cupy": "cupy", "jax": "jax.numpy", "jaxlib": "jax.numpy"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_uint64), ("device_type", c_int32), ("device", c_int32), ("ndim", c_int32)),
        *(("dtype", c_uint32), ("shape", c_void_p), ("strides", c_void_p), ("offset", c_uint64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32), ("manager", c_void_p), ("deleter", c_void_p)),
        *(("flags", c_uint64), ("tensor", _Tensor)),
    )


_IS_NAMED, _POINTER_IN = (
    ctypes.cast(ctypes.pythonapi[name], c_void_p).value or 0
    for name in ("PyCapsule_IsValid", "PyCapsule_GetPointer")
)


def library_of(value: Any) -> str | None:
    """Return the module that can make arrays of the value's kind, if it is one that we know."""
    packages = (cls.__module__.partition(".")[0] for cls in type(value).__mro__)
    return next((_LIBRARIES[package] for package in packages if package in _LIBRARIES), None)


def to_library(library: str, array: Any) -> Any:
    """Return that library's array on the same memory, where it allows that."""
    if type(peek(array)) is np.ndarray:
        is_bfloat = is_bfloat16(peek(array).dtype)
        if library == "torch":  # Its `from_numpy` takes a third of the time of DLPack.
            torch = sys.modules[library]
            if is_bfloat:
                bits = apply(torch.from_numpy, apply(np.ndarray.view, array, I16))
                return apply(torch.Tensor.view, bits, torch.bfloat16)
            return apply(torch.from_numpy, array)
        if is_bfloat:
            array = apply(_Exporter, array)
    return apply(_from_dlpack_of, library, array)


class _Exporter:
    """Offers an ndarray through DLPack, which NumPy itself does not do for bf16."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(HOST)

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: Any) -> Any:
        return capsule_of(self._array, max_version)


def _from_dlpack_of(library: str, array: Any) -> Any:
    keep_width: AbstractContextManager[Any] = nullcontext()
    if library == "jax.numpy":  # which would otherwise narrow 64-bit types in silence
        jax = sys.modules["jax"]
        keep_width = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)
    with keep_width:
        return sys.modules[library].from_dlpack(array)


@cache
def _gpu_of(device_type: int) -> Backend | None:
    if device_type in backend_info(Backend.CPU).dlpack_devices:
        return None
    return next((each for each in Backend if device_type in backend_info(each).dlpack_devices), None)


def dlpack_place(value: Any) -> Place | None:
    """Return the GPU that a DLPack producer's memory is on, if it is on one."""
    kind, index = value.__dlpack_device__()
    return (backend, int(index)) if (backend := _gpu_of(kind)) else None


def interface_of(value: Any) -> Mapping[str, Any] | None:
    """DLPack is preferred: it names the vendor, and torch's other interface has no stream."""
    if hasattr(value, "__dlpack_device__"):
        return None
    interface: Mapping[str, Any] | None = getattr(value, "__cuda_array_interface__", None)
    return interface


def is_on_device(value: Any) -> bool:
    """Return whether the value is a DeviceArray, or another library's array on a GPU."""
    if isinstance(value, DeviceArrayBase):
        return True
    if is_plain_tensor(value) and value.is_cpu:  # Under `vmap`, its `__dlpack_device__` raises.
        return False
    return (dlpack_place(value) if hasattr(value, "__dlpack_device__") else interface_of(value)) is not None


def import_array(trace: Trace, value: Any, context: Context, path: str, captured: bool = False) -> View:
    """Return a view of another library's array. Later work on the trace's stream follows the producer's."""
    refuse_pending_math(value, path, is_tensor(peek(value)) and is_eager(trace))
    if may_have_metadata(type(peek(value))):
        trace.call(refuse_unit_or_mask, value, path)
    trace.call(context.driver.check_single_runtime)
    try:
        if hasattr(peek(value), "__dlpack_device__"):
            default_stream = backend_info(context.place[0]).default_stream
            export = partial(_export_tensor, context) if is_tensor(peek(value)) else _export_capsule
            capsule = trace.call(export, value, trace.stream, default_stream)
            view = read_capsule(trace, capsule, value, context)
        else:
            view = _read_interface(trace, value, context, captured)
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{path} cannot be read as an array: {error}") from None
    if not view.is_aligned(part := parts_of(view.dtype)[0].itemsize):
        raise ValueError(f"{path} is not aligned to {part} bytes, which a GPU needs. Pass a copy of it")
    return view


def _export_capsule(value: Any, stream: int | None, default_stream: int | None) -> Any:
    if isinstance(value, np.ndarray) and is_bfloat16(value.dtype):
        return capsule_of(value, _VERSION)
    try:
        return value.__dlpack__(stream=stream or default_stream, max_version=_VERSION)
    except TypeError:
        return value.__dlpack__(stream=stream or default_stream)


def _export_tensor(context: Context, tensor: Any, stream: int | None, default_stream: int | None) -> Any:
    """torch exports only from its own current device, which need not be the driver's."""
    gpus, index = sys.modules["torch"].cuda, context.place[1]
    if context.is_host or gpus.current_device() == index:
        return _export_capsule(tensor, stream, default_stream)
    # As torch goes back to its own device it may make that the driver's, which `current` then undoes.
    with context.driver.current(), gpus.device(index):
        return _export_capsule(tensor, stream, default_stream)


def _open_capsule(trace: Trace, capsule: Any) -> tuple[Int, Int]:
    """Return the address of a capsule's tensor, and its flags."""
    for name in (_PLAIN_NAME, _VERSIONED_NAME):
        if trace.query(_IS_NAMED, *(arguments := (address_of(capsule), ctypes.addressof(name)))):
            start = trace.call_c(_POINTER_IN, *arguments)
            if name is _PLAIN_NAME:
                return start, 0
            if (major := trace.load(start, 4)) != _VERSION[0]:
                raise BufferError(f"it uses DLPack {major}, and only {_VERSION[0]} is supported")
            return start + _Versioned.tensor.offset, trace.load(start + _Versioned.flags.offset)
    raise BufferError("its __dlpack__ gave no DLPack capsule")


def read_capsule(trace: Trace, capsule: Any, value: Any, context: Context) -> View:
    """Return a view of the tensor in a capsule that `value` has given."""
    tensor, flags = _open_capsule(trace, capsule)

    def field(name: str) -> Int:
        return trace.load(tensor + getattr(_Tensor, name).offset, getattr(_Tensor, name).size)

    gpu = _gpu_of(int(field("device_type")))
    if not context.is_host and (gpu, int(field("device"))) != context.place:
        raise BufferError("its capsule is not for the device that it names")
    word = int(field("dtype"))
    if (dtype := bfloat16() if word == _BFLOAT16 else _DTYPES.get(word)) is None:
        shown = getattr(peek(value), "dtype", f"DLPack's type {word & 0xFF} of {word >> 8 & 0xFF} bits")
        raise BufferError(f"it has dtype {shown}, and must have one of: {SUPPORTED_NAMES}")
    rank, shape_at, strides_at = int(field("ndim")), field("shape"), field("strides")
    shape = [trace.load(shape_at + 8 * axis) for axis in range(rank)]
    steps = [trace.load(strides_at + 8 * axis) for axis in range(rank if strides_at else 0)]
    # CuPy divides a negative stride as if it were unsigned, which a product in 64 bits undoes.
    strides = [c_int64(int(s) * dtype.itemsize).value if s > _MAX_STEP else s * dtype.itemsize for s in steps]
    # JAX's arrays must never change, and its capsules have no flag to say so.
    writable = library_of(peek(value)) != "jax.numpy" and (flags & (_READ_ONLY | _COPIED)) == 0
    # A capsule that nobody has renamed still owns its tensor, and calls the deleter when it is dropped.
    return _checked_view(capsule, field("data") + field("offset"), shape, strides, dtype, writable)


def import_host_bfloat16(value: Any) -> Array | None:
    """Return an ndarray on a DLPack producer's host memory if that holds bf16, which NumPy cannot import."""
    with suppress(AttributeError, BufferError, RuntimeError, TypeError):
        refuse_pending_math(value, "it")
        view = read_capsule(Trace(), _export_capsule(value, None, None), value, HOST)
        return np.asarray(view.array()) if is_bfloat16(view.dtype) else None
    return None


def _read_interface(trace: Trace, value: Any, context: Context, captured: bool) -> View:
    interface = attribute(value, "__cuda_array_interface__")
    data, typestr, shape = (apply(operator.getitem, interface, key) for key in ("data", "typestr", "shape"))
    mask, stream, strides = (
        trace.call(attribute(interface, "get"), key) for key in ("mask", "stream", "strides")
    )
    if pin(mask) is not None:
        raise BufferError("it has a mask, which would be lost. Fill it first")
    dtype = np.dtype(pin_equal(typestr))
    if element_type(dtype) is None or not dtype.isnative:
        raise BufferError(f"it has dtype {dtype}, and must have one of: {SUPPORTED_NAMES}")
    if (stream := pin_equal(stream)) == 0 and backend_info(context.place[0]).default_stream:
        raise BufferError("its stream is 0, which __cuda_array_interface__ forbids")
    address, read_only = unpack(data)
    shape, strides = (
        [*map(read_integer, unpack(items))] if examine(items) is not None else []
        for items in (shape, strides)
    )
    view = _checked_view(
        value,
        0 if examine(address) is None else read_integer(address),
        shape,
        strides,
        dtype,
        not pin(read_only),
    )
    context.driver.guard_owner(trace, view.address)
    # numba names no stream for an array whose work is on the default one, and nor does version 2.
    if (stream is not None or not captured) and trace.stream != (
        earlier := context.foreign_queue(stream or 0).handle
    ):
        trace.call(context.follow, trace.stream, earlier)
    return view


def _checked_view(owner: Any, address: Int, shape: Any, strides: Any, dtype: DType, writable: Int) -> View:
    shape = tuple(map(watch, shape))
    strides = tuple(map(watch, strides)) or dense_strides(shape, dtype.itemsize)
    if not len(strides) == len(shape) <= _MAX_AXES or any_of(extent < 0 for extent in shape):
        raise BufferError(f"it has shape {shape} and strides {strides}")
    view = View(address, shape, strides, element_type(dtype) or dtype, writable, owner)
    if (address == 0) & (view.size > 0):
        raise BufferError("its address is null")
    return view


def export_array(
    view: View, context: Context, stream: int | None, max_version: tuple[int, int] | None
) -> Any:
    """Return a DLPack capsule. The consumer's stream comes after all earlier work on the array."""
    context.driver.check_single_runtime()
    if stream is not None and (type(stream) is not int or stream < _NO_ORDER):
        raise TypeError(f"stream must be None, -1 or a stream's handle, not {stream!r}")
    if any(stride < 0 for stride in view.strides):  # torch aborts the process on such a capsule
        raise BufferError("a reversed DeviceArray cannot be shared through DLPack. Share its .copy()")
    if stream != _NO_ORDER and not context.is_host:
        with context.driver.current():
            context.order([view.owner], context.default)
            context.follow(context.foreign_queue(stream or 0).handle, 0)
    view.owner.block.exported = bool(view.owner.block.size)
    tensor = _tensor_in(capsule := capsule_of(view.array(), max_version))
    tensor.device_type, tensor.device = dlpack_device(context)
    if not view.size and not context.is_host:
        tensor.data = view.address
    return capsule


def capsule_of(array: Array, max_version: tuple[int, int] | None) -> Any:
    """Return a DLPack capsule of an ndarray."""
    bits = array.view(I16) if is_bfloat16(array.dtype) and array.dtype.isnative else array
    # NumPy's capsule has a deleter in C, which is safe in any thread and at exit, as one in Python is not.
    try:
        capsule = bits.__dlpack__(max_version=max_version)
    except TypeError:  # NumPy 2.0
        capsule = bits.__dlpack__()
    if bits is not array:
        _tensor_in(capsule).dtype = _BFLOAT16
    return capsule


def _tensor_in(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_open_capsule(Trace(), capsule)[0])


def dlpack_device(context: Context) -> tuple[int, int]:
    return backend_info(context.place[0]).dlpack_devices[0], context.place[1]
