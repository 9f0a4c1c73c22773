"""The methods that a map of two inputs has as a ufunc: `reduce`, `accumulate` and `outer`.

The first two are specs of their own. Their code is one form of the map's, so they share its cache and bundle.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gompute_py.api.plugins import FRAMEWORKS, adapter_for
from gompute_py.api.specs import KernelSpec, Options
from gompute_py.core.declaration import Signature, is_array_input
from gompute_py.core.dtypes import DType, ScalarType, short_name, type_of_number
from gompute_py.core.recipes import FOLD
from gompute_py.core.spec import definition_of
from gompute_py.device.host_arrays import can_cast, is_array
from gompute_py.device.parameters import Leaf, number_fields
from gompute_py.device.reader import Reader, as_array
from gompute_py.device.views import View, any_meet
from gompute_py.dispatch.binding import Arguments, Casts, in_python, read_input
from gompute_py.dispatch.call import Call, Scalar
from gompute_py.dispatch.job import Job
from gompute_py.dispatch.operation import Axes, Key, Operation, Split
from gompute_py.dispatch.params import convert_param
from gompute_py.dispatch.reporting import Reporter
from gompute_py.dispatch.rows import launch_rows
from gompute_py.ir.program import Fault
from gompute_py.ops import axes
from gompute_py.ops.casting import read_dtype
from gompute_py.ops.reducing import Reducing, find_reduced_axes, read_reducing
from gompute_py.ops.reference import cast_result, deliver
from gompute_py.plan.values import examine, peek

_MAX_WIDENINGS = 4


def _require_two_inputs(operation: Operation) -> None:
    declared = operation.declaration
    required = [name for name in declared.inputs if name not in declared.defaults]
    if len(required) > 2 or (len(declared.inputs) < 2 and declared.rest is None):
        raise ValueError(
            f"{operation.name}: only a map of two inputs has reduce, accumulate and outer. "
            "Put any other arguments after a '*'"
        )


def can_fold(operation: Operation, signature: Signature) -> bool:
    """Return whether a map's kernel can take its own result as its first input, and any item in its place."""
    dtypes = signature.array_dtypes
    if len(dtypes) != 2 or not all(map(is_array_input, signature.inputs[:2])):
        return False
    interface = operation.entries(replace(signature, form=""))[0].interface
    gives_total = interface.outputs == (dtypes[0],) and not interface.returns_tuple
    return gives_total and can_cast(dtypes[1], dtypes[0], "safe")


