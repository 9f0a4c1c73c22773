"""The workloads that bottleneck has a function for. Its moving averages are over windows, not recurrences."""

from functools import partial

import bottleneck as bn

from benchmarks.axes.workloads import Calls

FUNCTIONS = {
    "row_sums": partial(bn.nansum, axis=1),
    "column_sums": partial(bn.nansum, axis=0),
    "nanvar_over_time": partial(bn.nanvar, axis=0),
    "argmax": partial(bn.nanargmax, axis=1),
}


def prepare(name: str, inputs) -> Calls:
    return {"bottleneck": partial(FUNCTIONS[name], *inputs)} if name in FUNCTIONS else {}
