"""The complex functions that a derivative can pass through.

The others have special cases on the axes, where the derivative of their code is not that of the function.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gompute_py.mathlib.complexes import algebra, exponentials, logarithms

# Their own code has the right derivatives.
SMOOTH = (
    *(algebra.multiply, algebra.divide, algebra.conjugate),
    *(algebra.minimum, algebra.maximum, algebra.fmin, algebra.fmax),
)

# Each of these takes the derivatives of its textbook formula.
MODELS: dict[Callable[..., Any], Callable[..., Any]] = {
    exponentials.exp: lambda a, b: (np.exp(a) * np.cos(b), np.exp(a) * np.sin(b)),
    exponentials.rect: lambda length, angle: (length * np.cos(angle), length * np.sin(angle)),
    logarithms.log: lambda a, b: (np.log(np.hypot(a, b)), np.arctan2(b, a)),
}
