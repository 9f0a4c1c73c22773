"""DataArrays, Datasets and Variables: aligned and labelled as xarray's own methods leave them."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from gompute_py.core.recipes import as_tuple
from gompute_py.device.metadata import refuse_metadata, zone_of
from gompute_py.dispatch.operation import Axes, Axis, Core, Kept, Key, Split
from gompute_py.interop import xarray_dims
from gompute_py.interop.request import Request, each_numbered
from gompute_py.interop.xarray_dims import Dims


def call(request: Request) -> Any:
    for key, value in request.of("xarray", request.elements | request.wholes).items():
        has_variables = isinstance(value, xr.Dataset) or request.is_elementwise  # A map takes a DataTree too.
        labels_result = key in request.elements and request.keeps_labels and has_variables
        if not isinstance(value, xr.DataArray | xr.Variable) and not labels_result:
            raise TypeError(
                f"{request.path(key)} is a {type(value).__name__}, and must be one array here. "
                "Pass one of its variables"
            )
        if zone_of(getattr(value, "dtype", None)):
            refuse_metadata(value, request.path(key))
    request = request.replaced({key: v.data for key, v in request.of("xarray", request.wholes).items()})
    if not (given := request.of("xarray", request.elements)):
        return request.result()
    request.refuse_in_place(type(next(iter(given.values()))).__name__)
    for k, value in request.of("pandas", request.elements).items():
        if hasattr(value, "to_xarray"):
            raise TypeError(f"{request.path(k)} has pandas labels beside xarray's. Pass it as .to_xarray()")
    options = xr.get_options()
    join, keep_attrs = options["arithmetic_join"], options["keep_attrs"] is not False
    if request.is_elementwise and request.out is None:
        return _mapped(request, given, join, keep_attrs)
    request, dims = xarray_dims.take_dim(request, given)
    if any(isinstance(value, xr.Dataset) for value in given.values()):
        return _by_variable(request, given, dims, join, keep_attrs)
    return _along_dims(request, given, dims, join, keep_attrs)


def _along_dims(
    request: Request, given: dict[Key, Any], dims: Dims | None, join: str, keep_attrs: bool
) -> Any:
    """Return the result of a call on single arrays that is no map, or that has an `out`."""
    layout = xarray_dims.arrange(request, given, dims)
    given = _align(given, "exact" if layout.is_exact else join)
    if request.operation.split is Split.NEVER:  # A scatter's indices must have every axis.
        given = dict(zip(given, xr.broadcast(*map(xr.DataArray, given.values())), strict=True))
    arrays = {key: _data(value, layout.dims[key]) for key, value in given.items()} | layout.plain
    if "where" in given:  # A mask's own dims add to those of the inputs.
        arrays |= _cover_mask(request, arrays)
    request = request.replaced(arrays).with_options(**layout.options)
    if not request.keeps_labels:
        return request.result()

    ranks = {key: len(np.shape(value)) for key, value in request.elements.items()}
    axes = request.operation.find_axes(ranks, request.params)
    if axes.flattens:
        raise ValueError(f"{request.name} runs along one dimension, and its input has several. Pass dim=")
    names = _name_axes(request, axes, layout.dims)
    joint = _joint([value for key, value in given.items() if key != "where"], given.get("where"), keep_attrs)
    if isinstance(joint, xr.Variable) and request.operation.split is Split.COMBINE:
        joint = xr.DataArray(joint)  # Released programs count on a DataArray from a reduction.

    def labelled(k: int, values: Any) -> Any:
        own = axes.of_result(k)
        found = [_name_of(axis, names, joint.dims) for axis in own]
        if len(set(found)) < len(found):
            raise ValueError(f"{request.name}: a result would have the dimensions {found}. Rename an input's")
        if isinstance(joint, xr.Variable):
            return xr.Variable(found, values, joint.attrs)
        gone = set(joint.dims) - {names[axis] for axis in own if axis in names}
        coords = joint.coords.to_dataset().drop_dims(gone, errors="ignore").coords
        # A new DataArray with no name would take that of its Dask array.
        return xr.DataArray(values, coords, found, attrs=joint.attrs).rename(joint.name)

    return each_numbered(request.result(), labelled)


def _align(given: dict[Key, Any], join: Any) -> dict[Key, Any]:
    """Return the arrays with the same labels. A mask leaves out any label that it lacks."""
    arrays = (value if isinstance(value, xr.DataArray) else xr.DataArray(value) for value in given.values())
    aligned = dict(zip(given, xr.align(*arrays, join=join, copy=False), strict=True))
    if "where" in given and given["where"].dtype == bool != aligned["where"].dtype:
        aligned["where"] = aligned["where"].fillna(False).astype(bool)
    return {key: x.variable if isinstance(given[key], xr.Variable) else x for key, x in aligned.items()}


def _data(array: Any, dims: Dims) -> Any:
    """Return an array's data with these dims, in this order. Those that it lacks have one element."""
    data = getattr(array, "variable", array).transpose(*(dim for dim in dims if dim in array.dims)).data
    if len(dims) == array.ndim:
        return data
    return data[tuple(slice(None) if dim in array.dims else None for dim in dims)]


def _cover_mask(request: Request, arrays: dict[Key, Any]) -> dict[Key, Any]:
    """Return one input broadcast against the mask, if the mask is larger than the inputs."""
    inputs = {
        key: x for key, x in (request.elements | arrays).items() if key != "where" and hasattr(x, "shape")
    }
    shape = np.broadcast_shapes(*(x.shape for x in inputs.values()))
    if (full := np.broadcast_shapes(shape, arrays["where"].shape)) == shape:
        return {}
    labelled = [key for key in inputs if key in arrays][:1]
    return {key: np.broadcast_to(inputs[key], full) for key in labelled}


