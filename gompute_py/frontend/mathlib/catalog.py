"""The names under which kernels reach the library."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gompute_py.frontend.mathlib import basic, complexes, division

REAL_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.fmod: division.fmod,
    np.isnan: basic.isnan,
    np.isinf: basic.isinf,
    np.isfinite: basic.isfinite,
    np.radians: basic.radians,
    np.deg2rad: basic.radians,
    np.degrees: basic.degrees,
    np.rad2deg: basic.degrees,
}

# These take each complex number as two reals, and return a complex number as a pair.
COMPLEX_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.multiply: complexes.multiply,
    np.true_divide: complexes.divide,
    np.conjugate: complexes.conjugate,
    np.isnan: complexes.isnan,
    np.isinf: complexes.isinf,
    np.isfinite: complexes.isfinite,
}

# Functions from floats to a float or a bool, each with the ufunc that does the same, or its own code.
MATH_FUNCTIONS: dict[Callable[..., Any], Any] = {
    math.sqrt: np.sqrt,
    math.fabs: np.fabs,
    math.copysign: np.copysign,
    math.fmod: np.fmod,
    math.isnan: np.isnan,
    math.isinf: np.isinf,
    math.isfinite: np.isfinite,
    math.radians: np.radians,
    math.degrees: np.degrees,
}
