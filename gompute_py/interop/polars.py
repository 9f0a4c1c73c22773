"""Polars expressions. A call on one gives another, whose kernel runs on each batch of a query."""

import itertools
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_
from typing import Any

import numpy as np
import polars as pl

from gompute_py.api.kernels import Opening
from gompute_py.core.dtypes import BOOL, Array
from gompute_py.core.numbers import is_scalar
from gompute_py.core.spec import definition_of
from gompute_py.device.parameters import pack
from gompute_py.device.reader import Reader
from gompute_py.dispatch.binding import check_names
from gompute_py.dispatch.operation import Key, Split
from gompute_py.dispatch.reporting import noting_the_index
from gompute_py.fingerprint.origins import users_stack_level
from gompute_py.interop import gaps
from gompute_py.interop.chunks import opening_of, shared_handle
from gompute_py.interop.polars_values import read_column, to_series
from gompute_py.interop.request import Request, each
from gompute_py.interop.times import in_utc

_MIN_CHUNK = 4096  # rows. Shorter chunks cost less to join than to take one at a time.


def call(request: Request) -> Any:
    """Return an expression, or a batch's result. A Series on its own is read as any array is."""
    given = request.of("polars", request.elements | request.wholes)
    if any(isinstance(value, pl.Expr) for value in given.values()):
        return _expression(request, given)
    declared = request.operation.declaration
    if "return_dtype" not in request.params.keys() - declared.params.keys() - declared.inputs.keys():
        return NotImplemented
    # The caller is `Expr.map_batches`, which passes that keyword.
    params = dict(request.params)
    wanted, request = params.pop("return_dtype"), request._replace(params=params)
    _check(request, given, pl.Series)
    result = _Batches.of(request, given)(list(given.values()))
    is_cast = wanted is not None and result.dtype.is_numeric() and wanted.is_numeric()
    if is_cast and result.dtype.is_float() and not wanted.is_float():
        raise TypeError(f"{request.name} gives {result.dtype}, and return_dtype is {wanted}. Make them agree")
    return result.cast(wanted) if is_cast else result


def _check(request: Request, given: dict[Key, Any], cls: type) -> None:
    operation = request.operation
    request.refuse_unless_lazy("Polars expression")
    if not gaps.can_leave_out(request) or not (request.is_elementwise or "axis" in operation.options):
        raise TypeError(
            f"{request.name}: only a map, a reduction or a scan can be a Polars expression. Pass it a Series"
        )
    if operation.takes_chunks:  # A fold's one input is not the function's first.
        params = {name: value for name, value in request.params.items() if name not in request.options}
        check_names(request.name, operation.declaration, len(request.inputs), params)
    if shaping := request.options.keys() & {"axis", "keepdims"}:
        raise TypeError(f"{request.name}: a Polars column has one axis, so leave out {min(shaping)}=")
    for key, value in given.items():
        if key not in request.elements and isinstance(value, cls):
            raise TypeError(f"{request.path(key)} has one value for the whole call. Make it an input instead")
    for key, value in request.elements.items():
        if not (isinstance(value, cls) or is_scalar(value)):
            raise TypeError(
                f"{request.path(key)} is a {type(value).__name__}, and must be an expression or a number "
                "beside an expression. Make it a column"
            )


def _expression(request: Request, given: dict[Key, Any]) -> Any:
    """Return an expression, whose dtype comes from a second one that binds the types and runs nothing."""
    _check(request, given, pl.Expr)
    given = {key: value for key, value in given.items() if isinstance(value, pl.Expr)}
    batches, columns = _Batches.of(request, given), list(given.values())
    return pl.map_batches(
        columns,
        batches,
        return_dtype=pl.dtype_of(pl.map_batches(columns, batches.empty)),
        is_elementwise=request.is_elementwise,
        returns_scalar=request.operation.split is Split.COMBINE,
    )


def _is_polars_thread() -> bool:
    """Polars runs a batch on the query's own thread only if it has no others to run beside it."""
    is_foreign = isinstance(threading.current_thread(), threading._DummyThread)  # noqa: SLF001
    return is_foreign or pl.thread_pool_size() == 1


