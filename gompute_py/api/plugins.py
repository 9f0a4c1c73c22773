"""The registry of the modules above this layer that a spec or a handle hands work to.

Each is named here and imported at its first use, so `import gompute_py` imports no outside library.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from gompute_py.device.metadata import overrides_ufuncs

# The classes that each adapter in `interop` takes, by name. One library's objects may hold a later one's.
ADAPTERS = {
    "xarray": {"DataArray", "Dataset", "Variable", "DataTree"},
    "pandas": {"Series", "DataFrame", "Index", "ExtensionArray"},
    "dask": {"DaskMethodsMixin"},
    "ufunc": set(),  # It takes every other class that has its own `__array_ufunc__`.
}
_SERVICES = {
    "adapt": "gompute_py.interop.request:adapt",
    "pickle": "gompute_py.interop.pickling:reduce_spec",
    "tokenize": "gompute_py.interop.tokens:token_of",
    "inspect": "gompute_py.debug.inspection:describe",
}


@cache
def service(name: str) -> Any:
    module, _, function = _SERVICES[name].partition(":")
    return getattr(import_module(module), function)


def _find_adapter(cls: type) -> str | None:
    for base in cls.__mro__:
        if base.__name__ in ADAPTERS.get(package := str(base.__module__).partition(".")[0], ()):
            return package
    return "ufunc" if overrides_ufuncs(cls) else None


adapter_for: Callable[[type], str | None] = lru_cache(maxsize=256)(_find_adapter)


def try_adapters(
    function: Callable[..., Any], spec: Any, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]
) -> Any:
    """Return an adapter's result for a call, or NotImplemented if no argument needs one.

    `function` is the spec, the handle or the method that was called.
    """
    found = set(map(adapter_for, map(type, (*inputs, *params.values()))))
    if out is not None:  # The other adapters do not write, and so leave `out` to the ordinary checks.
        found |= {"ufunc"} & set(map(adapter_for, map(type, out if isinstance(out, tuple) else (out,))))
    for library in ADAPTERS:
        if library in found:
            return service("adapt")(library, function, spec, inputs, out, params)
    return NotImplemented
