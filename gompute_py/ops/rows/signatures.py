"""The signatures of generalised ufuncs, and numba's objects that have one."""

import re
from typing import Any

import numpy as np

from gompute_py.core.dtypes import element_type
from gompute_py.core.recipes import Cores

_AXIS = r"(?:[^\W\d]\w*|[0-9]+)"
_CORE = rf"\((?:{_AXIS}(?:,{_AXIS})*,?)?\)"
_SIGNATURE = re.compile(rf"({_CORE}(?:,{_CORE})*)->({_CORE}(?:,{_CORE})*)")


def parse_signature(text: Any) -> Cores:
    """Return the cores that a text such as "(m,n),(n)->(m)" names."""
    if not isinstance(text, str):
        raise TypeError(f"signature must be a string, such as '(n),(n)->()', not {text!r}")
    if re.search(r"\w\s+\w", text) or not (found := _SIGNATURE.fullmatch(re.sub(r"\s", "", text))):
        fix = (
            "An axis cannot be optional, so write a kernel for each case"
            if "?" in text
            else "Give each input and each output its core axes in parentheses, as in '(m,n),(n)->(m)'"
        )
        raise ValueError(f"{text!r} is not a valid signature. {fix}")

    def cores(side: str) -> tuple[tuple[str | int, ...], ...]:
        names = (filter(None, core.split(",")) for core in re.findall(r"\((.*?)\)", side))
        return tuple(tuple(int(name) if name.isdigit() else name for name in core) for core in names)

    return Cores(cores(found[1]), cores(found[2]))


def unwrap_gufunc(value: Any) -> tuple[Any, Cores] | None:
    """Return the function and the cores of what numba's `guvectorize` gives, or None for any other value."""
    if not any(
        cls.__name__ == "GUFunc" and cls.__module__.startswith("numba.") for cls in type(value).__mro__
    ):
        return None
    builder = value.gufunc_builder
    cores, loops, boxed = parse_signature(builder.signature), [], set[tuple[int, ...]]()
    for types in () if value.is_dynamic else builder.nb_func.overloads:
        kinds = getattr(types, "args", types)
        dtypes = [element_type(np.dtype(str(getattr(kind, "dtype", kind)))) for kind in kinds]
        loops.append(tuple(dtype for dtype in dtypes if dtype is not None))
        boxed.add(tuple(k for k, core in enumerate(cores.inputs) if not core and hasattr(kinds[k], "ndim")))
        if len(loops[-1]) < len(dtypes) or len(boxed) > 1:
            raise TypeError(f"{value.__name__} has a signature that kernels cannot take: {types}. Remove it")
    return value.__wrapped__, Cores(cores.inputs, cores.outputs, tuple(loops), next(iter(boxed), ()))