@dataclass(frozen=True, eq=False)
class _Batches:
    """A call in which the columns of a batch take the place of the arguments that `keys` names."""

    opening: Opening
    inputs: tuple[Any, ...]
    params: dict[str, Any]
    keys: tuple[Key, ...]

    @classmethod
    def of(cls, request: Request, given: dict[Key, Any]) -> "_Batches":
        return cls(opening_of(request.function), *request.for_later(given), tuple(given))

    def _request(self, columns: Sequence[Any], function: Any = None) -> tuple[Request, Any, list[Array]]:
        """Return the call on these columns' values, the zone of its result, and the masks of their nulls."""
        spec, pairs = self.opening.spec, list(zip(self.keys, columns, strict=True))
        request = Request(function, spec, definition_of(spec), self.inputs, None, self.params)
        zones = [
            (key, column.dtype.time_zone) for key, column in pairs if isinstance(column.dtype, pl.Datetime)
        ]
        request, zone = in_utc(request, zones)
        read = {key: read_column(column, request.path(key)) for key, column in pairs}
        masks = [valid for _, valid in read.values() if valid is not None]
        return request.replaced({key: values for key, (values, _) in read.items()}), zone, masks

    def _dtypes(self, request: Request) -> Any:
        operation = request.operation
        bound = operation.bind(reader := Reader(), request.inputs, None, request.params)
        pack(operation.entries(bound.signature)[0].interface.slots, bound.leaves)  # Each must fit its use.
        del reader  # It has held the memory of any input that is a number.
        return operation.delivered_dtypes(bound.signature, False, request.params)

    def empty(self, columns: Sequence[Any]) -> Any:
        """Return an empty result. Polars passes made-up values here, so the kernel does not run.

        Polars would hide an exception. So this only warns, and the first batch raises.
        """
        try:
            request, zone, _ = self._request([column.clear() for column in columns])
            return to_series(each(self._dtypes(request), partial(np.empty, 0)), None, zone, request.name)
        except Exception as error:
            warnings.warn(f"This query will fail: {error}", RuntimeWarning, stacklevel=users_stack_level())
            return pl.Series([], dtype=pl.Null)

    def __call__(self, columns: Sequence[Any], return_dtype: Any = None) -> Any:
        handle = shared_handle(self.opening, _is_polars_thread())
        is_map, length = definition_of(self.opening.spec).inlines, max(map(len, columns))
        chunks = (itertools.accumulate(c.chunk_lengths()) for c in columns if is_map and c.n_chunks() > 1)
        ends = sorted({0, *itertools.chain(*chunks)})
        with noting_the_index("counts from the start of a Polars batch"):
            if len(ends) < 3 or len(ends) * _MIN_CHUNK > length:
                return self._run(handle, columns)
            # NumPy sees a column without a copy only if it is in one chunk.
            parts = (
                [column[start:stop] if len(column) > 1 else column for column in columns]
                for start, stop in itertools.pairwise(ends)
            )
            return pl.concat([self._run(handle, part) for part in parts], rechunk=False)

    def _run(self, handle: Any, columns: Sequence[Any]) -> Any:
        request, zone, masks = self._request(columns, handle)
        if "where" in request.elements and request.is_elementwise:  # What it leaves out is null too.
            masks.append(gaps.selected(request).reshape(-1))
        valid = reduce(and_, masks) if masks else None
        present = np.ones(1, BOOL) if valid is None else valid
        if request.operation.split is Split.CARRY:
            return to_series(gaps.combine_present(request, present)[0], valid, zone, request.name)
        request = request if valid is None else gaps.with_gaps(request, present)
        if request.is_elementwise:
            return to_series(request.result(), valid, zone, request.name)
        return self._reduce(request, min(map(len, columns)) and max(map(len, columns)), zone)

    def _reduce(self, request: Request, length: int, zone: Any) -> Any:
        """Return a reduction's one row. As in Polars, it is null if too few elements are left to have one."""
        count = int(np.count_nonzero(np.broadcast_to(gaps.selected(request), length)))
        if count >= request.operation.fewest_elements(request.params):
            return to_series(each(request.result(), np.atleast_1d), None, zone, request.name)
        zeros = each(self._dtypes(request), partial(np.zeros, 1))
        return to_series(zeros, np.zeros(1, BOOL), zone, request.name)
