"""Operations on constants, with the result that a backend would give."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gompute_py.core.dtypes import DType, bfloat16
from gompute_py.core.intrinsics import fma
from gompute_py.ir.program import Op


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_FOLDS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: _divide,
    Op.NEG: operator.neg,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.POPCOUNT: lambda a: np.bitwise_count(a.view(f"u{a.itemsize}")),
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.ANY: lambda a: a,
    Op.CONVERT: lambda a: a,
    Op.FROM_HALF: lambda a: a.view(np.float16),
    Op.TO_HALF: lambda a: a.astype(np.float16).view(np.uint16),
    Op.FROM_BFLOAT: lambda a: a.view(bfloat16()),
    Op.TO_BFLOAT: lambda a: a.astype(bfloat16()).view(np.uint16),
    Op.ABS: operator.abs,
    Op.COPYSIGN: np.copysign,
    Op.SQRT: np.sqrt,
    Op.FMA: fma,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.TRUNC: np.trunc,
    Op.RINT: np.rint,
}
FOLDABLE = frozenset({*_FOLDS, Op.BITCAST})


def fold(op: Op, dtype: DType, args: Sequence[Any]) -> Any:
    if op is Op.BITCAST:
        return args[0].view(dtype)
    with np.errstate(all="ignore"):
        return _FOLDS[op](*args).astype(dtype)
