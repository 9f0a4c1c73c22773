"""`torch.ops.gompute.call`, which stands for a step wherever torch traces one or has no data for it.

An operator takes only tensors, numbers and text. The text names the rest of the step.
"""

import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gompute_py.core.dtypes import I64, fits
from gompute_py.core.version import VERSION
from gompute_py.dispatch.operation import Key
from gompute_py.interop.autodiff.steps import SCALARS, SYMBOLS, Step
from gompute_py.interop.autodiff.torch_modes import is_forward_mode
from gompute_py.interop.autodiff.torch_runs import AT_ONCE
from gompute_py.interop.request import each
from gompute_py.interop.tokens import digest_of_spec

_SCHEMA = "(str step, Tensor[] tensors, Scalar[] numbers) -> Tensor[]"
SYMBOLS.update({torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool})
# Each step that has been traced, with the places of its numbers. A compiled graph may run it at any time.
_STEPS: dict[str, tuple[Step, tuple[Key, ...]]] = {}


def find_step(name: str, numbers: Sequence[Any]) -> Step:
    if name not in _STEPS:
        raise LookupError(f"this process has not traced the kernel {name}. Trace the model again here")
    step, places = _STEPS[name]
    return replace(step, fixed=step.fixed | dict(zip(places, numbers, strict=True))) if places else step


def with_known_numbers(step: Step, keep: Sequence[Key] = ()) -> Step:
    """Return a step with the present value of each symbol but those to `keep`, which torch then guards."""

    def known(value: Any) -> Any:
        if isinstance(value, tuple):
            return each(value, known)
        return SYMBOLS[type(value)](value) if type(value) in SYMBOLS else value

    return replace(step, fixed={key: x if key in keep else known(x) for key, x in step.fixed.items()})


def call(step: Step, tensors: Sequence[Any]) -> list[Any]:
    """Return a step's results from the operator. Equal steps get one name anywhere, for torch's caches."""
    places = tuple(
        key for key, x in step.fixed.items() if _is_number(x) and key not in step.operation.options
    )
    numbers, step = [step.fixed[key] for key in places], with_known_numbers(step, places)
    rest = replace(step, fixed=step.fixed | dict.fromkeys(places), tangent_of=None)
    text = repr(rest.fixed) if all(map(_is_literal, rest.fixed.values())) else uuid.uuid4().hex
    facts = digest_of_spec(step.spec), text, step.keys, places, VERSION
    name = f"{step}@{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    _STEPS.setdefault(name, (rest, places))
    results: list[Any] = OPERATOR(name, list(tensors), numbers)
    return results


def _is_number(value: Any) -> bool:
    return type(value) in (float, torch.SymInt, torch.SymFloat) or (type(value) is int and fits(value, I64))


def _is_literal(value: Any) -> bool:
    """Return whether a value's repr says all that there is to it."""
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return type(value) in SCALARS or isinstance(value, np.number)


def _run(step: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    if is_forward_mode():  # torch has already taken the tangents away, and would take the result's for zero.
        raise TypeError(
            f"{find_step(step, numbers)}: forward mode cannot pass through a kernel in a traced graph. "
            "Call the model itself"
        )
    return AT_ONCE.fill(find_step(step, numbers), tensors)


def _fake(step: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    return AT_ONCE.new_results(find_step(step, numbers), tensors)


# A kernel may have to load its code or to report a fault, and both wait, which a CUDA graph cannot.
OPERATOR = torch.library.custom_op(
    "gompute::call", _run, mutates_args=(), schema=_SCHEMA, tags=[torch.Tag.cudagraph_unsafe]
)
OPERATOR.register_fake(_fake)
