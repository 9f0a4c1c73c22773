"""Element types, and NumPy 2's rule for promoting strong and weak ones."""

import typing
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeAlias

import numpy as np

from gompute_py.core.tags import tagged

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL = np.dtype(np.bool_)
I8, I16, I32, I64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
F16, F32, F64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
C64, C128 = np.dtype("c8"), np.dtype("c16")

# These are NumPy's own. bf16 is not among them, so that only a program that uses it imports ml_dtypes.
ELEMENT_TYPES: tuple[DType, ...] = (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, C64, C128)
_BY_LAYOUT = {(dtype.kind, dtype.itemsize): dtype for dtype in ELEMENT_TYPES}
NUMBER_KINDS = "biufc"
TIME_KINDS = "mM"  # timedelta64 and datetime64, which have a dtype for each unit
NAT = -(2**63)  # the count that stands for "not a time"
_KIND_RANK = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3, "m": 4, "M": 4}
_OPEN_TYPES = np.datetime64, np.timedelta64, np.void, np.record  # Each leaves a unit or the fields open.
_PYTHON_TYPE: dict[str, type] = {"b": bool, "i": int, "f": float, "c": complex}


@cache
def bfloat16() -> DType:
    """Return the dtype of bf16. The first call imports ml_dtypes, which takes longer than NumPy does."""
    fix = 'Run: pip install "ml_dtypes>=0.7"'
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError(f"bf16 needs the package ml_dtypes. {fix}") from error
    # Earlier versions have other rules for promotion and for rounding, which would give other results.
    if tuple(map(int, ml_dtypes.__version__.split(".")[:2])) < (0, 7):
        raise ImportError(f"bf16 needs a newer ml_dtypes than {ml_dtypes.__version__}. {fix}")
    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16_class(value: object) -> bool:
    """Return whether a value is `g.bf16`, with no import of ml_dtypes."""
    # A kernel's snapshot follows `g.Random` and `g.fma` to this code, so it must not name `sys.modules`.
    return isinstance(value, type) and (value.__name__, value.__module__) == ("bfloat16", "ml_dtypes")


def is_bfloat16(dtype: DType) -> bool:
    """Return whether a dtype is bf16, in either byte order. Its kind and its size also fit two raw bytes."""
    return dtype.itemsize == 2 and is_bfloat16_class(dtype.type)


def is_half(dtype: DType) -> bool:
    """Return whether a dtype is f16 or bf16, which are held as their bits and computed in f32."""
    return dtype == F16 or is_bfloat16(dtype)


def dtype_kind(dtype: DType) -> str:
    """Return a dtype's kind, which is "f" for bf16. Its own `kind` is "V", as a record's is."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def element_type(dtype: DType) -> DType | None:
    """Return the supported dtype that holds the same values in native byte order, or None."""
    if is_bfloat16(dtype):
        return bfloat16()
    if dtype.kind in TIME_KINDS:
        return dtype if dtype.isnative else dtype.newbyteorder()
    return _BY_LAYOUT.get((dtype.kind, dtype.itemsize))


def short_name(dtype: DType) -> str:
    """Return the name that a dtype has in this package, such as "f32", or "{x: f32, y: f32}" for a record."""
    if dtype.names is not None:
        return f"{{{', '.join(f'{ascii(name)[1:-1]}: {short_name(dtype[name])}' for name in dtype.names)}}}"
    if dtype.shape:
        return f"{short_name(dtype.base)}{list(dtype.shape)}"
    if is_bfloat16(dtype):
        return "bf16"
    if dtype.kind in "mMV":
        return dtype.name
    return "bool_" if dtype.kind == "b" else f"{dtype.kind}{dtype.itemsize * 8}"


_BY_SHORT_NAME = {short_name(dtype): dtype for dtype in ELEMENT_TYPES}
SUPPORTED_NAMES = ", ".join([*_BY_SHORT_NAME, "bf16", "datetime64", "timedelta64"])


def from_short_name(name: str) -> DType:
    """Return the type of number that has this `short_name`. Raise KeyError if there is none."""
    return bfloat16() if name == "bf16" else _BY_SHORT_NAME[name]


def kind_rank(dtype: DType) -> int:
    """Return a number that orders the kinds: bool, then integer, then float, then complex, then time."""
    return _KIND_RANK[dtype_kind(dtype)]


@cache
def int_range(dtype: DType) -> tuple[int, int]:
    """Return the least and the greatest value of an integer or bool type."""
    if dtype == BOOL:
        return 0, 1
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def fits(value: int, dtype: DType) -> bool:
    low, high = int_range(dtype)
    return low <= value <= high


def parts_of(dtype: DType) -> tuple[DType, int]:
    """Return the dtype and number of a value's registers. A half is its bits, and a complex is two floats."""
    if is_half(dtype):
        return U16, 1
    if dtype.kind in TIME_KINDS:
        return I64, 1
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}"), 2
    return dtype, 1


