"""Reads a caller's arrays as views, and checks those that will be written to."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from gompute_py.core.dtypes import SUPPORTED_NAMES, Array, DType
from gompute_py.core.numbers import cast_array
from gompute_py.core.records import input_type
from gompute_py.device import tensors
from gompute_py.device.context import HOST
from gompute_py.device.exchange import is_on_device, read_capsule
from gompute_py.device.host_arrays import check_cast, convert_sequence, host_view
from gompute_py.device.views import View, overlap, overlaps_itself
from gompute_py.plan.trace import Trace
from gompute_py.plan.values import apply, examine, peek, pin, unpack


class Reader:
    """This class reads host arrays. `Work` extends it to a device's."""

    on_device = False  # whether the caller's arrays must be device arrays

    def __init__(self, trace: Trace | None = None) -> None:
        self.trace = trace or Trace()

    def view(self, value: Any, path: str, written: bool = False) -> View | None:
        """Return a view of the value's own memory, or None if it has none."""
        if isinstance(given := examine(value), View):
            return given
        if type(given) is np.ndarray:
            return View.of_array(value)
        if self.trace.recording and tensors.is_plain_tensor(given):
            host_view(given, path)  # It explains each refusal, for which a plan needs only a guard.
            capsule = tensors.export_host_tensor(self.trace, value, path, self._torch_is_eager)
            return replace(read_capsule(self.trace, capsule, value, HOST), owner=None)
        pin(apply(is_on_device, value))
        array = apply(host_view, value, path)
        return None if examine(array) is None else View.of_array(array)

    @cached_property
    def _torch_is_eager(self) -> bool:
        return tensors.is_eager(self.trace)

    def array(self, value: Any, declared: DType | None, path: str, records: bool = False) -> View:
        """Return a view to read. A list takes the `declared` dtype, and an array keeps its own."""
        if (view := self.view(value, path)) is None:
            converted = apply(convert_sequence, value, declared, path)
            view = View.of_array(converted)
            if input_type(view.dtype) is not None:
                view = self.view(converted, path) or view  # a call on device arrays refuses it
        if input_type(view.dtype) is None:
            is_array = view.ndim or type(peek(value)) is np.ndarray
            found = f"has dtype {view.dtype}" if is_array else f"is a {type(peek(value)).__name__}"
            raise TypeError(f"{path} {found}, and must be an array of: {SUPPORTED_NAMES}")
        if view.dtype.names and not records:
            raise TypeError(f"{path} holds records, and must hold numbers here. Pass each field on its own")
        return view

    def writable(self, value: Any, path: str) -> View:
        if (view := self.view(value, path, written=True)) is None:
            kind = "a device array" if self.on_device else "a NumPy array"
            raise TypeError(f"{path} must be {kind} to be written to, not a {type(peek(value)).__name__}")
        if overlaps_itself(view):
            raise ValueError(f"{path} holds several elements in the same memory. Pass a copy of it")
        if not view.writable:
            raise ValueError(f"{path} is read-only. Pass a writable array, such as a copy of it")
        if tensors.is_tensor(peek(value)):
            self.note_write(value)
        return view

    def note_write(self, tensor: Any) -> None:
        """Tell torch that one of its tensors is about to change."""
        tensors.count_writes(self.trace, [tensor])

    def outputs(self, out: Any, dtypes: Sequence[DType], kernel: str, casting: Any = None) -> list[View]:
        """Return a view of each array in a call's `out`. With no `casting`, it has exactly these dtypes."""
        several = isinstance(examine(out), tuple)
        given = unpack(out) if several else (out,)
        if len(given) != len(dtypes):
            wanted = "one array" if len(dtypes) == 1 else f"a tuple of {len(dtypes)} arrays"
            raise (ValueError if several else TypeError)(f"{kernel}: out must be {wanted}")
        paths = [f"{kernel}: out[{k}]" if several else f"{kernel}: out" for k in range(len(given))]
        views = list(map(self.writable, given, paths))
        for view, dtype, path in zip(views, dtypes, paths, strict=True):
            if casting is None:
                check_result_dtype(view, dtype, path)
            else:
                check_cast(dtype, self.array(view, None, path).dtype, casting, f"{kernel}: the result")
        if any(overlap(a, b) for a, b in combinations(views, 2)):
            raise ValueError(f"{kernel}: the arrays in out overlap. Give each result its own")
        return views

    def copied(self, view: View, dtype: DType, reason: str) -> View:
        """Return a copy in a dtype. A call that may not copy gives the reason."""
        return View.of_array(self.trace.call(cast_array, view.array(), dtype))


def check_result_dtype(view: View, dtype: DType, path: str) -> None:
    if view.dtype != dtype:
        raise TypeError(f"{path} has dtype {view.dtype}, and must have exactly the result's, {dtype}")


def as_array(value: Any, declared: DType | None, path: str) -> Array:
    """Return a host array or a list as an ndarray of a supported dtype, with no copy where it has memory."""
    array: Array = Reader().array(value, declared, path, records=True).array()
    return array
