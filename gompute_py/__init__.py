"""Write a scalar Python function once, and run it on the CPU, CUDA and HIP with the same bits on each.

The names in `__all__`, and `bf16`, are the public API. The subpackages are internal.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

import numpy as _np

from gompute_py.api.kernels import AutoKernel, Kernel
from gompute_py.api.specs import BareSpec as _BareSpec
from gompute_py.build.emit import emit_kernels
from gompute_py.build.modules import bundled, require_bundle
from gompute_py.core.dtypes import bfloat16 as _bfloat16
from gompute_py.core.errors import (
    BackendUnavailableError,
    BrokenBuildError,
    BrokenBuildWarning,
    CompileError,
    DriverError,
    GomputeError,
)
from gompute_py.core.grid import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
    barrier,
    block_dim,
    block_idx,
    grid_dim,
    shared_array,
    shuffle_xor,
    thread_idx,
)
from gompute_py.core.intrinsics import fma, rsqrt
from gompute_py.core.tables import Array
from gompute_py.core.targets import Backend
from gompute_py.core.version import VERSION as __version__
from gompute_py.debug.checking import check
from gompute_py.debug.explaining import explain
from gompute_py.device.arrays import DeviceArray, from_dlpack, pinned_empty, release_memory, to_device
from gompute_py.device.graphs import Graph
from gompute_py.device.streams import Event, Stream
from gompute_py.interop import aliases as _aliases
from gompute_py.interop.torch_compile import exclude_from_tracing as _exclude_from_tracing
from gompute_py.mathlib.random.generator import Random
from gompute_py.ops.bincount import bincount
from gompute_py.ops.fuse import fuse
from gompute_py.ops.gather import gather
from gompute_py.ops.grad import grad
from gompute_py.ops.histogram import histogram
from gompute_py.ops.index import index
from gompute_py.ops.map import map
from gompute_py.ops.raw import Launcher as _Launcher
from gompute_py.ops.raw import RawSpec as _RawSpec
from gompute_py.ops.raw import raw
from gompute_py.ops.reductions import all, any, argmax, argmin, max, mean, min, prod, reduce, std, sum, var
from gompute_py.ops.scan import cumsum, scan
from gompute_py.ops.scatter import scatter
from gompute_py.ops.stencil import stencil

# An annotation casts, as in `-> g.f32` with `return 0`. No type can tell a checker so, hence Any.
bool_: _Any = _np.bool_
i8: _Any = _np.int8
i16: _Any = _np.int16
i32: _Any = _np.int32
i64: _Any = _np.int64
u8: _Any = _np.uint8
u16: _Any = _np.uint16
u32: _Any = _np.uint32
u64: _Any = _np.uint64
f16: _Any = _np.float16
f32: _Any = _np.float32
f64: _Any = _np.float64
c64: _Any = _np.complex64
c128: _Any = _np.complex128

if _TYPE_CHECKING:
    bf16: _Any
else:

    def __getattr__(name: str) -> _Any:
        """Give `bf16`. It is not in `__all__`, so that only a program that names it imports ml_dtypes."""
        if name == "bf16":
            return _bfloat16().type
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Array",
    "AutoKernel",
    "Backend",
    "BackendUnavailableError",
    "BrokenBuildError",
    "BrokenBuildWarning",
    "CompileError",
    "DriverError",
    "GomputeError",
    "Kernel",
    "Random",
    "__version__",
    "all",
    "any",
    "bincount",
    "bool_",
    "c64",
    "c128",
    "check",
    "explain",
    "f16",
    "f32",
    "f64",
    "fma",
    "fuse",
    "gather",
    "grad",
    "i8",
    "i16",
    "i32",
    "i64",
    "index",
    "map",
    "max",
    "min",
    "reduce",
    "rsqrt",
    "scatter",
    "sum",
    "u8",
    "u16",
    "u32",
    "u64",
]

# Axes and stencils.
__all__ += ["argmax", "argmin", "cumsum", "histogram", "mean", "prod", "scan", "std", "stencil", "var"]

# Data that stays on a device.
__all__ += [
    "DeviceArray",
    "Event",
    "Graph",
    "Stream",
    "from_dlpack",
    "pinned_empty",
    "release_memory",
    "to_device",
]

# Raw kernels.
__all__ += [
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_exchange",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "barrier",
    "block_dim",
    "block_idx",
    "grid_dim",
    "raw",
    "shared_array",
    "shuffle_xor",
    "thread_idx",
]

# Building ahead of time.
__all__ += ["bundled", "emit_kernels", "require_bundle"]

_aliases.install()
_exclude_from_tracing([*(globals()[name] for name in __all__), _BareSpec, _RawSpec, _Launcher])
