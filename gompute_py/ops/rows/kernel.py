"""The rules of a row kernel: one result, or one row, for each row of the inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from operator import mul
from typing import Any

import numpy as np

from gompute_py.api.specs import KernelSpec, Options, unwrap
from gompute_py.core.declaration import Declaration, Signature, declare
from gompute_py.core.dtypes import Array, DType, ScalarType, element_type, short_name, type_of_number
from gompute_py.core.recipes import UPDATE, Cores, as_tuple
from gompute_py.device.reader import Reader
from gompute_py.device.views import View, any_meet
from gompute_py.dispatch.binding import Arguments
from gompute_py.dispatch.call import Call
from gompute_py.dispatch.job import Job
from gompute_py.dispatch.operation import IN_REFERENCE, Aligned, Axes, Key, Operation, Split
from gompute_py.dispatch.rows import launch_rows
from gompute_py.ir.program import Fault, Interface
from gompute_py.ops import axes
from gompute_py.ops.reference import cast, compiled_interface, deliver
from gompute_py.ops.rows.bfloat_rows import as_python_rows
from gompute_py.ops.rows.shapes import Placing, shown
from gompute_py.plan.values import examine, peek, unpack


class RowKernel(Operation):
    constructor = "map"
    recipe: Cores
    options = "axis", "keepdims"
    split, takes_records = Split.ROWS, False
    fusable = is_stage = True

    @property
    def cores(self) -> Cores:
        return self.recipe

    @property
    def forms(self) -> tuple[str, ...]:  # type: ignore[override]
        return (UPDATE,) if self.recipe.loops else ()

    def fused_recipe(self, first: Declaration | None, last: Declaration | None) -> Cores:
        """A map takes its operands item by item, so all of them have the same core."""
        inputs, outputs = self.recipe.inputs, self.recipe.outputs
        if (first and (len(set(inputs)) > 1 or first.rest)) or (last and len(set(outputs)) > 1):
            raise TypeError(
                f"{self.name} cannot be fused with a map there, since its operands have different core "
                "axes. Call the map inside the row kernel"
            )
        count = len(last.returns) if last and isinstance(last.returns, tuple) else 1
        return Cores(
            inputs[:1] * len(first.inputs) if first else inputs, outputs[:1] * count if last else outputs
        )

    def bind(self, reader: Reader, inputs: tuple[Any, ...], out: Any, params: Mapping[str, Any]) -> Arguments:
        """A function from `guvectorize` sees what `out` holds. If it has no types, `out` gives them."""
        arguments, loops = super().bind(reader, inputs, out, params), self.recipe.loops
        for (name, value), core in zip(arguments.inputs.items(), self.recipe.inputs, strict=True):
            if core and name not in arguments.arrays:
                raise ValueError(
                    f"{self.name}: {name} is {peek(value)!r}, and must have the axes {shown(core)}"
                )
        if loops and self.recipe.loop_for(arguments.signature.inputs) is None:  # type: ignore[arg-type]
            given = ", ".join(map(str, arguments.signature.inputs))
            raise TypeError(
                f"{self.name} has no signature that takes ({given}). Cast the inputs with .astype"
            )
        if loops is None or (loops and out is None):
            return arguments
        if out is None:
            raise TypeError(f"{self.name} was given no types in guvectorize, so it needs out= to have any")
        names = (
            [] if loops else [short_name(element_type(v.dtype) or v.dtype) for v in self._given(reader, out)]
        )
        return replace(arguments, signature=replace(arguments.signature, form=" ".join([UPDATE, *names])))

    def _given(self, reader: Reader, out: Any) -> list[View]:
        """Return the arrays in `out`, before their dtypes are known."""
        given = () if out is None else unpack(out) if isinstance(examine(out), tuple) else (out,)
        if given and len(given) != len(self.recipe.outputs):
            raise ValueError(
                f"{self.name}: out must have {len(self.recipe.outputs)} arrays, and has {len(given)}"
            )
        return [reader.writable(value, f"{self.name}: out") for value in given]

    def _placing(self, params: Mapping[str, Any]) -> Placing:
        return Placing(self.name, self.recipe, self.input_names, self.options_among(params))

    def find_axes(self, ranks: Mapping[Key, int], params: Mapping[str, Any]) -> Axes:
        return self._placing(params).find_axes(ranks)

    def result_dtypes(self, signature: Signature, empty: bool) -> Any:
        dtypes = self._output_dtypes(self.entries(signature)[-1].interface)
        return tuple(dtypes) if len(dtypes) > 1 else dtypes[0]

    def _output_dtypes(self, interface: Interface) -> Sequence[DType]:
        """A kernel whose cores are all small and fixed has an output for each of their items."""
        if interface.rows:
            return interface.outputs
        counts = [0, *(math.prod(map(int, core)) for core in self.recipe.outputs[:-1])]
        return [interface.outputs[first] for first in accumulate(counts)]

    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        arguments = self.bind(call, inputs, out, params)
        shapes = self._placing(params).find_shapes(arguments.arrays, self._given(call, out))
        kernel = call.load(arguments.signature)
        interface, dtypes = kernel.interface, self._output_dtypes(kernel.interface)
        if out is None and not call.allocates:
            raise TypeError(f"{self.name}: a row kernel does not work in place. Pass out=")
        given = axes.given_results(call, self.name, out, shapes.outputs, dtypes)
        arrays = [axes.in_memory(call, view) for view in arguments.arrays.values()]
        outputs = given or [
            axes.new_results(call, shape, [dtype], arrays)[0]
            for shape, dtype in zip(shapes.outputs, dtypes, strict=True)
        ]
        olds = [call.scratch(view) for view in given if self.recipe.loops is not None]
        for old, view in zip(olds, given, strict=False):
            call.copy(old, view)

        def as_rows(inputs: Sequence[View], outputs: Sequence[View]) -> tuple[list[View], list[View]]:
            def of_outputs(views: Sequence[View]) -> list[View]:
                return [shapes.output_row(view, k, self.recipe.outputs[k]) for k, view in enumerate(views)]

            rows = [shapes.input_row(view, k) for k, view in enumerate(inputs[: len(arrays)])]
            return rows + of_outputs(inputs[len(arrays) :]), of_outputs(outputs)

        def launch(job: Job) -> None:
            operands = [view for views in as_rows(job.inputs, job.outputs) for view in views]
            launch_rows(
                call, kernel, job, shapes.outer, operands, [shapes.sizes[n] for n in self.recipe.names]
            )

        def make_job(written: Sequence[View]) -> Job:
            make = partial(
                call.make_job,
                shapes.outer,
                leaves=arguments.leaves,
                block_size=self.block_size,
                fresh=not given,
            )
            if interface.rows:
                return make(inputs=arrays + olds, outputs=written, launch_rows=launch)
            read, stored = (
                [x for row in rows for x in _items(row, len(shapes.outer))]
                for rows in as_rows(arrays + olds, written)
            )
            return make(inputs=read, outputs=stored)

        # The row that raises is found afterwards, from inputs that must still be there.
        may_refuse = bool(interface.rows and interface.rows.checks_lengths and given)
        is_staged = call.waits and (may_refuse or (bool(interface.notices) and any_meet(arrays, given)))
        call.run_map(kernel, outputs, is_staged, make_job)
        return call.result_of(outputs, out, len(outputs) > 1)

    def align(self, reader: Reader, arguments: Arguments, params: Mapping[str, Any]) -> Aligned | None:
        known = {axis for core in self.recipe.inputs for axis in core}
        if self.recipe.loops is not None or not known.issuperset(self.recipe.names):
            return None  # A call on some of its rows would need an `out`.
        shapes = self._placing(params).find_shapes(arguments.arrays, [])
        rows = {name: shapes.input_row(view, k) for k, (name, view) in enumerate(arguments.arrays.items())}
        return Aligned(shapes.outer, rows)

    # In plain Python.

    def _evaluate_row(
        self, inputs: Sequence[Any], params: Mapping[str, Any], outputs: Sequence[Array]
    ) -> list[Any]:
        """Return one row's results. A function from `guvectorize` writes them to the `outputs`."""
        recipe, declared = self.recipe, self.declaration.returns
        if recipe.loops is not None:
            loop = recipe.loop_for([type_of_number(x) or ScalarType(x.dtype) for x in inputs])
            args = (
                [np.asarray(x, dtype)[()] for x, dtype in zip(inputs, loop, strict=False)]
                if loop
                else list(inputs)
            )
            boxed = [np.reshape(x, 1) if k in recipe.boxed else x for k, x in enumerate(args)]
            self.evaluate([*boxed, *(x if x.ndim else x[None] for x in outputs)], params)
            return [output[()] for output in outputs]
        result = self.evaluate(inputs, params)
        results = (
            [result]
            if len(recipe.outputs) == 1 and (recipe.outputs[0] or not isinstance(result, tuple))
            else as_tuple(result)
        )
        if len(results) != len(recipe.outputs):
            raise ValueError(
                f"{self.name} returned {len(results)} results, and its signature has {len(recipe.outputs)}"
            )
        dtypes = declared if isinstance(declared, tuple) else [declared] * len(results)
        return [x if dtype is None else _cast_all(x, dtype) for x, dtype in zip(results, dtypes, strict=True)]

    def call_from_reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        if not IN_REFERENCE.get():
            return NotImplemented
        results = tuple(x[()] for x in as_tuple(self.reference(inputs, out, params)))
        return results if len(results) > 1 else results[0]

    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        arguments = self.bind(reader := Reader(), inputs, out, params)
        shapes = self._placing(params).find_shapes(arguments.arrays, given := self._given(reader, out))
        is_optional = self.recipe.loops is None and math.prod(shapes.outer) > 0
        interface = compiled_interface(self, arguments.signature, is_optional)
        dtypes = self._output_dtypes(interface) if interface else [np.dtype(object)] * len(shapes.outputs)
        results = [np.zeros(shape, dtype) for shape, dtype in zip(shapes.outputs, dtypes, strict=True)]
        for result, view in zip(results, given, strict=False):
            result[...] = view.array()
        targets = [
            np.moveaxis(result, found, range(-len(found), 0)) if core else result.squeeze(tuple(found))
            for result, found, core in zip(results, shapes.output_axes, self.recipe.outputs, strict=True)
        ]
        pairs = enumerate(zip(arguments.arrays.items(), arguments.signature.array_dtypes, strict=True))
        rows = {name: shapes.input_row(view, k).array().astype(dtype) for k, ((name, view), dtype) in pairs}
        for row in rows.values():
            row.flags.writeable = False
        values = arguments.rebuild_params(arguments.leaves, lambda leaf: leaf.value.copy())
        for index in np.ndindex(shapes.outer):
            own = arguments.inputs | {name: as_python_rows(row)[index] for name, row in rows.items()}
            places = [target[(*index, ...)] for target in targets]
            try:
                for place, item in zip(
                    places, self._evaluate_row(list(own.values()), values, places), strict=True
                ):
                    if np.shape(item) != place.shape:
                        raise Fault.RESULT_SHAPE.exception(self.name)
                    place[...] = _cast_all(item, place.dtype) if interface else item
            except Exception as error:
                error.add_note(f"in {self.name}.reference, at index {index}: {own}")
                raise
        if not interface:
            results = [np.array(result.tolist()) for result in results]
        return deliver(tuple(results) if len(results) > 1 else results[0], out, self.name)


