"""LLVM itself: a target machine that optimises a module and emits code for it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, wraps
from typing import ParamSpec, TypeVar

from llvmlite import binding, ir

from gompute_py.codegen.guard import check_module
from gompute_py.codegen.workarounds import with_exact_selects, with_prologues_at_entry
from gompute_py.core.interrupts import run_uninterrupted
from gompute_py.core.locks import COMPILE_LOCK, hold_over_fork

P = ParamSpec("P")
T = TypeVar("T")

# llvmlite's own lock, which the garbage collector may take in any thread, to free one of its objects.
_LLVMLITE_LOCK = binding.ffi.lib._lock._lock  # noqa: SLF001 (llvmlite has no public name for it)
hold_over_fork(_LLVMLITE_LOCK)

LLVM_VERSION: int = binding.llvm_version_info[0]  # 20 in llvmlite 0.46 and 0.47, and 22 from 0.48

# Marks a function that is written as it should run. The optimiser would spend most of its time on these.
GLUE = "optsize"
_OPTNONE = re.compile(r"^(attributes #.*) optnone\b", re.MULTILINE)


def uses_llvm(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function that calls LLVM hold the compile lock, and keep Ctrl-C from cutting it short.

    The function may run in another thread, so it must not call another that has this decorator.
    """

    @wraps(function)
    def wrapper(*args: P.args, **keywords: P.kwargs) -> T:
        with COMPILE_LOCK:
            # Ctrl-C in a finaliser or in numba can leave this thread holding llvmlite's lock for good.
            with suppress(RuntimeError):
                while True:
                    _LLVMLITE_LOCK.release()
            return run_uninterrupted(lambda: function(*args, **keywords))

    return wrapper


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str = ""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def new_module(self) -> ir.Module:
        module = ir.Module("gompute", context=ir.Context())
        module.triple, module.data_layout = self.triple, _data_layout(self)
        return module

    @uses_llvm
    def optimise(self, module: ir.Module, kernel: str) -> str:
        """Return the optimised IR, which has passed the guard. `kernel` is the name for messages."""
        with _parse(str(module)) as parsed:
            if glue := [f.name for f in module.functions if GLUE in f.attributes]:
                _tidy(parsed, _target_machine(self))
            for name in glue if LLVM_VERSION > 20 else ():  # Earlier, llvmlite marks the result instead.
                parsed.get_function(name).add_function_attribute("optnone")
            options = binding.create_pipeline_tuning_options(speed_level=3)
            # The IR already has the vectors that it should have.
            options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
            options.loop_unrolling = True
            with binding.create_pass_builder(_target_machine(self), options) as builder:
                _run_and_free(builder.getModulePassManager(), parsed, builder)
            text = _OPTNONE.sub(r"\1", str(parsed))
            check_module(parsed, text, kernel)
            return with_prologues_at_entry(text) if self.is_x86 else with_exact_selects(text)

    @uses_llvm
    def object_code(self, text: str) -> bytes:
        with _parse(text) as parsed:
            return bytes(_target_machine(self).emit_object(parsed))

    @uses_llvm
    def quick_object_code(self, module: ir.Module, level: int) -> bytes:
        """Compile code that has no hot loop, and so would gain less from the optimiser than the wait costs.

        `level` is the code generator's. At 0 it takes a tenth of the time that it does at 1.
        """
        with _parse(with_prologues_at_entry(str(module))) as parsed:
            machine = _target_machine(self, level)
            _tidy(parsed, machine)
            return bytes(machine.emit_object(parsed))

    @uses_llvm
    def assembly(self, text: str) -> str:
        with _parse(text) as parsed:
            return str(_target_machine(self).emit_assembly(parsed))


def _tidy(module: binding.ModuleRef, machine: binding.TargetMachine) -> None:
    """Turn variables into registers, and drop empty blocks."""
    with binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()) as builder:
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        _run_and_free(passes, module, builder)


def _run_and_free(
    passes: binding.ModulePassManager, module: binding.ModuleRef, builder: binding.PassBuilder
) -> None:
    """Run a pass manager once. Its own `close` frees nothing, because it inherits an empty `_dispose`."""
    passes.run(module, builder)
    binding.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()


@contextmanager
def _parse(text: str) -> Iterator[binding.ModuleRef]:
    """Parse and verify a module, in a context of its own that outlives it."""
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.verify()
        yield module


@cache
@uses_llvm
def _data_layout(machine: Machine) -> str:
    return str(_target_machine(machine).target_data)


@cache
def _target_machine(machine: Machine, level: int = 3) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(machine.triple)
    return target.create_target_machine(
        machine.cpu, machine.features, opt=level, reloc="pic", codemodel="small"
    )
