"""Translates each function of the math library into a program, once for each set of operand types."""

import builtins
from functools import cache
from types import FunctionType
from typing import Any, Self

from gompute_py.core.dtypes import DType
from gompute_py.core.spec import Spec
from gompute_py.fingerprint.captures import find_user_method
from gompute_py.fingerprint.contents import copy_contents, run_import
from gompute_py.frontend.interpreter import Interpreter
from gompute_py.frontend.programs.passes import close_program, interpret
from gompute_py.frontend.values import Value
from gompute_py.ir.math_functions import Math, Slopes
from gompute_py.ir.program import Op, Program
from gompute_py.mathlib.catalog import DEFINITIONS
from gompute_py.mathlib.slopes import SLOPES


class _LiveEnvironment:
    """Reads values as they are now, and records nothing.

    The library's programs are shared by all kernels. If their reads were recorded, a kernel's fingerprint
    would depend on which kernels were compiled before it.
    """

    def of_inner(self, spec: Spec) -> Self:
        return self

    def global_value(self, function: FunctionType, name: str) -> Any:
        scope = function.__globals__
        return scope[name] if name in scope else vars(builtins)[name]

    def closure_value(self, function: FunctionType, name: str) -> Any:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        return cells[name].cell_contents

    def attribute(self, owner: object, name: str) -> Any:
        return getattr(owner, name)

    def contents(self, owner: object) -> Any:
        return copy_contents(owner)

    def imported(self, function: FunctionType, statement: str) -> Any:
        return run_import(function, statement)

    def user_method(self, cls: type, name: str) -> FunctionType | None:
        return find_user_method(cls, name)

    def is_altered(self, function: FunctionType, defaults: bool) -> bool:
        return False

    def is_replaced(self, cls: type, name: str) -> bool:
        return False


@cache
def library_program(function: Math | Slopes, dtypes: tuple[DType, ...]) -> Program:
    """Return the typed program of a math function or of its slopes. Callers copy it, and never change it."""
    code = SLOPES[function] if isinstance(function, Slopes) else DEFINITIONS[function]

    def build(b: Interpreter) -> Value:
        return b.call(code, *(b.leaf(Op.INPUT, k, dtype) for k, dtype in enumerate(dtypes)))

    b, result = interpret(_LiveEnvironment(), library_program, build)
    return close_program(b, function.name.lower(), dtypes, result)
