"""Refuses an array that means more than its numbers, since a kernel sees only those.

Such an array has a unit, a zone, a mask or nulls, or is a table whose columns no single dtype holds exactly.
"""

from array import array as PackedArray
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gompute_py.core.dtypes import SUPPORTED_NAMES, TIME_KINDS, Array, dtype_kind, element_type
from gompute_py.device.tensors import refuse_pending_math

_FLAT = (str, bytes, bytearray, memoryview, range, PackedArray)
_NO_UNIT = ("", "dimensionless")
# We read these packages' arrays ourselves, although they have an `__array_ufunc__`.
_KNOWN_PACKAGES = ("cupy.", "dask.", "pandas.", "polars.series.", "xarray.")


@dataclass(frozen=True, eq=False)
class Ufunc:
    """A function as another library's `__array_ufunc__` expects to get it."""

    function: Callable[..., Any]
    name: str
    nin: int
    nout: int
    signature = identity = None

    @property
    def nargs(self) -> int:
        return self.nin + self.nout

    @property
    def __name__(self) -> str:
        """The prefix matters: Pint goes by the name alone, and would run NumPy's `add` for a user's."""
        return f"gompute:{self.name}"

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.function(*inputs, **options)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


def _package_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def overrides_ufuncs(cls: type) -> bool:
    """Return whether a class has its own `__array_ufunc__`, and is not from a library that we know."""
    method = getattr(cls, "__array_ufunc__", None)
    if method is None or method is np.ndarray.__array_ufunc__:
        return False
    return not any(f"{base.__module__}.".startswith(_KNOWN_PACKAGES) for base in cls.__mro__)


def may_have_metadata(cls: type) -> bool:
    """Return whether an attribute such as `units` is part of the meaning of this class's numbers.

    Elsewhere, as on a netCDF variable or a pandas object, it is only a label.
    """
    return cls is not np.ndarray and (issubclass(cls, np.ndarray) or overrides_ufuncs(cls))


def _unit_of(value: Any) -> str | None:
    units = (getattr(value, name, None) for name in ("unit", "units"))
    # A record array shows its fields as attributes.
    return next((str(unit) for unit in units if unit is not None and type(unit) is not np.ndarray), None)


def _is_masked(value: Any) -> bool:
    mask = getattr(value, "mask", None)
    return mask is not None and not callable(mask) and bool(np.any(mask))


def is_dimensionless(value: Any) -> bool:
    """Return whether a value is a quantity that is no more than its numbers."""
    return _unit_of(value) in _NO_UNIT and not _is_masked(value)


def refuse_unit_or_mask(value: Any, path: str) -> None:
    if (unit := _unit_of(value)) not in (None, *_NO_UNIT):
        raise TypeError(
            f"{path} has the unit {unit}, which would be lost. "
            "Pass its numbers in the unit that the kernel expects, as .to_value(unit) or .m_as(unit) gives"
        )
    if _is_masked(value):
        raise _mask_error(path)


def _mask_error(path: str) -> TypeError:
    return TypeError(f"{path} is a masked array, and its mask would be lost. Pass .filled(value) instead")


def _refuse_opaque(value: Any, path: str) -> None:
    """Refuse an object that does not let an unknown function run on its numbers."""
    identity, cause = Ufunc(lambda array, **options: array, "identity", 1, 1), None
    try:
        if value.__array_ufunc__(identity, "__call__", value) is not NotImplemented:
            return
    except Exception as error:
        cause = error
    raise TypeError(
        f"{path} is a {type(value).__name__}, whose __array_ufunc__ does not take a kernel. "
        "If its numbers are all that matters, pass np.asarray of it"
    ) from cause


def _columns_of(value: Any) -> Sequence[Any] | None:
    """Return the columns of a table or of a nested column, or None for any other value."""
    package = _package_of(value)
    if package == "pyarrow":
        return getattr(value, "columns", None)
    if package == "pandas" and getattr(value, "ndim", 0) == 2:
        return [column for _, column in value.items()]
    if package == "polars":
        if hasattr(value, "get_columns"):
            return list(value.get_columns())
        if (kind := type(getattr(value, "dtype", None)).__name__) == "Struct":
            return [value.struct.unnest()]
        if kind == "Array" and 0 not in (len(value), value.dtype.size):
            return [value.reshape((-1,))]
    return None


