"""Finds the compiler's own version of each function that a kernel may call."""

import operator
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from gompute_py.core import intrinsics
from gompute_py.core.dtypes import bfloat16, is_bfloat16_class
from gompute_py.core.tables import claim, store
from gompute_py.fingerprint.origins import find_scipy_ufunc, is_numpy_ufunc
from gompute_py.frontend import raw, tables, times, ufuncs
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import truth
from gompute_py.frontend.constructs import arrays, creation, dicts, exceptions, instances, lists
from gompute_py.frontend.library_calls import (
    numbers,
    numpy_math,
    numpy_sequences,
    python_builtins,
    python_math,
    random_numbers,
    special,
)
from gompute_py.frontend.objects import Builtin, item_at
from gompute_py.frontend.operators import OPERATORS, operate
from gompute_py.frontend.values import Value, number_type, strong
from gompute_py.ir.math_functions import Math, signatures
from gompute_py.ir.program import Op, Update
from gompute_py.mathlib import catalog, formats

Handler = Callable[..., Value]

_CONSTRUCTS = arrays.HANDLERS | creation.HANDLERS | dicts.HANDLERS | exceptions.HANDLERS | lists.HANDLERS
_CONSTRUCTS |= instances.HANDLERS


def _rarely(b: Builder, condition: Value, /) -> Value:
    b.rare.add(truth(b, condition))
    return condition


def _in_any_lane(b: Builder, condition: Value, /) -> Value:
    return strong(b.op(Op.ANY, truth(b, condition)))


def _lookup(b: Builder, table: Value, index: Value, /) -> Value:
    size = len(table.items)
    assert size.bit_count() == 1
    return item_at(b, table.items, b.op(Op.AND, index.node, size - 1))


def _ufunc(ufunc: np.ufunc, b: Builder, *xs: Value) -> Value:
    return ufuncs.apply(b, ufunc, *xs)


def _with_arity(count: int, handler: Handler) -> Handler:
    """Wrap a handler in a signature that a call with the wrong number of arguments fails to bind to."""
    fixed: list[Handler] = [
        lambda b, x, /: handler(b, x),
        lambda b, x, y, /: handler(b, x, y),
        lambda b, x, y, z, /: handler(b, x, y, z),
    ]
    return fixed[count - 1]


def _handlers() -> dict[Any, Handler]:
    table: dict[Any, Handler] = {
        intrinsics.fma: _with_arity(3, partial(numbers.float_function, "g.fma", ufuncs.native(Op.FMA))),
        formats.in_any_lane: _in_any_lane,
        formats.lookup: _lookup,
        formats.operation: lambda b, name, x, /: b.math(Math[name], x.node),
        formats.rarely: _rarely,
        formats.sloped_as: lambda b, value, model, /: b.sloped_as(value, lambda: model),
        store: partial(tables.update, Update.STORE),
        claim: partial(tables.update, Update.MAX),
    }
    table |= python_builtins.HANDLERS | numbers.HANDLERS
    table |= raw.HANDLERS | _CONSTRUCTS
    table |= numpy_math.HANDLERS | numpy_sequences.HANDLERS | python_math.HANDLERS | special.HANDLERS
    table |= random_numbers.HANDLERS | times.HANDLERS
    table |= {u: _with_arity(u.nin, partial(_ufunc, u)) for u in ufuncs.SUPPORTED}
    for function in OPERATORS:
        unary = function in (operator.neg, operator.pos, operator.invert, operator.not_, abs)
        table[function] = _with_arity(1 if unary else 2, lambda b, *xs, f=function: operate(b, f, *xs))
    for function, source in catalog.MATH_FUNCTIONS.items():
        loop = source if isinstance(source, np.ufunc) else ufuncs.from_library(source)
        count = source.nin if isinstance(source, np.ufunc) else len(signatures(source)[0][0])
        table[function] = _with_arity(count, partial(numbers.float_function, name_of(function), loop))
    return table


def name_of(function: Any) -> str:
    if not hasattr(function, "__name__"):
        return f"calling a {type(function).__name__}"
    name = function.__name__
    if find_scipy_ufunc(function):
        return f"scipy.special.{name}"
    if isinstance(function, np.ufunc):
        return f"np.{name}" if is_numpy_ufunc(function) else f"the ufunc '{name}'"
    if not isinstance(owner := getattr(function, "__self__", None), ModuleType | type | None):
        return f"{type(owner).__name__}.{name}"
    module = getattr(function, "__module__", None) or "builtins"
    if module.startswith(("numpy.random", "numpy.linalg", "numpy.fft", "numpy.ma.")):
        return f"np.{module.split('.')[1]}.{name}"
    prefix = {"builtins": "", "numpy": "np.", "gompute_py": "g."}.get(module.partition(".")[0], f"{module}.")
    return f"{prefix}{name}"


def _takes_containers(function: Any) -> bool:
    return (
        function in _CONSTRUCTS or function in OPERATORS or getattr(function, "__module__", "") == "builtins"
    )


# By id, because a kernel may call an object that cannot be hashed.
BUILTINS = {
    id(function): Builtin(name_of(function), handler, _takes_containers(function))
    for function, handler in _handlers().items()
}


def find_builtin(function: Any) -> Builtin | None:
    """Return the compiler's own version of a function, if it has one."""
    if isinstance(function, Builtin):
        return function
    if (ufunc := find_scipy_ufunc(function)) and ufunc.__name__ in special.SCIPY_NAMES:
        return Builtin(name_of(ufunc), _with_arity(ufunc.nin, partial(special.apply_scipy, ufunc)))
    if is_bfloat16_class(function):
        return Builtin("g.bf16", partial(numbers.numpy_cast, bfloat16()))
    return BUILTINS.get(id(function))


def is_elementwise(function: Value) -> bool:
    """Return whether a function of NumPy's takes an array one item at a time."""
    is_cast = isinstance(function, type) and issubclass(function, np.generic)
    return (
        is_cast or isinstance(function, np.ufunc) or any(function is f for f in (np.where, np.clip, np.round))
    )


def python_errors(function: Value, args: tuple[Value, ...]) -> tuple[type[Exception], ...]:
    """Return what a function may raise in Python for these operands, where in a kernel it gives a number."""
    if function is int or function is round:
        may_raise = any(kind.kind == "f" for kind in map(number_type, args) if kind)
    else:
        is_test = getattr(function, "__name__", "").startswith(("is", "fabs", "copysign"))
        may_raise = getattr(function, "__module__", "") in ("math", "cmath") and not is_test
    return (ValueError, OverflowError, ZeroDivisionError) if may_raise else ()