class FoldReduce(Operation):
    constructor = "map.reduce"
    split, takes_chunks, takes_records = Split.COMBINE, False, False
    options: tuple[str, ...] = "axis", "dtype", "keepdims", "initial", "where"
    runs = False  # whether it gives every total, or only the last

    @property
    def input_names(self) -> list[str]:
        return ["array"]

    @property
    def input_dtypes(self) -> dict[int, DType | None]:
        return {0: list(self.declaration.inputs_of(2).values())[1]}

    def choose_signature(self, dtypes: Sequence[Any]) -> Signature:
        if not can_fold(self, signature := super().choose_signature(dtypes)):
            raise TypeError(f"{self.name}: the map must give the type of its first input. Name other dtypes")
        return replace(signature, form=FOLD)

    def fewest_elements(self, params: Mapping[str, Any]) -> int:
        return int(params.get("initial") is None)

    def _options(self, ndim: int, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the call's options. As in NumPy, the axis is 0 unless it says otherwise."""
        options = self.options_among(params)
        if not ndim and type(examine(axis := options.get("axis", 0))) is int:
            return options | {"axis": None} if axes.read_axes(self.name, axis, 1) else options
        return {"axis": 0} | options

    def find_axes(self, ranks: Mapping[Key, int], params: Mapping[str, Any]) -> Axes:
        return find_reduced_axes(self.name, ranks, self._options(ranks.get(0, 0), params))

    def bind(self, reader: Reader, inputs: tuple[Any, ...], out: Any, params: Mapping[str, Any]) -> Arguments:
        """Bind the array to both of the map's inputs, in dtypes that let the map take its own result."""
        _require_two_inputs(self)
        if len(inputs) != 1:
            raise TypeError(f"{self.name} takes one array, and got {len(inputs)}. Pass axis= by keyword")
        (first, total), (second, item) = list(self.declaration.inputs_of(2).items())[:2]
        wanted, path = read_dtype(self.name, self.options_among(params)), f"{self.name}: array"
        rule, given = (None if wanted is None else "unsafe"), item if item is not None else wanted
        row, kind = read_input(reader, inputs[0], given, path, None if item is not None else rule)
        if not isinstance(row, View):
            row, kind = read_input(reader, inputs[0], kind.dtype, path)
        assert isinstance(row, View)
        self.find_axes({0: row.ndim}, params)  # A bad axis is reported before anything is compiled.
        dtype = kind.dtype if wanted is None else wanted
        for _ in range(_MAX_WIDENINGS):
            casts = {first: dtype if total is None else total, second: dtype if item is None else item}
            arguments = self.bind_casting(reader, (row, row), params, Casts(casts, rule))
            if len(arguments.arrays) != 2:
                raise TypeError(f"{self.name}: only a number can be passed beside the array")
            interface = self.entries(signature := replace(arguments.signature, form=""))[0].interface
            if interface.returns_tuple:
                raise ValueError(f"{self.name}: the map gives a tuple, and a fold needs one result")
            (dtype,) = interface.outputs
            if can_fold(self, signature) and (wanted is None or wanted == dtype):
                return replace(arguments, signature=replace(signature, form=FOLD))
            if wanted is not None or total is not None or not can_cast(casts[first], dtype, "safe"):
                break
        taken = " and ".join(map(short_name, casts.values()))
        raise TypeError(
            f"{self.name}: the map gives {short_name(dtype)} for {taken}, so it cannot take its own result. "
            "Pass a dtype= that it both takes and gives"
        )

    def _read(
        self, reader: Reader, inputs: tuple[Any, ...], params: Mapping[str, Any]
    ) -> tuple[Reducing, View | None]:
        """Return a call's arguments and options, and the total that it starts from, if it gives one."""
        arguments = self.bind(reader, inputs, None, params)
        options = self._options(next(iter(arguments.arrays.values())).ndim, params)
        request, seed = read_reducing(self.name, arguments, options), None
        if axes.is_given(options, "initial"):
            dtype, path = arguments.signature.array_dtypes[0], f"{self.name}: initial"
            if (seed := _read_initial(reader, options["initial"], dtype, path)).ndim:
                raise ValueError(f"{path} must be one number, and has shape {seed.shape}")
        elif not (self.runs or request.length):
            raise Fault.NO_START.exception(self.name)
        return request, seed

    def plan(self, call: Call, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        request, seed = self._read(call, inputs, params)
        arguments, shape = request.arguments, request.shape if self.runs else request.result_shape
        kernel = call.load(arguments.signature)
        (dtype,), row = kernel.interface.outputs, axes.in_memory(call, list(arguments.arrays.values())[1])
        given = axes.given_results(call, self.name, out, [shape], [dtype])
        (output,) = given or (axes.new_results(call, shape, [dtype], [row]) if shape else [call.zero(dtype)])

        def launch(job: Job) -> None:
            array, start, *mask = job.inputs
            rows = [
                axes.as_rows(call, view.broadcast_to(request.shape), request.reduced)
                for view in (array, *mask)
            ]
            if self.runs:
                written = axes.moved_last(job.outputs[0], request.reduced)
            else:
                totals = request.squeezed(job.outputs[0])
                written = totals.reshaped((*totals.shape, 1), (*totals.strides, 0))
            operands = [
                rows[0],
                seed and start.broadcast_to(request.outer),
                rows[1] if mask else None,
                written,
            ]
            words = [request.length, seed is not None, bool(mask), self.runs]
            launch_rows(call, kernel, job, request.outer, operands, words)

        def make_job(written: Sequence[View]) -> Job:
            read = [row, seed or call.zero(dtype), *request.mask]
            job = call.make_job(shape, read, arguments.leaves, self.block_size, written, not given, launch)
            # An element's arguments depend on those before it, so an error cannot be traced to one.
            return replace(job, report=partial(_report, self, kernel.notices))

        may_refuse = bool(request.mask and seed is None) or (bool(kernel.notices) and any_meet([row], given))
        call.run_map(kernel, [output], call.waits and bool(given) and may_refuse, make_job)
        if out is None:
            return output if shape else Scalar(output)
        return out if call.waits else None

    def reference(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        request, seed = self._read(reader := Reader(), inputs, params)
        arguments, (dtype, item_type) = request.arguments, request.arguments.signature.array_dtypes
        items = in_python(list(arguments.arrays.values())[1], item_type)
        mask = np.broadcast_to(request.mask[0].array() if request.mask else True, request.shape)
        others = list(arguments.inputs.values())[2:]
        values = arguments.rebuild_params(arguments.leaves, lambda leaf: leaf.value.copy())
        totals, results = np.empty(request.shape, dtype), np.empty(request.outer, dtype)
        for outer in np.ndindex(request.outer):
            total = None if seed is None else in_python(seed, dtype)[()]
            for inner in np.ndindex(*(request.shape[k] for k in request.reduced)):
                if mask[index := axes.with_axes(outer, request.reduced, inner)]:
                    result = (
                        items[index]
                        if total is None
                        else self.evaluate([total, items[index], *others], values)
                    )
                    totals[index] = total = cast_result(result, dtype, self.name)
            if total is None and not self.runs:
                raise Fault.NO_START.exception(self.name)
            results[outer] = np.zeros((), dtype) if total is None else total
        del reader  # It has held the memory of each argument that is a number.
        return deliver(totals if self.runs else results.reshape(request.result_shape)[()], out, self.name)


def _read_initial(reader: Reader, value: Any, dtype: DType, path: str) -> View:
    """Return a fold's first total. A number may be rounded, as a parameter may, but must fit."""
    if type_of_number(examine(value := convert_param(value, path))):
        fields = number_fields(Leaf(path, value, ScalarType(dtype)), dtype)
        return View.dense(reader.trace.pack(fields), (), dtype)
    view, _ = read_input(reader, value, dtype, path)
    assert isinstance(view, View)
    return view


def _report(operation: Operation, notices: Any, word: int, *_: int) -> None:
    Reporter(operation, notices)(word)


class FoldAccumulate(FoldReduce):
    constructor = "map.accumulate"
    split, options, runs = Split.CARRY, ("axis", "dtype"), True

    def _options(self, ndim: int, params: Mapping[str, Any]) -> dict[str, Any]:
        options = {"axis": 0} | self.options_among(params)
        if not ndim:
            raise TypeError(f"{self.name} runs along an axis, and got one number. Pass an array")
        given = examine(axis := options["axis"])
        if (ndim if given is None else len(axes.read_axes(self.name, axis, ndim))) != 1:
            raise ValueError(f"{self.name} runs along one axis, and axis is {peek(axis)!r}. Choose one")
        return options

    def find_axes(self, ranks: Mapping[Key, int], params: Mapping[str, Any]) -> Axes:
        return Axes.broadcasting(ranks)._replace(along=super().find_axes(ranks, params).along)


def fold_spec(operation: Operation, name: str) -> KernelSpec:
    """Return a map's `reduce` or `accumulate`."""
    kind, parent = {"reduce": FoldReduce, "accumulate": FoldAccumulate}[name], operation.spec
    options = Options(f"{parent.__name__}.{name}", operation.block_size, operation.dtypes or None, {})
    spec = KernelSpec(kind, operation.function, options, None, operation.declaration)
    own = definition_of(spec)
    own.spec, own.parent, own.builds, own.scopes = parent, parent, operation.builds, operation.scopes
    own.bundled_as = operation.bundled_as
    defaults = {"axis": 0, "dtype": None, "keepdims": False, "initial": None, "where": True}
    keywords = {key: defaults[key] for key in kind.options} | {"out": None}
    keywords |= {
        key: own.declaration.defaults.get(key, inspect.Parameter.empty) for key in own.declaration.params
    }
    first = "array"
    while first in keywords:
        first += "_"
    parameters = [inspect.Parameter(first, inspect.Parameter.POSITIONAL_ONLY)]
    parameters += (
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=x) for key, x in keywords.items()
    )
    vars(spec).update(__doc__=getattr(KernelSpec, name).__doc__, __signature__=inspect.Signature(parameters))
    return spec


def outer_inputs(operation: Operation, first: Any, second: Any) -> tuple[Any, Any]:
    """Return two inputs, of which the first has gained an axis of one element for each of the second's."""
    _require_two_inputs(operation)

    def indexable(value: Any, name: str, declared: DType | None) -> Any:
        library, path = adapter_for(type(value)), f"{operation.name}.outer: {name}"
        if library in ("xarray", "pandas", "polars", "dask_frames") and not hasattr(value, "to_arrow"):
            raise TypeError(
                f"{path} is a {type(value).__name__}, whose labels would be lost. Pass its values"
            )
        if library == "ufunc" and not (hasattr(value, "ndim") and hasattr(value, "__getitem__")):
            raise TypeError(
                f"{path} is a {type(value).__name__}, which cannot be given more axes. Pass an array"
            )
        if library in ("dask", "ma", "ufunc") or (
            is_array(value) and library in (None, *FRAMEWORKS) and hasattr(value, "ndim")
        ):
            return value
        is_weak = declared is not None and (kind := type_of_number(value)) and kind.weak
        return value if is_weak else as_array(value, declared, path)

    declared = operation.declaration.inputs_of(2).items()
    first, second = (indexable(value, *each) for value, each in zip((first, second), declared, strict=False))
    own, added = (getattr(value, "ndim", 0) for value in (first, second))
    return first[(..., *[None] * added)] if own and added else first, second
