"""What a spec that is derived from another computes, and the call through which its function does so."""

from dataclasses import dataclass
from enum import StrEnum, auto
from types import FunctionType
from typing import Any

from gompute_py.core.spec import Spec, definition_of
from gompute_py.core.tags import tagged

# The file names of the functions that the library writes for `fuse` and for derived specs.
FUSED_FILE, DERIVED_FILE = "<fuse>", "<derived>"
GENERATED_FILES = FUSED_FILE, DERIVED_FILE
DIVISOR = "__divisor"  # the parameter of a mean's pullback, by which it divides its weights


class Rule(StrEnum):
    """What is made of the results of a spec's function. Bundles store these words."""

    VALUE = auto()  # the results as they are
    GRAD = auto()  # for each result, its derivative for each target
    VALUE_AND_GRAD = auto()  # the results, and then those derivatives
    PULLBACK = auto()  # for each target, the derivatives of the results, summed with a weight for each
    PUSHFORWARD = auto()  # for each result, its derivatives, summed with a weight for each target


@dataclass(frozen=True)
class Derivation:
    """A rule, with the arguments to differentiate for. Each is an input's position or a parameter's name."""

    rule: Rule
    targets: tuple[int | str, ...] = ()

    def __str__(self) -> str:
        return f"{self.rule}({', '.join(map(str, self.targets))})"


def find_derivation(function: FunctionType) -> tuple[Any, Derivation] | None:
    """Return the source and the derivation of a derived spec's function, which holds them as globals."""
    if function.__code__.co_filename != DERIVED_FILE:
        return None
    scope = function.__globals__
    return scope["__source"], Derivation(Rule(scope["__rule"]), scope["__argnums"])


@tagged("derived_result")
def derived_result(
    spec: Spec,
    rule: str,
    targets: tuple[Any, ...],
    weights: tuple[Any, ...],
    divisor: int,
    /,
    *inputs: Any,
    **params: Any,
) -> Any:
    """Return what a rule makes of a spec's function for one element. In a kernel, the front end does this."""
    return definition_of(spec).evaluate_derived(Derivation(Rule(rule), targets), inputs, weights, params)
