"""Finds the special methods by which a user's class departs from the built-in class that it extends."""

from enum import Enum
from typing import Any

import numpy as np

from gompute_py.core.dtypes import type_of_number

_ARITHMETIC = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
_OTHERS = "eq ne lt le gt ge neg pos abs invert"
_CONVERSIONS = "bool int index float complex round floor ceil trunc getattribute"
_NUMPY_HOOKS = "array array_ufunc array_function"

OPERATOR_METHODS = frozenset(
    {f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r", "i")}
    | {f"__{name}__" for name in _OTHERS.split()}
)
# Every use of a number other than an operator goes through one of these.
CONVERSION_METHODS = frozenset(
    {f"__{name}__" for name in f"{_CONVERSIONS} {_NUMPY_HOOKS}".split()}
    | {"real", "imag", "conjugate", "is_integer", "bit_count", "item", "astype", "view", "clip"}
)
NUMBER_METHODS = OPERATOR_METHODS | CONVERSION_METHODS
_HEAP_TYPE = 1 << 9  # the flag of a class that a `class` statement made


def number_in(value: object) -> Any:
    """Return the plain number inside a number of any class or a 0-d array, or None for anything else."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = np.ndarray.view(value, np.ndarray)[()]
    if isinstance(value, np.generic):
        return np.generic.__array__(value)[()] if type_of_number(value) else None
    if isinstance(value, bool):
        return value
    return next(
        (vars(cls)["__pos__"](value) for cls in (int, float, complex) if isinstance(value, cls)), None
    )


def overridden_names(cls: type, names: frozenset[str]) -> frozenset[str]:
    """Return those of `names` that the class or one of its bases defines, if that is written in Python."""
    own = (base for base in cls.__mro__ if not _is_standard(base))
    return frozenset(name for base in own for name in vars(base) if name in names)


def changes_arithmetic(value: object) -> bool:
    """Return whether a number's class gives it other results than the plain number has."""
    return bool(overridden_names(type(value), NUMBER_METHODS))


def check_plain_arithmetic(value: object, path: str) -> None:
    """Raise TypeError for an argument that is a number with arithmetic of its own."""
    if type_of_number(value) and not isinstance(value, Enum) and changes_arithmetic(value):
        raise TypeError(
            f"{path} is a {type(value).__name__}, whose own arithmetic a kernel would ignore. "
            "Pass a plain number"
        )


def _is_standard(cls: type) -> bool:
    is_native = cls.__module__ == "builtins" and not cls.__flags__ & _HEAP_TYPE
    return is_native or cls.__module__.partition(".")[0] in ("numpy", "ml_dtypes", "enum")
