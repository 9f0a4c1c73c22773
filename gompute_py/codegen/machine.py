"""LLVM itself: a target machine that optimises a module and emits code for it."""

from dataclasses import dataclass
from functools import cache

from llvmlite import binding, ir

from gompute_py.codegen.guard import check_module
from gompute_py.codegen.workarounds import with_exact_selects
from gompute_py.core.locks import COMPILE_LOCK, hold_over_fork

# llvmlite's own lock, which the garbage collector may take in any thread, to free loaded code.
hold_over_fork(binding.ffi.lib._lock._lock)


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
        module.triple = self.triple
        with COMPILE_LOCK:
            module.data_layout = str(_target_machine(self).target_data)
        return module

    def optimise(self, module: ir.Module, kernel: str | None, level: int = 3) -> str:
        """The optimised IR. That of a kernel, which is named for messages, has passed the guard."""
        with COMPILE_LOCK, binding.create_context() as context, _parsed(str(module), context) as parsed:
            options = binding.create_pipeline_tuning_options(speed_level=level)
            # The IR already has the vectors that it should have.
            options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
            options.loop_unrolling = True
            with binding.create_pass_builder(_target_machine(self), options) as passes:
                passes.getModulePassManager().run(parsed, passes)
            text = str(parsed)
            if kernel is not None:
                check_module(parsed, text, kernel)
            return text if self.is_x86 else with_exact_selects(text)

    def object_code(self, text: str) -> bytes:
        with COMPILE_LOCK, binding.create_context() as context, _parsed(text, context) as parsed:
            return bytes(_target_machine(self).emit_object(parsed))

    def assembly(self, text: str) -> str:
        with COMPILE_LOCK, binding.create_context() as context, _parsed(text, context) as parsed:
            return str(_target_machine(self).emit_assembly(parsed))


def _parsed(text: str, context: binding.ContextRef) -> binding.ModuleRef:
    module = binding.parse_assembly(text, context)
    module.verify()
    return module


@cache
def _target_machine(machine: Machine) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=3, reloc="pic", codemodel="small")
