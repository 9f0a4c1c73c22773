"""The integer atomics, and how many threads' updates become one serial order."""

import re
from collections.abc import Callable

import numpy as np

from ..schedule import shuffled

# Scopes below .gpu are left out, because they would not be atomic between blocks. LLVM turns an update
# that changes nothing into `or`, and one that saturates into `exch`.
OPCODE = re.compile(
    r"(?:atom(?:\.(?:relaxed|acquire|release|acq_rel))?|red(?:\.(?:relaxed|release))?(?!.*exch))"
    r"(?:\.(?:gpu|sys))?(?:\.global)?"
    r"\.(add\.(?:[su]32|u64)|(?:min|max)\.[su](?:32|64)|(?:or|exch)\.b(?:32|64))"
)
# Each is associative, which `apply` relies on.
OPERATIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "or": np.bitwise_or,
    "exch": lambda old, new: new,
}


def apply(combine: Callable, data: np.ndarray, index: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Updates `data[index]` as if a thread at a time, and returns what each thread found there."""
    order = shuffled(index.size)
    order = order[np.argsort(index[order], kind="stable")]
    index, left = index[order], values[order]
    initial = data[index]
    is_first = np.append(True, index[1:] != index[:-1])
    left = np.where(is_first, combine(initial, left), left)
    # A scan by doubling, within each run of one address, gives what each thread leaves behind.
    reach = 1
    while (same := index[reach:] == index[:-reach]).any():
        left[reach:] = np.where(same, combine(left[:-reach], left[reach:]), left[reach:])
        reach *= 2
    is_last = np.roll(is_first, -1)
    data[index[is_last]] = left[is_last]
    found = np.empty_like(left)
    found[order] = np.where(is_first, initial, np.roll(left, 1))
    return found
