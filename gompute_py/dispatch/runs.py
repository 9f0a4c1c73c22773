"""Copies between a run of a host view's elements, in C order, and a flat array."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gompute_py.core.dtypes import Array
from gompute_py.core.numbers import copy_cast
from gompute_py.device.views import View


def flat_run(view: View, indices: range) -> Array | None:
    """Return the run itself as a flat array, or None if the view is not contiguous memory."""
    if view.is_index or not view.is_dense():
        return None
    run: Array = np.asarray(view.array()).reshape(-1)[indices.start : indices.stop]
    return run


def read_run(view: View, indices: range, values: Array) -> None:
    """Cast a run into `values`."""
    for own, part in _parts(view, indices, values):
        copy_cast(part, own)


def write_run(view: View, indices: range, values: Array) -> None:
    for own, part in _parts(view, indices, values):
        own[...] = part


def _parts(view: View, indices: range, values: Array) -> Iterator[tuple[Array, Array]]:
    """Cut a run into boxes. Yield each as an array of the view's elements, and as a part of `values`."""
    if (run := flat_run(view, indices)) is not None:
        yield run, values
        return
    shape, position = view.shape, indices.start
    while position < indices.stop:
        corner = [int(i) for i in np.unravel_index(position, shape)]
        # Find the outermost axis along which whole slabs can be taken from here.
        for axis in range(len(shape)):
            slab = math.prod(shape[axis + 1 :])
            if position % slab == 0 and position + slab <= indices.stop:
                break
        count = min((indices.stop - position) // slab, shape[axis] - corner[axis])
        extents = (*[1] * axis, count, *shape[axis + 1 :])
        address = view.address + sum(i * stride for i, stride in zip(corner, view.strides, strict=True))
        box = replace(view, address=address, shape=extents, source=None).array()
        yield box, values[position - indices.start :][: count * slab].reshape(extents)
        position += count * slab