def _items(row: View, rank: int) -> list[View]:
    """Return a view over the outer axes for each item of a core of fixed size."""
    outer = row.reshaped(row.shape[:rank], row.strides[:rank])
    offsets = (sum(map(mul, index, row.strides[rank:])) for index in np.ndindex(*map(peek, row.shape[rank:])))
    return [replace(outer, address=outer.address + offset) for offset in offsets]


def _cast_all(value: Any, dtype: DType) -> Any:
    with np.errstate(all="ignore"):
        return np.array([cast(item, dtype) for item in np.ravel(value)], dtype).reshape(np.shape(value))[()]


def row_spec(function: Any, cores: Cores, options: Options) -> KernelSpec:
    """Return a row kernel. A function from `guvectorize` also has an argument for each output."""
    function, casts = unwrap(function)
    name = options.name or function.__name__
    declaration = declare(function, name, options.scope, rows=True).with_casts(casts)
    expected = len(cores.inputs) + len(cores.outputs) * (cores.loops is not None)
    if declaration.rest or len(declaration.inputs) != expected:
        raise ValueError(
            f"the signature has {len(cores.inputs)} inputs, and {name} takes "
            f"({', '.join(declaration.inputs)}). Give each input its core axes, with () for a number, and "
            "put parameters after a '*'"
        )
    if cores.loops is not None:
        inputs = dict.fromkeys(islice(declaration.inputs, len(cores.inputs)))
        declaration = replace(declaration, inputs=inputs, returns=None)
        if options.dtypes is None:
            options = options._replace(dtypes=[loop[: len(cores.inputs)] for loop in cores.loops])
    return KernelSpec(RowKernel, function, options, cores, declaration)
