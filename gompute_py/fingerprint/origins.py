"""Tells who wrote an object: the user, this library, or a "foreign" package.

The foreign packages are the standard library, NumPy, SciPy, numba and ml_dtypes. Kernels know their functions
by name, and never inline them.
"""

import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

import numpy as np

from gompute_py.core.dtypes import ELEMENT_TYPES, DType
from gompute_py.core.frozen import read_manifest

# Their Python functions are written for arrays or for I/O, and would fail far from the user's line.
_FOREIGN_PACKAGES = frozenset({"numpy", "scipy", "numba", "ml_dtypes"})
_INSTALLED = (sys.base_prefix, sys.prefix, "<frozen")
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C


def _package(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_foreign_module(name: object, file: str) -> bool:
    """Return whether a module is foreign. A user's module may have the name of a standard one."""
    package = _package(name)
    # Their place says nothing: pip's isolated builds keep them outside `sys.prefix`, as `--user` does.
    if package in _FOREIGN_PACKAGES:
        return True
    if package not in sys.stdlib_module_names:
        return False
    manifest = read_manifest()  # a frozen app has all of its modules in one place
    return file.startswith(_INSTALLED) if manifest is None else package not in manifest.shadowing


def is_users(function: object) -> TypeGuard[FunctionType]:
    """Return whether a value is a Python function that is not foreign, which a kernel may inline."""
    if not isinstance(function, FunctionType):
        return False
    file = function.__code__.co_filename
    if file.startswith("<") and not file.startswith("<frozen"):  # `exec` made it, with anyone's globals
        return True
    return not is_foreign_module(function.__globals__.get("__name__"), file)


def is_our_scope(scope: Mapping[str, Any]) -> bool:
    """Return whether these are the globals of one of this library's modules."""
    return _package(scope.get("__name__")) == "gompute_py"


def users_stack_level() -> int:
    """Return the `stacklevel` at which the caller's warning points to the user's own line."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and is_our_scope(frame.f_globals):
        level, frame = level + 1, frame.f_back
    return level


def _scope_of(value: object) -> Mapping[str, Any]:
    """Return the globals of the module that defines a value or its class, which may be empty."""
    if isinstance(value, FunctionType):
        return value.__globals__
    if isinstance(value, ModuleType):
        return vars(value)
    cls = value if isinstance(value, type) else type(value)
    scope = getattr(sys.modules.get(cls.__module__), "__dict__", None) or {"__name__": cls.__module__}
    # A class from `exec` or `make_dataclass` names "builtins" or "types" as its module, but is not in it.
    return scope if cls.__flags__ & _IMMUTABLE_TYPE or scope.get(cls.__name__) is cls else {}


def is_ours(value: object) -> bool:
    """Return whether a value is a function, a module or a class of this library, or an instance of one."""
    return is_our_scope(_scope_of(value))


def is_foreign(value: object) -> bool:
    """Return whether a value comes from a foreign package, and not from a user's module of the same name."""
    if isinstance(value, FunctionType):
        return not is_users(value)
    scope = _scope_of(value)
    return is_foreign_module(scope.get("__name__"), scope.get("__file__") or _INSTALLED[0])


# The attribute in which each kind of wrapper keeps a Python function that gives the same results.
_WRAPPERS = {
    ("numba", "Dispatcher"): "py_func",
    ("numba", "DUFunc"): "__wrapped__",
    ("numpy", "vectorize"): "pyfunc",
    ("functools", "_lru_cache_wrapper"): "__wrapped__",
}


def wrapped_attribute(value: object) -> str | None:
    """Return the attribute that holds the function inside an object such as numba's `njit` gives, or None."""
    for cls in type(value).__mro__:
        if (name := _WRAPPERS.get((_package(cls.__module__), cls.__name__))) and hasattr(value, name):
            # With these options, np.vectorize casts its results or takes whole rows.
            return None if getattr(value, "otypes", None) or getattr(value, "signature", None) else name
    return None


def wrapper_casts(value: Any) -> tuple[DType | None, ...]:
    """Return the dtype of each argument, and then of the result, for a numba function with signatures.

    An entry is None unless all the signatures give it the same type of number.
    """
    rows: list[list[Any]] = []
    if wrapped_attribute(value) == "py_func" and not getattr(value, "_can_compile", True):
        rows = [[str(kind) for kind in (*each.args, each.return_type)] for each in value.nopython_signatures]
    elif wrapped_attribute(value) and getattr(value, "_frozen", False):
        rows = [[np.dtype(code).name for code in loop.replace("->", "")] for loop in value.types]
    known = {dtype.name: dtype for dtype in ELEMENT_TYPES}
    return tuple(
        known.get(first) if {first} >= {*rest} else None for first, *rest in zip(*rows, strict=False)
    )


def is_numpy_ufunc(value: object) -> TypeGuard[np.ufunc]:
    """Return whether a value is one of NumPy's ufuncs, and not another package's of the same name."""
    return isinstance(value, np.ufunc) and vars(np).get(value.__name__) is value


def find_scipy_ufunc(value: object) -> np.ufunc | None:
    """Return the ufunc of `scipy.special` that a value is, or None. Whoever holds one has imported it."""
    if isinstance(value, FunctionType) and value.__module__ == "scipy.special" and is_foreign(value):
        value = getattr(value, "__wrapped__", None)  # SciPy wraps its ufuncs if SCIPY_ARRAY_API is set
    module = sys.modules.get("scipy.special._ufuncs")
    return value if isinstance(value, np.ufunc) and getattr(module, value.__name__, None) is value else None