def _name_axes(request: Request, axes: Axes, dims: Mapping[Key, Dims]) -> dict[Axis, Hashable]:
    """Return the dimension of each axis that a labelled input has."""
    names: dict[Axis, Hashable] = {}
    # The vector of "(n,n),(n)->(n)" may have either of the matrix's dims, so the matrix comes first.
    for key in sorted(dims.keys() & axes.inputs.keys(), key=lambda key: (-len(dims[key]), str(key))):
        for axis, dim in zip(axes.inputs[key], dims[key], strict=True):
            names.setdefault(axis, dim)
    has_axis = request.options.get("axis") is not None
    for key, own in axes.inputs.items():
        unnamed = [axis for axis in own if isinstance(axis, int) and axis not in names]
        if unnamed and (has_axis or any(unnamed[0] in result for result in axes.results)):
            raise ValueError(f"{request.path(key)} has axes that no labelled input has. Make it a DataArray")
    return names


def _name_of(axis: Axis, names: Mapping[Axis, Hashable], taken: Dims) -> Hashable:
    """Return a result's dimension. A new one is named after the signature, and unlike any input's."""
    if (axis := axis.axis if isinstance(axis, Kept) else axis) in names:
        return names[axis]
    core = axis if isinstance(axis, Core) else Core(1, axis)
    name = core.name if isinstance(core.name, str) else f"dim_{core.name}"
    name += f"_{core.nth}" * (core.nth > 0)
    while name in taken:
        name += "_"
    return name


def _joint(inputs: list[Any], mask: Any, keep_attrs: bool) -> Any:
    """Return an array that takes no memory, with the labels that a ufunc of the inputs would have."""

    def nothing(*arrays: Any) -> Any:
        return np.broadcast_to(False, np.broadcast_shapes(*(array.shape for array in arrays)))

    def joined(*arrays: Any) -> Any:
        return xr.apply_ufunc(nothing, *arrays, keep_attrs=keep_attrs, dask="allowed")

    if mask is None:
        return joined(*inputs)
    own, joint = joined(*inputs) if inputs else xr.DataArray(False), joined(*inputs, mask)
    joint.attrs = own.attrs
    return joint.rename(getattr(own, "name", None)) if isinstance(joint, xr.DataArray) else joint


def _by_variable(
    request: Request, given: dict[Key, Any], dims: Dims | None, join: str, keep_attrs: bool
) -> Any:
    """Return a Dataset for each result, with each variable's own result."""
    if request.options.get("axis") is not None:
        raise ValueError(f"{request.name}: the variables of a Dataset have no common axis=. Pass dim=")
    first, *others = (value for value in given.values() if isinstance(value, xr.Dataset))
    if not first.data_vars or any(set(other.data_vars) != set(first.data_vars) for other in others):
        raise ValueError(
            f"{request.name}: the Datasets must have the same variables, and one or more of them"
        )
    results, before = {}, set[Hashable]()
    for name in first.data_vars:
        arrays = {
            key: value[name] if isinstance(value, xr.Dataset) else value for key, value in given.items()
        }
        before.update(*(array.dims for array in arrays.values()))
        try:
            results[name] = _of_variable(request, arrays, dims, join, keep_attrs)
        except Exception as error:
            error.add_note(f"That is for the Dataset's variable {name!r}.")
            raise

    def dataset(k: int, _: Any) -> Any:
        found = xr.Dataset({name: as_tuple(result)[k] for name, result in results.items()})
        # A coordinate that belongs to no variable stays too, unless the call was along it.
        loose = first.coords.to_dataset().drop_dims([*before, *(dims or ())], errors="ignore")
        if dims is None and request.operation.split is Split.COMBINE:
            loose = loose.drop_dims(list(loose.dims))
        found = found.assign_coords(loose.drop_vars([n for n in loose.coords if not loose[n].ndim]).coords)
        return found.assign_attrs(first.attrs if keep_attrs else {})

    return each_numbered(next(iter(results.values())), dataset)


def _of_variable(
    request: Request, arrays: dict[Key, Any], dims: Dims | None, join: str, keep_attrs: bool
) -> Any:
    """To a reduction or a scan, a dimension that a variable lacks has one element."""
    lacking = [dim for dim in dims or () if not any(dim in array.dims for array in arrays.values())]
    if not lacking or request.operation.split not in (Split.COMBINE, Split.CARRY):
        return _along_dims(request, arrays, dims, join, keep_attrs)
    key = next(key for key, value in arrays.items() if isinstance(value, xr.DataArray))
    result = _along_dims(request, arrays | {key: arrays[key].expand_dims(lacking)}, dims, join, keep_attrs)
    return each_numbered(result, lambda _, x: x.isel(dict.fromkeys(lacking, 0), missing_dims="ignore"))


def _mapped(request: Request, given: dict[Key, Any], join: str, keep_attrs: bool) -> Any:
    """xarray must be told how many outputs there are, which only a call shows. So each is labelled alone."""
    results: list[Any] = []  # one for each variable of a Dataset

    def labelled(function: Callable[..., Any]) -> Any:
        return xr.apply_ufunc(
            function,
            *given.values(),
            join=join,
            dataset_join=join,
            dataset_fill_value=float("nan"),
            keep_attrs=keep_attrs,
            dask="allowed",
        )

    def compute(*arrays: Any) -> Any:
        results.append(request.replaced(dict(zip(given, arrays, strict=True))).result())
        return as_tuple(results[-1])[0]

    def replayed(output: int) -> Any:
        values = iter(results)
        return labelled(lambda *arrays: next(values)[output])

    first = labelled(compute)
    if not results or not isinstance(results[0], tuple):
        return first
    return first, *map(replayed, range(1, len(results[0])))
