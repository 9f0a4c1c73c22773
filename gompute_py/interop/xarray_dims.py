"""Turns the names of xarray's dimensions into an order of axes for each input, and an `axis=`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gompute_py.core.recipes import Cores
from gompute_py.device.reader import as_array
from gompute_py.dispatch.operation import Core, Key, Split
from gompute_py.interop.request import Request
from gompute_py.ops.axes import with_axes

Dims: TypeAlias = tuple[Hashable, ...]


class Layout(NamedTuple):
    dims: dict[Key, Dims]  # the order of each labelled input's axes, some of which it may lack
    options: dict[str, Any]  # those that replace the caller's
    plain: dict[Key, Any]  # any unlabelled inputs that need more axes
    is_exact: bool = False  # whether the labels must be equal, since a join would mix up two core axes


def _union(groups: Iterable[Iterable[Hashable]]) -> Dims:
    return tuple(dict.fromkeys(dim for dims in groups for dim in dims))


def take_dim(request: Request, given: Mapping[Key, Any]) -> tuple[Request, Dims | None]:
    """Return the request without its `dim=`, and the dimensions that it names, if it names any."""
    if not request.operation.has_dim(request.params):
        return request, None
    dim, request = request.params["dim"], request.with_options(dim=None)
    if dim is None:
        return request, None
    if request.options.get("axis") is not None:
        raise ValueError(f"{request.name} got both dim= and axis=. Pass only one")
    known = _union(value.dims for value in given.values())
    if dim is ...:
        return request, known
    is_one = (
        isinstance(dim, str) or not isinstance(dim, Iterable) or (isinstance(dim, tuple) and dim in known)
    )
    dims = (dim,) if is_one else tuple(dim)
    if isinstance(dim, set | frozenset) and len(dims) > 1 and request.operation.split is not Split.COMBINE:
        raise TypeError(f"{request.name}: the order of dim= matters, and a set has none. Pass a tuple")
    _require(request, dims, known)
    if len(set(dims)) < len(dims):
        raise ValueError(f"{request.name}: dim={dim!r} names a dimension twice. Remove one")
    return request, dims


def _require(request: Request, dims: Dims, known: Dims) -> None:
    if unknown := [dim for dim in dims if dim not in known]:
        raise ValueError(f"{request.name}: no input has the dimension {unknown[0]!r}. Choose among {known}")


def arrange(request: Request, given: Mapping[Key, Any], dims: Dims | None) -> Layout:
    """Return how to pass some labelled arrays, so that the call works along these dimensions."""
    known = _union(value.dims for value in given.values())
    _require(request, dims or (), known)
    if cores := request.operation.cores:
        return _arrange_rows(request, given, dims, cores)
    split, options = request.operation.split, dict[str, Any]()
    if dims is not None:
        if split is Split.CARRY and len(dims) != 1:
            raise ValueError(f"{request.name} runs along one dimension, and dim= names {dims}. Choose one")
        # These count from the end, in case an unlabelled input has more axes.
        places = tuple(known.index(dim) - len(known) for dim in dims)
        options["axis"] = places[0] if len(places) == 1 else places
    elif split is Split.OVERLAP and request.options.get("axis") is None:
        if not (full := [value.dims for value in given.values() if value.ndim == len(known)]):
            raise ValueError(f"{request.name}: no input has all of {known}, so none is the last. Pass dim=")
        known = full[0]
    return Layout(dict.fromkeys(given, known), options, {})


def _arrange_rows(request: Request, given: Mapping[Key, Any], dims: Dims | None, cores: Cores) -> Layout:
    """The core dims stay where the first input has them if `axis=` can say so, and otherwise go last."""
    names = {key: core for key, core in enumerate(cores.inputs) if key in given}
    own = _core_dims(request, given, dims, cores)
    inner = _union(own.values())
    for key, core in own.items():
        if stray := [dim for dim in given[key].dims if dim in inner and dim not in core]:
            raise ValueError(
                f"{request.name}: {stray[0]!r} is a core dimension of one input, and not of "
                f"{request.name_of(key)}, whose dimensions are {given[key].dims}. Choose the core with dim="
            )
        for dim, chunks in zip(given[key].dims, given[key].chunks or (), strict=False):
            if dim in core and len(chunks) > 1:
                raise ValueError(
                    f"{request.path(key)} has its core dimension {dim!r} in {len(chunks)} chunks, and a "
                    f"row must be in one. Rechunk it with {request.name_of(key)}.chunk({{{dim!r}: -1}})"
                )
    _check_pairs(request, names, own)
    known = _union(given[key].dims for key in own)
    outer, first = tuple(dim for dim in known if dim not in inner), max(own.values(), key=len, default=())
    ranks = {len(core) for core in cores.inputs + cores.outputs if core}
    is_chosen = dims is not None or request.options.get("axis") is not None
    order = [dim for dim in known if dim in outer or dim in first]
    places = tuple(map(order.index, first)) if is_chosen and len(ranks) == 1 and first else None

    def placed(outer: Sequence[Any], core: Sequence[Any]) -> tuple[Any, ...]:
        return with_axes(outer, places, core) if places and core else (*outer, *core)

    is_moved = is_chosen and order[len(outer) :] != list(first)
    plain: dict[Key, Any] = {}
    for key, core in enumerate(cores.inputs):
        if key in given or not (core and is_chosen) or key not in request.elements:
            continue
        value = request.inputs[key]
        if (ndim := len(np.shape(value))) == len(core) and places:
            array = value if request.of("dask", {key: value}) else as_array(value, None, request.path(key))
            index = placed([None] * len(outer), [slice(None)] * ndim)
            plain[key] = array.transpose(np.argsort(places))[index]
        elif ndim > len(core) and (ndim != len(order) if places else is_moved):
            raise ValueError(f"{request.path(key)} has no labels to find its core by. Make it a DataArray")
    pairs = {pair for key, core in own.items() for pair in zip(names[key], core, strict=True)}
    options = {"axis": places} if first else {}
    return Layout(
        {key: placed(outer, own.get(key, ())) for key in given}, options, plain, len(pairs) > len(inner)
    )


def _core_dims(
    request: Request, given: Mapping[Key, Any], dims: Dims | None, cores: Cores
) -> dict[Any, Dims]:
    """Return each labelled input's core dimensions, in the signature's order."""
    axes = request.operation.find_axes({key: value.ndim for key, value in given.items()}, request.params)
    names = {key: core for key, core in enumerate(cores.inputs) if key in given}
    if dims is None:
        found = {key: dict(zip(axes.inputs[key], given[key].dims, strict=True)) for key in names}
        return {key: tuple(found[key][axis] for axis in Core.of(core)) for key, core in names.items()}
    slots = list(dict.fromkeys(axis for core in cores.inputs for axis in Core.of(core)))
    is_shared = {len(core) for core in cores.inputs if core} == {len(dims)}
    if len(dims) != len(slots) and not is_shared:
        raise ValueError(
            f"{request.name}: the inputs have the core axes ({', '.join(str(slot.name) for slot in slots)}), "
            f"and dim= names {len(dims)}. Name one dimension for each, in that order"
        )
    own = {}
    for key, core in names.items():
        wanted = dims[: len(core)]
        if len(dims) == len(slots):
            # The vector of "(n,n),(n)->(n)" takes whichever of the matrix's dimensions it has.
            pairs = sorted(zip(slots, dims, strict=True), key=lambda pair: pair[1] not in given[key].dims)
            wanted = tuple([d for slot, d in pairs if slot.name == x.name][x.nth] for x in Core.of(core))
        if lacking := [dim for dim in wanted if dim not in given[key].dims]:
            raise ValueError(
                f"{request.path(key)} lacks the core dimension {lacking[0]!r}. Broadcast it first"
            )
        own[key] = wanted
    return own


def _check_pairs(request: Request, names: Mapping[int, Sequence[str | int]], own: Mapping[int, Dims]) -> None:
    """Raise unless the inputs agree on the dimensions that each name in the signature stands for."""
    for name in _union(names.values()):
        uses = [[dim for n, dim in zip(names[k], own[k], strict=True) if n == name] for k in names]
        most = max(uses, key=len)
        for dims in uses:
            if dims != [dim for dim in most if dim in dims]:
                raise ValueError(
                    f"{request.name}: the core axis {name} is {', '.join(map(repr, most))} in one input and "
                    f"{', '.join(map(repr, dims))} in another. Choose it with dim=, or rename one"
                )
