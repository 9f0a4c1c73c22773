"""The zones and the units of the time columns of pandas and Polars. A kernel sees a zoned time in UTC."""

import datetime
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gompute_py.core.dtypes import TIME_KINDS, Array
from gompute_py.core.numbers import same_bits
from gompute_py.dispatch.operation import Key
from gompute_py.interop.request import Request
from gompute_py.ir.program import Fault


def in_utc(request: Request, zones: Sequence[tuple[Key, Any]]) -> tuple[Request, Any]:
    """Return the request with its zoned scalars in UTC, and the zone of any date in its result.

    `zones` has the zone of each column of dates, or None for a column that has none.
    """
    given: Iterable[tuple[Key, Any]] = (*enumerate(request.inputs), *request.params.items())
    scalars = {key: x for key, x in given if isinstance(x, datetime.datetime) and x == x}
    zones = [*zones, *((key, value.tzinfo) for key, value in scalars.items())]
    if not (zoned := [(key, zone) for key, zone in zones if zone is not None]):
        return request, None
    for key, zone in zones:
        if zone is None:
            raise TypeError(
                f"{request.path(zoned[0][0])} has a time zone, and {request.name_of(key)} has none. "
                "Give a zone to both, or to neither"
            )
    plain = {key: value.astimezone(datetime.UTC).replace(tzinfo=None) for key, value in scalars.items()}
    return request.replaced(plain), zoned[0][1]


def in_units(values: Array, units: Sequence[str], name: str) -> Array:
    """Return a result as it is or, if it holds times, in the coarsest of a library's units that is exact."""
    if (dtype := values.dtype).kind not in TIME_KINDS:
        return values
    choices = (np.dtype(f"{dtype.kind}8[{unit}]") for unit in units)
    if (wanted := next((each for each in choices if np.can_cast(dtype, each)), None)) is None:
        raise TypeError(
            f"{name} gives {dtype}, which a column cannot hold. Cast it to one of: {', '.join(units)}"
        )
    converted = values.astype(wanted, copy=False)
    is_exact = wanted == dtype or np.datetime_data(dtype)[0] == "generic"
    if not (is_exact or same_bits(converted.astype(dtype), values).all()):
        raise Fault.TIME.exception(name)
    return converted
