"""The registry of the modules above this layer that a spec or a handle hands work to.

Each is named here and imported at its first use, so `import gompute_py` imports no outside library.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from gompute_py.core.recipes import as_tuple
from gompute_py.device.metadata import overrides_ufuncs

# The package and the classes that each adapter in `interop` takes. One's objects may hold a later one's.
ADAPTERS = {
    "polars": ("polars", {"Expr", "Series"}),
    "dask_frames": ("dask", {"FrameBase"}),
    "xarray": ("xarray", {"DataArray", "Dataset", "Variable", "DataTree"}),
    "pandas": ("pandas", {"Series", "DataFrame", "Index", "ExtensionArray"}),
    "dask": ("dask", {"DaskMethodsMixin"}),
    "ma": ("numpy", {"MaskedArray"}),
    "ufunc": ("", set()),  # It takes every other class that has its own `__array_ufunc__`.
    "autodiff.torch": ("torch", {"Tensor"}),
    "autodiff.jax": ("jax", {"ArrayImpl", "Tracer"}),
}
FRAMEWORKS = "autodiff.torch", "autodiff.jax"  # These two leave a plain array to the ordinary checks.
_BY_CLASS = {(package, cls): name for name, (package, classes) in ADAPTERS.items() for cls in classes}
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
        package = str(base.__module__).partition(".")[0]
        if name := _BY_CLASS.get((package.replace("jaxlib", "jax"), base.__name__)):
            return name
    return "ufunc" if overrides_ufuncs(cls) else None


adapter_for: Callable[[type], str | None] = lru_cache(maxsize=256)(_find_adapter)


class _Unwrapped(Exception):
    """It carries the arguments with which an adapter has called the kernel."""


def unwrap_arguments(
    spec: Any, inputs: tuple[Any, ...], params: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a call's arguments as the kernel would get them: aligned, and without labels or masks."""

    def stop(*arrays: Any, out: Any, **keywords: Any) -> None:
        raise _Unwrapped(arrays, keywords)

    # A call that has an `out` takes the labelled objects whole.
    is_labelled = {"xarray", "pandas"} & set(map(adapter_for, map(type, (*inputs, *params.values()))))
    try:
        try_adapters(stop, spec, inputs, () if is_labelled else None, params)
    except _Unwrapped as call:
        return call.args[0], call.args[1]
    return inputs, params


def try_adapters(
    function: Callable[..., Any], spec: Any, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]
) -> Any:
    """Return an adapter's result for a call, or NotImplemented if no argument needs one.

    `function` is the spec, the handle or the method that was called.
    """
    found = set(map(adapter_for, map(type, (*inputs, *params.values()))))
    if out is not None:  # The other adapters do not write, and so leave `out` to the ordinary checks.
        found |= {"ma", "ufunc", "autodiff.torch"} & set(map(adapter_for, map(type, as_tuple(out))))
    for library in filter(found.__contains__, ADAPTERS):
        if (result := service("adapt")(library, function, spec, inputs, out, params)) is not NotImplemented:
            return result
    return NotImplemented
