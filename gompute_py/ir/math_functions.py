"""The functions that the front end leaves as `Op.MATH` nodes, and their types."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from gompute_py.core.dtypes import F32, F64, I32, I64, U16, U64, DType


class Math(Enum):
    """A real function that the math library defines. Most take one f32 or f64, and return that type."""

    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG10 = auto()
    LOG1P = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    ERF = auto()
    ERFC = auto()
    CBRT = auto()
    RSQRT = auto()
    SIGN = auto()
    SINC = auto()

    # The special functions. LGAMMA and GAMMALN differ only at -inf.
    GAMMA = auto()
    LGAMMA = auto()
    GAMMALN = auto()
    DIGAMMA = auto()
    ERFCX = auto()
    ERFINV = auto()
    NDTR = auto()
    LOG_NDTR = auto()
    NDTRI = auto()
    EXPIT = auto()
    LOGIT = auto()
    LOG_EXPIT = auto()
    I0 = auto()
    I1 = auto()
    I0E = auto()
    I1E = auto()
    J0 = auto()
    J1 = auto()
    Y0 = auto()
    Y1 = auto()

    # These take two floats of one type.
    BETA = auto()
    BETALN = auto()
    XLOGY = auto()
    XLOG1PY = auto()
    POW = auto()
    ATAN2 = auto()
    HYPOT = auto()
    FMOD = auto()
    REMAINDER = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    FMIN = auto()
    FMAX = auto()
    LOGADDEXP = auto()
    LOGADDEXP2 = auto()

    DIVMOD = auto()  # takes two floats, and returns Python's quotient and remainder
    FREXP = auto()  # returns the fraction, and the exponent as an integer of the float's width
    LDEXP = auto()  # takes a float, and an i32 or i64 exponent
    TO_HALF = auto()  # rounds an f64 to f16, and returns its bits as a u16
    TO_BFLOAT = auto()  # the same for bf16
    PHILOX = auto()  # takes a block's number, a stream and a seed, and returns the block's halves, all as u64


class Slopes(NamedTuple):
    """The library's function that gives the partial derivatives of a math function's `result`.

    It takes the operands and then that result, and returns a slope for each operand that is a float. It may
    also return a bool for each of those, which is false where the result does not depend on that operand.
    """

    function: Math
    result: int = 0

    @property
    def name(self) -> str:
        return f"{self.function.name}_SLOPES"


# The results that are constant between their jumps.
STEPWISE = frozenset({Slopes(Math.SIGN), Slopes(Math.DIVMOD, 0), Slopes(Math.FREXP, 1)})

_BINARY = frozenset(
    {Math.POW, Math.ATAN2, Math.HYPOT, Math.FMOD, Math.REMAINDER, Math.DIVMOD}
    | {Math.MINIMUM, Math.MAXIMUM, Math.FMIN, Math.FMAX, Math.LOGADDEXP, Math.LOGADDEXP2}
    | {Math.BETA, Math.BETALN, Math.XLOGY, Math.XLOG1PY}
)


def signatures(function: Math) -> list[tuple[tuple[DType, ...], tuple[DType, ...]]]:
    """List the operand types that a function takes, each with the types of the results."""
    floats = F32, F64
    match function:
        case Math.TO_HALF | Math.TO_BFLOAT:
            return [((F64,), (U16,))]
        case Math.PHILOX:
            return [((U64, U64, U64), (U64, U64))]
        case Math.FREXP:
            return [((F32,), (F32, I32)), ((F64,), (F64, I64))]
        case Math.LDEXP:
            return [((real, exponent), (real,)) for real in floats for exponent in (I32, I64)]
    operands, results = 2 if function in _BINARY else 1, 2 if function is Math.DIVMOD else 1
    return [((real,) * operands, (real,) * results) for real in floats]


def result_types(function: Math, operands: Sequence[DType]) -> tuple[DType, ...]:
    """Return the types of a function's results, or an empty tuple if it does not take these operands."""
    return dict(signatures(function)).get(tuple(operands), ())
