"""Runs the machine code of an AMDGPU code object on the host.

`image` loads the ELF file, `decode` turns its text into records, `kernarg` lays arguments out by its
metadata, and `grid` hands a launch to the interpreter in native/amdgpu/. An image for an arch that is
not in `isa.ISAS` loads, but a launch of it fails.
"""

import functools
from collections.abc import Callable

from ..errors import Code, Refusal, require
from ..tools import read_hsaco
from .decode import decode
from .grid import Executable, LoadedKernel
from .image import Image
from .isa import ISAS
from .kernarg import Layout


def load(code: bytes, arch: str, needs_alignment: Callable[[], bool]) -> list[LoadedKernel]:
    """Return the kernels of a code object, for a device of this arch."""
    return [LoadedKernel(layout, executable, needs_alignment) for layout, executable in _read(code, arch)]


@functools.lru_cache(64)  # Each new handle loads its code again, and a launch never changes an image.
def _read(code: bytes, arch: str) -> list[tuple[Layout, Executable | None]]:
    try:
        hsaco = read_hsaco(code)
    except ValueError as error:
        raise Refusal(Code.INVALID_IMAGE, str(error)) from None
    require(hsaco.arch == arch, Code.NO_BINARY_FOR_GPU, f"an image for {hsaco.arch} cannot run on {arch}")
    version = hsaco.code_object_version
    require(version == 5, Code.INVALID_IMAGE, f"code object version {version} is not modelled")
    require(not hsaco.undefined_symbols, Code.INVALID_IMAGE, f"undefined symbols {hsaco.undefined_symbols}")
    layouts = {kernel[".symbol"]: Layout(kernel) for kernel in hsaco.metadata["amdhsa.kernels"]}
    for symbol in layouts:
        require(symbol in hsaco.defined_symbols, Code.INVALID_IMAGE, f"{symbol} is not exported")
    if arch not in ISAS:
        return [(layout, None) for layout in layouts.values()]
    isa, image = ISAS[arch], Image(code)
    descriptors = [image.read_descriptor(symbol, isa) for symbol in layouts]
    program = decode(isa, image.text.data.tobytes())
    return [
        (layout, Executable(image, program, descriptor))
        for layout, descriptor in zip(layouts.values(), descriptors, strict=True)
    ]
