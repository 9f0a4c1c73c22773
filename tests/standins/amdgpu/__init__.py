"""Runs a code object's kernels on the host, from the LLVM IR that it carries.

The GPU machine code is never executed. `retarget` rewrites the IR for the host with checks added,
`kernarg` lays arguments out by the image's metadata, and `grid` compiles and runs the result.
"""

from ..errors import Code, Refusal, require
from ..tools import IR_SECTION, read_hsaco
from .grid import HostKernel, compile_kernels
from .kernarg import Layout


def load(image: bytes, arch: str) -> list[HostKernel]:
    """The kernels of a code object, for a device of this arch."""
    try:
        hsaco = read_hsaco(image)
    except ValueError as error:
        raise Refusal(Code.INVALID_IMAGE, str(error)) from None
    require(hsaco.arch == arch, Code.NO_BINARY_FOR_GPU, f"an image for {hsaco.arch} cannot run on {arch}")
    version = hsaco.code_object_version
    require(version == 5, Code.INVALID_IMAGE, f"code object version {version} is not modelled")
    require(not hsaco.undefined_symbols, Code.INVALID_IMAGE, f"undefined symbols {hsaco.undefined_symbols}")
    require(hsaco.ir, Code.INVALID_IMAGE, f"the image has no {IR_SECTION} section to run")
    kernels = hsaco.metadata["amdhsa.kernels"]
    for kernel in kernels:
        symbol = kernel[".symbol"]
        require(symbol in hsaco.defined_symbols, Code.INVALID_IMAGE, f"{symbol} is not exported")
    return compile_kernels(hsaco.ir, [Layout(kernel) for kernel in kernels])
