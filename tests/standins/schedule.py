"""The order in which threads take their turns, where hardware promises none."""

import numpy as np


def shuffled(count: int) -> np.ndarray:
    """The numbers below `count`, in an order that is the same every time so that a failure repeats.

    The middle one comes last. So when all store to one address, the highest never wins by luck, and
    of three or more the lowest does not either.
    """
    last = (count - 1) // 2
    order = np.random.default_rng(count).permutation(count)
    return np.append(order[order != last], last)
