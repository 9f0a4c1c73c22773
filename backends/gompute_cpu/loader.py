"""Links an object file into this process."""

import itertools
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from llvmlite import binding

from gompute_py.core.errors import DriverError
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.targets import Backend

_numbers = itertools.count()


@cache
def _linker() -> Any:
    # Unlike MCJIT, this linker reports a missing symbol instead of ending the process.
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> Any:
    """A library that maps each export to its address. The code stays loaded while the library is held."""
    library = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in exports:
        library.export_symbol(name)
    for name, address in (imports or {}).items():
        library.import_symbol(name, address)
    with COMPILE_LOCK:
        try:
            return library.link(_linker(), f"gompute.{next(_numbers)}")
        except RuntimeError as error:
            raise DriverError(
                f"the CPU code cannot be loaded: {error}", Backend.CPU, 1, "link failure"
            ) from None
