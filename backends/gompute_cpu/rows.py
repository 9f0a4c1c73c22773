"""How the CPU runs a kernel that takes rows: which way its vectors lie, and how the pool shares the rows."""

from gompute_py.core.rows import Way
from gompute_py.core.tree import LANES
from gompute_py.device.backend import RowLaunch, RowWork
from gompute_py.ir.layout import ASSUMED_TRIPS, LINE, ROW_SHARES, row_lanes
from gompute_py.ir.program import Interface
from gompute_py.plan.values import Int, maximum, minimum

_STREAM_BYTES = 1024
_LEAST_RUN = 3  # Fewer rows than this are quicker one at a time than in a vector's lanes.


def choose_way(interface: Interface, work: RowWork) -> tuple[Way, Int]:
    """Return the way, and how many scratch rows each thread needs."""
    assert interface.rows
    lanes, is_stream = (
        row_lanes(interface),
        (work.length >= LANES) & (work.step < LINE) & (work.is_dense == 0),
    )
    if work.may_share and (work.run < _LEAST_RUN) | (interface.rows.can_share and is_stream):
        way = Way.ALONG
    elif Way.DENSE in lanes and work.is_dense:
        way = Way.DENSE
    else:
        way = (
            Way.APART
            if Way.APART in lanes and is_stream & (work.length * work.step >= _STREAM_BYTES)
            else Way.ACROSS
        )
    return way, minimum(work.run, lanes[way])


def sharing(interface: Interface, rows: RowLaunch, work_per_row: int, work_per_grain: int) -> dict[str, Int]:
    """Return the fields of a `KERNEL` record, given the work for a row of the assumed length."""
    work = work_per_row
    if interface.has_loops:
        work = (work_per_row // ASSUMED_TRIPS + interface.widest) * maximum(rows.length, ASSUMED_TRIPS)
    multiple, grain = (
        row_lanes(interface)[rows.way] * ROW_SHARES,
        maximum(work_per_grain * ROW_SHARES // work, 1),
    )
    return {
        "multiple": multiple,
        "grain": grain,
        "chunk": (2 * grain + (multiple - 1)) // multiple * multiple,
        "burst": 4,
        "has_loops": interface.has_loops,
    }
