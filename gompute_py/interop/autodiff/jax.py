"""Takes over the calls on JAX's tracers. A call on plain arrays needs no adapter."""

from typing import Any

import jax

from gompute_py.interop.autodiff.calls import has_number_params
from gompute_py.interop.request import Request


def call(request: Request) -> Any:
    is_traced = any(isinstance(x, jax.core.Tracer) for x in request.arguments.values())
    if not (request.operation.is_traceable and request.out is None and request.method is None):
        if is_traced:
            raise TypeError(
                f"JAX cannot trace this call of {request.spec!r}. It can trace a map of elements or a "
                "reduction, with no out=. Make the call outside the transformed function"
            )
        return NotImplemented
    if not (is_traced or has_number_params(request, jax.Array)):
        return NotImplemented
    # The primitive needs a recent JAX, and a plain call does not.
    from gompute_py.interop.autodiff import jax_primitive

    return jax_primitive.call(request)