def _has_nulls(value: Any) -> bool:
    """Return whether a column of Arrow's, Polars' or pandas' has nulls, which NumPy would turn into NaN."""
    if not hasattr(type(value), "null_count"):
        return hasattr(getattr(value, "dtype", None), "na_value") and bool(value.isna().any())
    if _package_of(value) == "pyarrow" and hasattr(value.type, "value_type"):
        # The count leaves out the nulls among a dictionary's or a run's values.
        return bool(np.any(value.is_null()))
    count = value.null_count() if callable(value.null_count) else value.null_count
    return isinstance(count, int) and count > 0


def zone_of(dtype: Any) -> Any:
    """Return the time zone of a dtype of pandas, Arrow or Polars, or None if it has none."""
    dtype = getattr(dtype, "pyarrow_dtype", dtype)
    return getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None)


def refuse_metadata(value: Any, path: str) -> None:
    """Raise TypeError if a host array, or an item or a column of it, holds more than its numbers."""
    if (cls := type(value)) is np.ndarray:
        return
    # Asking the class by name spares every process the import of numpy.ma.
    if any(base.__name__ == "MaskedArray" for base in cls.__mro__):
        raise _mask_error(path)
    if may_have_metadata(cls):
        refuse_unit_or_mask(value, path)
        if overrides_ufuncs(cls) and not is_dimensionless(value):
            _refuse_opaque(value, path)
    if hasattr(value, "__dlpack_device__"):
        refuse_pending_math(value, path)
    if zone := zone_of(getattr(value, "type" if _package_of(value) == "pyarrow" else "dtype", None)):
        raise TypeError(
            f"{path} has the time zone {zone}, which would be lost. Convert it to UTC, and drop the zone"
        )
    if _has_nulls(value):
        fix = ", or pass an expression, as in df.select(spec(pl.col('a')))" * (_package_of(value) == "polars")
        raise TypeError(f"{path} has missing values, which would be lost. Drop them or fill them first{fix}")
    for part in _parts_of(value):
        refuse_metadata(part, path)


def _parts_of(value: Any) -> Sequence[Any]:
    if isinstance(value, Sequence) and not isinstance(value, _FLAT):
        return () if set(map(type, value)) <= {bool, int, float, complex} else value
    if _package_of(value) == "xarray" and hasattr(type(value), "data"):
        return [value.data]
    return _columns_of(value) or ()


def _flat_columns(value: Any) -> Iterator[Any]:
    if (columns := _columns_of(value)) is None:
        yield value
    for column in columns or ():
        yield from _flat_columns(column)


def refuse_rounding(value: Any, array: Array, path: str) -> None:
    """Raise TypeError unless the ndarray that a table has become holds each of its columns exactly."""
    if element_type(array.dtype) is None or _package_of(value) not in ("pandas", "polars", "pyarrow"):
        return
    for column in _flat_columns(value):
        own = array if column is value else np.asarray(column)
        if element_type(own.dtype) is None:
            raise TypeError(f"{path} has a column of {own.dtype}, and must hold only: {SUPPORTED_NAMES}")
        if own.dtype != array.dtype and not {own.dtype.kind, array.dtype.kind}.isdisjoint(TIME_KINDS):
            raise TypeError(
                f"{path} has a column of {own.dtype} beside one of another dtype. Pass them one at a time"
            )
        if dtype_kind(array.dtype) in "fc" and not _is_exact(column, own, array.real.dtype):
            raise TypeError(
                f"{path} has a column of integers that {array.dtype} would round. "
                "Pass its columns one at a time, or cast them to one dtype first"
            )


def _is_exact(column: Any, own: Array, floating: np.dtype[Any]) -> bool:
    """Return whether a float dtype holds all of a column's integers. `own` is the column as NumPy has it."""
    if _package_of(column) == "polars" and column.dtype.is_integer() and own.dtype.kind == "f":
        return bool(own.tolist() == column.to_list())  # NumPy has no integer that is this wide.
    if own.dtype.kind not in "iu":
        return True
    rounded = own.astype(floating)
    fits = (rounded < np.float64(np.iinfo(own.dtype).max + 1)).all()
    return bool(fits and (rounded.astype(own.dtype) == own).all())
