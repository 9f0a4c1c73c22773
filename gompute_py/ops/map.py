"""`map`: one result for each element."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, overload

from gompute_py.api.specs import KernelSpec, Options, callers_scope
from gompute_py.core.dtypes import short_name
from gompute_py.device.views import View, any_meet
from gompute_py.dispatch.binding import broadcast_shape
from gompute_py.dispatch.call import Call
from gompute_py.dispatch.operation import IN_REFERENCE, Operation, Split
from gompute_py.ir.program import Interface
from gompute_py.ops.reference import Reference, deliver
from gompute_py.ops.rows.kernel import row_spec
from gompute_py.ops.rows.signatures import parse_signature, unwrap_gufunc
from gompute_py.plan.values import pin


class Map(Operation):
    constructor = "map"
    split = Split.ELEMENTS
    inlines = fusable = is_stage = True

    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        arguments = self.bind(call, inputs, out, params)
        kernel = call.load(arguments.signature)
        interface, arrays = kernel.interface, list(arguments.arrays.values())
        if out is not None:
            outputs = call.outputs(out, interface.outputs, self.name)
        else:
            outputs = [] if call.allocates else [self._in_place(call, inputs, interface)]
        shape, fresh = broadcast_shape(arguments.arrays, outputs, self.name), not outputs
        if fresh and not shape:
            pin(call.trace.call(IN_REFERENCE.get))  # there, `call_from_reference` takes such a call
        outputs = outputs or call.new_outputs(shape, interface.outputs, arrays)
        # The element that raises is found afterwards, from inputs that must still be there.
        read = [*arrays, *(leaf.table for leaf in arguments.leaves if leaf.table)]
        is_staged = bool(interface.notices) and call.waits and not fresh and any_meet(read, outputs)
        job = partial(call.make_job, shape, arrays, arguments.leaves, self.block_size, fresh=fresh)
        call.run_map(kernel, outputs, is_staged, job)
        return call.result_of(outputs, out, interface.returns_tuple)

    def _in_place(self, call: Call, inputs: tuple[Any, ...], interface: Interface) -> View:
        name, names = self.name, list(self.declaration.inputs_of(1))
        required = [each for each in names if each not in self.declaration.defaults]
        if len(required) > 1 or len(inputs) != 1 or len(interface.outputs) != 1:
            raise TypeError(f"{name}: run() works in place only with one input and one output. Pass out=")
        view, (result,) = call.writable(inputs[0], f"{name}: {names[0]}"), interface.outputs
        if view.dtype != result:
            raise TypeError(
                f"{name} gives {short_name(result)}, which cannot replace {view.dtype} in place. Pass out="
            )
        return view

    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        return deliver(Reference(self, inputs, params, out).arrays(), out, self.name)

    def call_from_reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        if (
            IN_REFERENCE.get()
            and self.inlines
            and out is None
            and not (call := Reference(self, inputs, params)).shape
        ):
            return call.scalars()
        return NotImplemented


@overload
def map(
    function: Callable[..., Any],
    /,
    *,
    signature: str | None = None,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec: ...
@overload
def map(
    *,
    signature: str | None = None,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> Callable[[Callable[..., Any]], KernelSpec]: ...
def map(
    function: Callable[..., Any] | None = None,
    /,
    *,
    signature: str | None = None,
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec | Callable[[Callable[..., Any]], KernelSpec]:
    """Make a spec that applies a function to each element of its inputs, which broadcast as in NumPy.

    This works as a decorator, with or without options. Nothing is compiled until the spec is used. A call of
    the spec returns an array, or a tuple of arrays if the function returns a tuple.

    Args:
        function: The kernel. Its positional arguments are elements, and its keyword-only arguments are
            parameters, which have one value for the whole call.
        signature: A generalised ufunc's signature, such as `"(n),(n)->()"`. With one, the function takes and
            returns whole rows, and a call also takes `axis` and `keepdims`. A function from
            `numba.guvectorize` brings its own signature.
        name: The name in messages and profilers. The default is the function's name.
        block_size: The number of threads in a GPU block, from 1 to 1024. Results never depend on it.
        dtypes: The types of the unannotated inputs to compile for when a handle opens or a bundle is built.
            Each entry is one dtype for all of those inputs, or a tuple with one for each.
    """
    options = Options(name, block_size, dtypes, callers_scope())
    cores = None if signature is None else parse_signature(signature)

    def make(function: Callable[..., Any]) -> KernelSpec:
        if gufunc := unwrap_gufunc(function):
            if cores and (cores.inputs, cores.outputs) != (gufunc[1].inputs, gufunc[1].outputs):
                raise ValueError(
                    f"{function.__name__} has another signature of its own. Leave out signature="
                )
            return row_spec(*gufunc, options)
        return row_spec(function, cores, options) if cores else KernelSpec(Map, function, options)

    return make if function is None else make(function)
