"""The zones and the units of the time columns of pandas and Polars. A kernel sees a zoned time in UTC."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gompute_py.core.dtypes import TIME_KINDS, DType
from gompute_py.dispatch.operation import Key
from gompute_py.interop.request import Request


def in_utc(request: Request, zones: Sequence[tuple[Key, Any]]) -> tuple[Request, Any]:
    """Return the request with its zoned scalars in UTC, and the zone of any date in its result.

    `zones` has the zone of each column of dates, or None for a column that has none.
    """
    given: Mapping[Key, Any] = {**dict(enumerate(request.inputs)), **request.params}  # type: ignore[dict-item]
    scalars = {key: x for key, x in given.items() if isinstance(x, datetime.datetime) and x == x}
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


def in_units(dtype: DType, units: Sequence[str], name: str) -> DType:
    """Return a result's dtype or, for a time, the coarsest of a library's units that holds it exactly."""
    if dtype.kind not in TIME_KINDS:
        return dtype
    for unit in units:
        if np.can_cast(dtype, wanted := np.dtype(f"{dtype.kind}8[{unit}]")):
            return wanted
    raise TypeError(
        f"{name} gives {dtype}, which a column cannot hold. Cast it to one of: {', '.join(units)}"
    )
