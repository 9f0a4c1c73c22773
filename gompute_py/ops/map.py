"""`map`: one result for each element."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, overload

from gompute_py.api.specs import KernelSpec, Options, callers_scope
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import DType, short_name
from gompute_py.core.numbers import cast_array
from gompute_py.core.recipes import FOLD, WHERE, as_tuple
from gompute_py.device.backend import LoadedKernel
from gompute_py.device.host_arrays import check_cast
from gompute_py.device.reader import Reader
from gompute_py.device.views import View, any_meet
from gompute_py.dispatch.binding import Arguments, Casts, broadcast_shape
from gompute_py.dispatch.call import Call
from gompute_py.dispatch.operation import IN_REFERENCE, Operation, Split
from gompute_py.ops.casting import choose_casts, read_casting, read_dtype
from gompute_py.ops.derived import Derivable
from gompute_py.ops.folds import can_fold, fold_spec, outer_inputs
from gompute_py.ops.reference import Reference, deliver
from gompute_py.ops.rows.kernel import row_spec
from gompute_py.ops.rows.signatures import parse_signature, unwrap_gufunc
from gompute_py.plan.values import pin


class Map(Derivable):
    constructor = "map"
    split = Split.ELEMENTS
    inlines = fusable = is_stage = True
    options: tuple[str, ...] = "where", "dtype", "casting"
    forms: tuple[str, ...] = (WHERE,)

    @property
    def map_kind(self) -> type[Operation]:
        return Map

    @property
    def is_traceable(self) -> bool:
        return self.inlines

    @property
    def is_differentiable(self) -> bool:
        return self.inlines

    def forms_of(self, signature: Signature) -> Sequence[str]:
        return (*self.forms, FOLD) if self.inlines and can_fold(self, signature) else self.forms

    def _read_casts(self, params: Mapping[str, Any]) -> tuple[DType | None, str | None]:
        options = self.options_among(params)
        return read_dtype(self.name, options), read_casting(self.name, options)

    def bind(self, reader: Reader, inputs: tuple[Any, ...], out: Any, params: Mapping[str, Any]) -> Arguments:
        dtype, rule = self._read_casts(params)
        arguments = self.bind_casting(reader, inputs, params, Casts({}, rule))
        if dtype is not None and rule and (casts := choose_casts(self, arguments, dtype, rule)):
            return self.bind_casting(reader, inputs, params, Casts(casts, rule))
        return arguments

    def delivered_dtypes(self, signature: Signature, empty: bool, params: Mapping[str, Any]) -> Any:
        own, (dtype, _) = self.result_dtypes(signature, empty), self._read_casts(params)
        return own if dtype is None else (dtype,) * len(own) if isinstance(own, tuple) else dtype

    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        arguments, (dtype, rule) = self.bind(call, inputs, out, params), self._read_casts(params)
        kernel = call.load(arguments.signature)
        interface = kernel.interface
        dtypes = list(interface.outputs) if dtype is None else [dtype] * len(interface.outputs)
        if out is not None:
            outputs = call.outputs(out, dtypes, self.name, rule)
        else:
            outputs = [] if call.allocates else [self._in_place(call, inputs, dtypes, rule)]
        shape, fresh = broadcast_shape(arguments.masked_arrays, outputs, self.name), not outputs
        if fresh and not shape:
            pin(call.trace.call(IN_REFERENCE.get))  # there, `call_from_reference` takes such a call
        outputs = outputs or call.new_outputs(shape, dtypes, list(arguments.arrays.values()))
        if all(
            own == wanted == view.dtype
            for own, wanted, view in zip(interface.outputs, dtypes, outputs, strict=True)
        ):
            self._run(call, kernel, arguments, outputs, fresh)
        else:
            self._run_and_cast(call, kernel, arguments, dtypes, outputs, fresh)
        return call.result_of(outputs, out, interface.returns_tuple)

    def _run(
        self, call: Call, kernel: LoadedKernel, arguments: Arguments, outputs: Sequence[View], fresh: bool
    ) -> None:
        """Fill outputs of the kernel's own dtypes. If they are `fresh`, they get zeros outside any mask."""
        interface, arrays = kernel.interface, arguments.operands(kernel.interface)
        masks = [arguments.mask] if arguments.mask else []
        # The element that raises is found afterwards, from inputs that must still be there.
        read = [*arrays, *masks, *(leaf.table for leaf in arguments.leaves if leaf.table)]
        is_staged = bool(interface.notices) and call.waits and not fresh and any_meet(read, outputs)
        if masks:
            arrays += [*masks, *(call.zero(view.dtype) if fresh else view for view in outputs)]
        job = partial(call.make_job, outputs[0].shape, arrays, arguments.leaves, self.block_size, fresh=fresh)
        call.run_map(kernel, outputs, is_staged, job)

    def _run_and_cast(
        self,
        call: Call,
        kernel: LoadedKernel,
        arguments: Arguments,
        dtypes: Sequence[DType],
        outputs: Sequence[View],
        fresh: bool,
    ) -> None:
        """Run the kernel into scratch arrays, and cast those to the call's dtypes and then to its outputs."""
        call.check_may_copy("a result must be cast")
        results = [
            call.scratch(replace(view, dtype=own))
            for view, own in zip(outputs, kernel.interface.outputs, strict=True)
        ]
        mask = None if fresh else arguments.mask
        if mask and any_meet([mask], outputs):
            mask = call.copied(mask, mask.dtype, "")
        self._run(call, kernel, arguments, results, True)
        call.wait()
        for output, dtype, result in zip(outputs, dtypes, results, strict=True):
            if dtype not in (result.dtype, output.dtype):
                call.copy(rounded := call.scratch(replace(result, dtype=dtype)), result)
                result = rounded
            call.copy(output, result, mask)

    def _in_place(
        self, call: Call, inputs: tuple[Any, ...], dtypes: Sequence[DType], rule: str | None
    ) -> View:
        name, names = self.name, list(self.declaration.inputs_of(1))
        required = [each for each in names if each not in self.declaration.defaults]
        if len(required) > 1 or len(inputs) != 1 or len(dtypes) != 1:
            raise TypeError(f"{name}: run() works in place only with one input and one output. Pass out=")
        view, (result,) = call.writable(inputs[0], f"{name}: {names[0]}"), dtypes
        if rule is not None:
            check_cast(result, view.dtype, rule, f"{name}: the result")
        elif view.dtype != result:
            raise TypeError(
                f"{name} gives {short_name(result)}, which cannot replace {view.dtype} in place. Pass out="
            )
        return view

    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        reference, (dtype, rule) = Reference(self, inputs, params, out), self._read_casts(params)
        result = reference.arrays()
        if dtype is not None:
            arrays = tuple(cast_array(array, dtype) for array in as_tuple(result))
            result = arrays if isinstance(result, tuple) else arrays[0]
        return deliver(result, out, self.name, rule, reference.mask)

    def method(self, name: str) -> Any:
        return fold_spec(self, name) if self.inlines else super().method(name)

    def outer_inputs(self, first: Any, second: Any) -> tuple[Any, Any]:
        return outer_inputs(self, first, second) if self.inlines else super().outer_inputs(first, second)

    def call_from_reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        if (
            IN_REFERENCE.get()
            and self.inlines
            and out is None
            and not self.options_among(params)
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
