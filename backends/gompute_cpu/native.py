"""Loads the native code that all kernels share, each part once and only when a call needs it."""

import ctypes
import os
import threading
from functools import cache

from gompute_cpu.patterns import Mover
from gompute_cpu.pool import POOL, STATE_BYTES, PoolBuilder
from gompute_py.core.dtypes import DType
from gompute_py.core.interrupts import import_uninterrupted
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.device.context import HOST
from gompute_py.plan.linking import keep_forever, load_runtime

_OBJECTS = {
    "RuntimeError": RuntimeError,
    "forked": "a signal handler forked during this run, so the child has only part of its results. "
    "Run it again, or fork between runs",
}


class ThreadPool:
    """`run_task` and `call_pair` are the addresses of `PoolBuilder`'s functions. The pool is at `address`."""

    def __init__(self) -> None:
        keep_forever(state := ctypes.create_string_buffer(STATE_BYTES + 128))
        self.address = -(-ctypes.addressof(state) // 128) * 128
        self._reset(threading.main_thread().ident)
        # LLVM's optimiser would delay a first result by more than it could save.
        names = "run_task", "call_pair"
        self.run_task, self.call_pair = load_runtime("thread pool", PoolBuilder, names, _OBJECTS, level=0)
        if hasattr(os, "register_at_fork"):
            # A child has none of the workers. It starts its own when it needs them.
            os.register_at_fork(after_in_child=lambda: self._reset(threading.get_ident()))

    def _reset(self, main: int | None) -> None:
        ctypes.memset(self.address, 0, STATE_BYTES)
        ctypes.c_uint64.from_address(self.address + 8 * POOL.fields.index("main")).value = main or 0


_load = cache(ThreadPool)


def thread_pool() -> ThreadPool:
    with COMPILE_LOCK:
        return _load()


@cache
def _load_function(title: str, name: str, module: str, builder: str, *arguments: object) -> int:
    def build(target: object) -> None:
        getattr(import_uninterrupted(f"gompute_cpu.{module}"), builder)(target, *arguments)

    return load_runtime(title, build, [name], {}, level=2)[0]


def load_walker() -> int:
    """Return the address of the walker."""
    with COMPILE_LOCK:
        return _load_function("walker", "walk", "walker", "WalkerBuilder")


def load_mover(mover: Mover) -> int:
    """Return the address of a mover."""
    with COMPILE_LOCK:
        return _load_function(repr(mover), "move", "movers", "add_mover", mover)


def load_cast(source: DType, target: DType) -> int:
    """Return the entry point of the kernel that makes a cast, or swaps bytes."""
    converter = import_uninterrupted("gompute_py.device.converters").load_converter(HOST, source, target)
    return int(converter.entry_points[0])
