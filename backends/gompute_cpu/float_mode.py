"""A thread's floating-point mode, in which another library may have changed subnormals or rounding."""

from collections.abc import Iterator
from contextlib import contextmanager

from gompute_py.codegen.emit import INT32, INT64, VOID, Code, Word

_DEFAULT_MXCSR = 0x1F80
_MXCSR_EVENTS = 0x3F  # These bits only record what has happened.


def read_mode(code: Code) -> Word:
    if not code.is_x86:
        return code.call("llvm.aarch64.get.fpcr")
    code.call("llvm.x86.sse.stmxcsr", slot := code.stack(INT32), result=VOID)
    return slot.load(INT32)


def write_mode(code: Code, mode: Word) -> None:
    if code.is_x86:
        (slot := code.stack(INT32)).store(mode)
        code.call("llvm.x86.sse.ldmxcsr", slot, result=VOID)
    else:
        code.call("llvm.aarch64.set.fpcr", mode, result=VOID)


@contextmanager
def ieee_mode(code: Code) -> Iterator[None]:
    """Emit code that runs in IEEE 754's default mode, and then puts the thread's own mode back."""
    saved, default = read_mode(code), code.word(INT32(_DEFAULT_MXCSR) if code.is_x86 else INT64(0))
    changed = (saved & ~_MXCSR_EVENTS if code.is_x86 else saved).differs(default)
    with code.when(changed):
        write_mode(code, default)
    yield
    with code.when(changed):
        write_mode(code, saved)