def part_types(dtypes: Sequence[DType]) -> list[DType]:
    """Return the dtype of each register of these values in turn."""
    return [part for part, count in map(parts_of, dtypes) for _ in range(count)]


@tagged("ScalarType", "dtype", "weak")
@dataclass(frozen=True, slots=True)
class ScalarType:
    """The type of an element. A Python number's type is weak: it adapts to the NumPy type that it meets."""

    dtype: DType
    weak: bool = False

    @property
    def kind(self) -> str:
        return dtype_kind(self.dtype)

    @property
    def is_time(self) -> bool:
        return self.dtype.kind in TIME_KINDS

    @property
    def python_type(self) -> type:
        return _PYTHON_TYPE["i" if self.kind == "u" else self.kind]

    def __str__(self) -> str:
        return self.python_type.__name__ if self.weak else short_name(self.dtype)


WEAK_BOOL, WEAK_INT, WEAK_FLOAT, WEAK_COMPLEX = (ScalarType(d, weak=True) for d in (BOOL, I64, F64, C128))
WEAK_TYPES: dict[type, ScalarType] = {
    t.python_type: t for t in (WEAK_BOOL, WEAK_INT, WEAK_FLOAT, WEAK_COMPLEX)
}


def type_of_number(value: object) -> ScalarType | None:
    """Return the type of a NumPy scalar or a Python number, or None for anything else."""
    if isinstance(value, np.generic):
        dtype = element_type(value.dtype)
        return None if dtype is None else ScalarType(dtype)
    return next((weak for cls, weak in WEAK_TYPES.items() if isinstance(value, cls)), None)


def named_type(name: object) -> ScalarType | None:
    """Return the type that an annotation such as `g.f32`, `np.dtype("f4")` or `float` names, or None."""
    if isinstance(name, type) and name in WEAK_TYPES:
        return WEAK_TYPES[name]
    if isinstance(name, type) and issubclass(name, np.generic):
        concrete = is_bfloat16_class(name) or (name in np.sctypeDict.values() and name not in _OPEN_TYPES)
        return named_type(np.dtype(name)) if concrete else None
    dtype = element_type(name) if isinstance(name, np.dtype) else None
    return None if dtype is None else ScalarType(dtype)


def unaliased(annotation: Any) -> Any:
    """Return what a `type` statement's alias stands for. Newer versions of NumPy make NDArray that way."""
    while alias := getattr(typing.get_origin(annotation) or annotation, "__value__", None):
        annotation = alias[given] if (given := typing.get_args(annotation)) else alias
    return annotation


def is_generic(annotation: Any) -> bool:
    """Return whether an annotation leaves a value's type open, as those written for arrays do."""
    origin = typing.get_origin(annotation) or annotation
    if origin in (typing.Union, UnionType, typing.Literal) or isinstance(annotation, typing.TypeVar):
        return True
    if not isinstance(origin, type) or named_type(origin):
        return origin is Any
    return (
        origin in (Any, object, str, NoneType, np.generic, np.number, np.inexact, np.floating)
        or origin in (np.complexfloating, np.integer, np.signedinteger, np.unsignedinteger, *_OPEN_TYPES)
        or origin.__module__ == "numbers"
        or origin.__name__.startswith("Supports")
        or (hasattr(origin, "__array__") and not issubclass(origin, np.generic))
    )


def spelled_dtype(name: object) -> DType | None:
    """Return the dtype that a type or a string such as "f4" names, or None if it is not supported."""
    if isinstance(name, str) and name == "bfloat16":  # NumPy knows the name only once ml_dtypes is imported.
        return bfloat16()
    try:
        kind = named_type(np.dtype(name) if isinstance(name, str) else name)
    except (TypeError, ValueError, SyntaxError):
        return None
    return None if kind is None else kind.dtype


def common_dtype(types: Sequence[ScalarType]) -> DType:
    """Return NumPy's `result_type`. The weak types go last, where ml_dtypes always treats them as weak."""
    ordered = sorted(types, key=lambda t: t.weak)
    return np.result_type(*(t.python_type() if t.weak else t.dtype for t in ordered))


@cache
def promote(a: ScalarType, b: ScalarType) -> ScalarType:
    """Return the common type of two operands, as NEP 50 defines it. A time may have none with the other."""
    if a.weak and b.weak:
        return max(a, b, key=lambda t: kind_rank(t.dtype))
    dtype = element_type(common_dtype((a, b)))
    assert dtype is not None
    return ScalarType(dtype)


def dtype_named(name: Any) -> DType:
    """Return the dtype that a caller names, or raise TypeError."""
    if (dtype := spelled_dtype(name)) is None:
        raise TypeError(f"{name!r} is not a supported dtype. Use one of: {SUPPORTED_NAMES}")
    return dtype
