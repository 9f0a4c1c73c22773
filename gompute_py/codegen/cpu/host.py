"""The processors that CPU code is compiled for, as LLVM sees them."""

from functools import cache

from llvmlite import binding

from gompute_py.codegen.machine import Machine, uses_llvm
from gompute_py.core.host import AARCH64, X86_64, processor_family

# The triples are Linux's on every system, and `plan.linking` loads the code.
_TRIPLES = {X86_64: "x86_64-unknown-linux-gnu", AARCH64: "aarch64-unknown-linux-gnu"}
# macOS may overwrite x18 at any time. SVE is off because our vectors have NEON's width, and because a
# processor's name can imply it where a virtual machine withholds it.
_FEATURES = {X86_64: (), AARCH64: ("+neon", "+reserve-x18", "-sve", "-sme")}


def make_machine(family: str, cpu: str, features: str = "") -> Machine:
    """Return the machine for one of LLVM's processors in a family, with any features that it adds."""
    return Machine(_TRIPLES[family], cpu, ",".join(filter(None, (features, *_FEATURES[family]))))


@cache
@uses_llvm
def native_machine() -> Machine:
    """Return the machine for this very processor."""
    family = processor_family()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on macOS, where the processor's name implies them.
        features = ""
    return make_machine(family, binding.get_host_cpu_name(), features)


def native_register_bits() -> int:
    """Return the width of this processor's vector registers. Any but the least comes with f16 conversions."""
    features = native_machine().features.split(",")
    return 512 if "+avx512bw" in features else 256 if "+avx" in features and "+f16c" in features else 128
