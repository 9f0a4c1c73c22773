"""Where a row's items come from. A row is a table whose fifth item is a `Constant` of one of these.

A row in memory has a `Home`. Any other has a `Formula`, and is computed only where it is used, so that
`np.exp(x - m).sum()` is one pass with no array between its steps. In place of an address it has its operands,
which all have its shape, and the values that are the same for all of its items.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from gompute_py.frontend.values import Elementwise, Struct, Value, is_whole


@dataclass(frozen=True)
class Home:
    """Where paths meet, a variable may hold any of several rows. Its home then has what is true of any."""

    read_only: bool = True  # whether it is an input, a table or a counter
    changes: bool = False  # whether the kernel assigns to it
    sites: frozenset[Hashable] = frozenset()  # the calls that made it, unless it is known to change
    loops: frozenset[Hashable] = (
        frozenset()
    )  # those that made it, and use its memory again in their next trip
    counts: bool = False  # whether its items are their own addresses, as those of `np.arange` are


@dataclass(frozen=True, eq=False)
class Formula:
    function: Elementwise
    site: Hashable  # the call that made it


def source_of(row: Struct) -> Home | Formula:
    source: Home | Formula = row.items[4].value
    return source


def operands_of(row: Struct) -> tuple[Sequence[Value], Sequence[Value]]:
    """Return a formula's operands and its other values."""
    operands, others = row.items[0].items
    return operands.items, others.items


def changes(value: Value) -> bool:
    """Return whether a value is, or holds, a row to which the kernel assigns."""
    if is_whole(value):
        return isinstance(source := source_of(value), Home) and source.changes
    return isinstance(value, Struct) and any(map(changes, value.items))


def count_reads(row: Struct) -> int:
    """Return how many items in memory one item of a row is computed from."""
    pending, seen = [row], {id(row): row}
    while pending:
        if isinstance(source_of(each := pending.pop()), Formula):
            new = {id(x): x for x in operands_of(each)[0] if is_whole(x) and id(x) not in seen}
            seen |= new
            pending += new.values()
    return sum(isinstance(source_of(each), Home) for each in seen.values())


def sites_of(row: Struct) -> frozenset[Hashable]:
    source = source_of(row)
    return source.sites if isinstance(source, Home) else frozenset([source.site])
