"""NumPy's functions of a small array that follow from simpler ones. Each takes the array first."""

from collections.abc import Callable
from typing import Any

import numpy as np


def _is_exact(a: Any) -> Any:
    """NumPy does not count bf16 as inexact, so this asks the opposite."""
    return np.issubdtype(a.dtype, np.integer) or a.dtype == np.bool_


def _inexact(a: Any) -> Any:
    return a.astype(np.float64) if _is_exact(a) else a


def _squares(a: Any) -> Any:
    return np.abs(a) ** 2 if np.iscomplexobj(a) else a * a


def _root(squares: Any) -> Any:
    """As in torch, the root of a sum of squares has the slope 0 at zero, and not NaN."""
    return np.where(squares == 0, 0, np.sqrt(squares))


def _without_nan(a: Any, value: int) -> Any:
    return np.where(a != a, a.dtype.type(value), a)


def nansum(a: Any, axis: Any = None) -> Any:
    return np.sum(_without_nan(a, 0), axis)


def nanprod(a: Any, axis: Any = None) -> Any:
    return np.prod(_without_nan(a, 1), axis)


def nanmean(a: Any, axis: Any = None) -> Any:
    a = _inexact(a)
    return nansum(a, axis) / np.sum((a == a).astype(a.dtype), axis)


def var(a: Any, *, ddof: Any = 0) -> Any:
    return np.sum(_squares(a - np.mean(a))) / max(a.size - ddof, 0)


def nanvar(a: Any, *, ddof: Any = 0) -> Any:
    if _is_exact(a):
        return var(a, ddof=ddof)
    total, freedom = np.sum(np.where(a != a, 0, _squares(a - nanmean(a)))), np.sum(a == a) - ddof
    return total / total.dtype.type(freedom if freedom > 0 else np.nan)


def std(a: Any, *, ddof: Any = 0) -> Any:
    return _root(var(a, ddof=ddof))


def nanstd(a: Any, *, ddof: Any = 0) -> Any:
    return _root(nanvar(a, ddof=ddof))


def _position(choose: Callable[[Any], Any], a: Any) -> Any:
    """Return the first position of the extreme item, which is a NaN if there is any."""
    extreme, found = choose(a), np.int64(0)
    for k, item in tuple(enumerate(a.ravel()))[::-1]:
        found = np.int64(k) if item == extreme or item != item else found
    return found


def argmin(a: Any) -> Any:
    return _position(np.min, a)


def argmax(a: Any) -> Any:
    return _position(np.max, a)


def ptp(a: Any, axis: Any = None) -> Any:
    return np.max(a, axis) - np.min(a, axis)


def count_nonzero(a: Any, axis: Any = None) -> Any:
    return np.sum(a != 0, axis)


def norm(x: Any, *, axis: Any = None) -> Any:
    return _root(np.sum(_squares(_inexact(x)), axis))


def diff(a: Any) -> Any:
    return a[..., 1:] != a[..., :-1] if a.dtype == np.bool_ else a[..., 1:] - a[..., :-1]


def _accumulate(ufunc: np.ufunc, a: Any) -> Any:
    totals = a.ravel().astype(np.sum(a).dtype)
    for k in range(1, len(totals)):
        totals[k] = ufunc(totals[k - 1], totals[k])
    return totals


def cumsum(a: Any) -> Any:
    return _accumulate(np.add, a)


def cumprod(a: Any) -> Any:
    return _accumulate(np.multiply, a)


def outer(a: Any, b: Any) -> Any:
    return a.ravel()[:, None] * np.asarray(b).ravel()


def cross(a: Any, b: Any) -> Any:
    (a0, a1, a2), (b0, b1, b2) = a, np.asarray(b).reshape(3)
    return np.array((a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0))


_NAMED = nansum, nanprod, nanmean, var, nanvar, std, nanstd, argmin, argmax, ptp, count_nonzero
# By the id of NumPy's function, because a kernel may call an object that cannot be hashed.
FORMULAS: dict[int, Callable[..., Any]] = {id(np.linalg.norm): norm} | {
    id(getattr(np, each.__name__)): each for each in (*_NAMED, diff, cumsum, cumprod, outer, cross)
}
