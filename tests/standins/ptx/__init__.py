"""A strict PTX interpreter, vectorised over threads with NumPy.

`syntax` parses the text, `decode` turns each instruction into a closure using the meanings in
`integers`, `floats`, `atomics` and `warps`, `flow` arranges those in basic blocks, and `machine` runs them.
"""

import functools
import re

from ..errors import Code, require
from .machine import PtxKernel, link
from .syntax import parse, without_comments

_HEADER = re.compile(r"\s*\.version (\d+)\.(\d+)\s+\.target sm_(\d+)(a?)\s+\.address_size 64\b")


@functools.lru_cache(64)  # Each new handle loads its code again, and a launch never changes a kernel.
def load(text: str, capability: int, newest_version: tuple[int, int]) -> list[PtxKernel]:
    """The kernels of a module, for a device of this capability under a driver that reads this PTX."""
    text = without_comments(text)
    header = _HEADER.match(text)
    require(header, Code.INVALID_IMAGE, "the image does not start as 64-bit PTX does")
    major, minor, target = map(int, header.groups()[:3])
    reason = f"unsupported .version {major}.{minor}; current version is {'.'.join(map(str, newest_version))}"
    require((major, minor) <= newest_version, Code.UNSUPPORTED_PTX_VERSION, reason)
    runs_here = target == capability if header[4] else target <= capability
    require(runs_here, Code.INVALID_PTX, f".target sm_{target}{header[4]} cannot run on sm_{capability}")
    return link(parse(text, header.end()), parameter_limit=32764 if (major, minor) >= (8, 1) else 4352)
