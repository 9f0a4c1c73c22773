"""`check`: the GPUs against the CPU, and the CPU against plain Python."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from gompute_py.api.kernels import Kernel
from gompute_py.api.plugins import adapter_for, unwrap_arguments
from gompute_py.api.specs import KernelSpec
from gompute_py.core import settings
from gompute_py.core.dtypes import TIME_KINDS, Array, is_bfloat16
from gompute_py.core.errors import BackendUnavailableError
from gompute_py.core.numbers import same_bits
from gompute_py.core.recipes import as_tuple
from gompute_py.core.spec import definition_of
from gompute_py.core.targets import Backend
from gompute_py.debug.raw_checking import check_launch
from gompute_py.device.arrays import to_host
from gompute_py.device.host_arrays import as_ndarray
from gompute_py.dispatch.operation import Split
from gompute_py.ops.raw import Launcher
from gompute_py.ops.reference import Reference, cast

# By the size of a part. Plain Python's `math` computes in f64, so narrow floats drift from it.
_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-10}
_BFLOAT_TOLERANCE = 8e-2  # as many units in the last place as f16 gets


def check(spec: KernelSpec | Launcher, /, *inputs: Any, **params: Any) -> None:
    """Run one call everywhere, and raise `AssertionError` at the first difference in the results.

    Each available GPU must match the CPU bit for bit. The CPU must match `spec.reference` exactly for
    integers, and within a tolerance for floats. An element on which plain Python raises, as `math.log(0)`
    does, is not compared with the reference.

    Args:
        spec: The spec to check. Give a raw kernel as `spec[grid, block]`, to compare the arrays that it
            writes.
        *inputs: The inputs of the call.
        **params: The parameters of the call. `rtol` and `atol` set the tolerance, unless the spec has
            parameters with those names.
    """
    inputs, params = to_host(inputs), {name: to_host(value) for name, value in params.items()}
    if isinstance(spec, Launcher):
        return check_launch(spec, inputs, params, _close)
    with Kernel(spec, Backend.CPU) as kernel:
        own = definition_of(spec).declaration.params
        rtol, atol = (None if name in own else params.pop(name, None) for name in ("rtol", "atol"))
        given = params.pop("out", None)
        given = None if definition_of(spec).inlines else given  # a map's result does not depend on it
        # Any call but a map's needs its labels, to find its axes.
        libraries = {adapter_for(type(value)) for value in (*inputs, *params.values())}
        if definition_of(spec).split is Split.ELEMENTS and libraries & {"xarray", "pandas", "ma"}:
            inputs, params = unwrap_arguments(spec, inputs, params)

        def results(kernel: Callable[..., Any]) -> tuple[Array, ...]:
            """What `out` holds may be part of the result, so each run gets a copy."""
            out = {} if given is None else {"out": copy.deepcopy(given)}
            return tuple(a for x in as_tuple(kernel(*inputs, **params, **out)) for a in _arrays_in(x))

        on_cpu = results(kernel)
    reference = Reference(definition_of(spec), inputs, params) if definition_of(spec).inlines else None

    def compare(agrees: Array, k: int, name: str, values: Array) -> None:
        if not agrees.all():
            index = tuple(np.argwhere(~agrees)[0].tolist())
            output = f"output {k} " if len(on_cpu) > 1 else ""
            raise AssertionError(
                f"{spec.__name__}: {output}at index {index} is {on_cpu[k][index]!r} on the cpu and "
                f"{values[index]!r} {name}{f', for {reference.inputs_at(index)}' if reference else ''}"
            )

    for backend in (backend for backend in settings.probe_order() if backend != Backend.CPU):
        with suppress(BackendUnavailableError), Kernel(spec, backend) as kernel:
            for k, output in enumerate(results(kernel)):
                compare(same_bits(output, on_cpu[k]), k, f"on {backend}", output)

    is_cast = definition_of(spec).options_among(params).get("dtype") is not None
    plain = _expected(reference, on_cpu, spec.__name__, is_cast) if reference else results(spec.reference)
    for k, expected in enumerate(plain):
        compare(_close(on_cpu[k], expected, rtol, atol), k, "in plain Python", expected)


def _arrays_in(result: Any) -> list[Array]:
    """Return a result as an array, or each variable of a Dataset."""
    return [as_ndarray(x) for x in (result.values() if isinstance(result, Mapping) else [result])]


def _expected(reference: Reference, on_cpu: tuple[Array, ...], name: str, is_cast: bool) -> list[Array]:
    """Return plain Python's results, as objects so that no cast hides a difference."""
    expected = [
        output.copy() if output.dtype.kind in TIME_KINDS else output.astype(object) for output in on_cpu
    ]
    unchecked = 0
    for index in filter(reference.mask.__getitem__, np.ndindex(reference.shape)):
        try:
            pairs = zip(as_tuple(reference.result_at(index)), on_cpu, strict=True)
            results = [cast(x, out.dtype) if is_cast or isinstance(x, complex) else x for x, out in pairs]
        except (ArithmeticError, ValueError) as error:
            unchecked += 1
            if unchecked == reference.mask.sum():
                raise AssertionError(f"{name}: plain Python raises on every element") from error
            continue
        for array, result in zip(expected, results, strict=True):
            array[index] = (
                result.item() if isinstance(result, np.generic) and array.dtype == object else result
            )
    return expected


def _close(actual: Array, expected: Array, rtol: float | None, atol: float | None) -> Array:
    if actual.dtype.kind in TIME_KINDS:
        return same_bits(actual, expected)
    if actual.dtype.kind in "biu":
        return np.asarray(actual.astype(object) == expected)
    with np.errstate(all="ignore"):
        rounded = expected.astype(np.complex128 if actual.dtype.kind == "c" else np.float64).astype(
            actual.dtype
        )
        if rtol is None:
            rtol = _BFLOAT_TOLERANCE if is_bfloat16(actual.dtype) else _TOLERANCES[actual.real.itemsize]
        # Cancellation leaves errors of the size of what cancelled, so small results get some room.
        largest = float(np.abs(rounded[np.isfinite(rounded)]).max(initial=0))
        atol = rtol * min(1.0, largest) if atol is None else atol
        return np.asarray(np.isclose(actual, rounded, rtol=rtol, atol=atol, equal_nan=True))
