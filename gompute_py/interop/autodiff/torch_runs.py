"""Runs a step on tensors that have memory, where they are."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from gompute_py.api.specs import runner_of_spec
from gompute_py.core.dtypes import ELEMENT_TYPES, SUPPORTED_NAMES, DType, bfloat16, is_bfloat16
from gompute_py.core.recipes import as_tuple
from gompute_py.device.exchange import to_library
from gompute_py.dispatch.dispatcher import Mode
from gompute_py.interop.autodiff.framework import Framework, Shape
from gompute_py.interop.autodiff.steps import Step

_QUEUED = Mode(waits=False, is_operator=True)
_is_on_host = attrgetter("is_cpu")
_OUR_TYPES = {getattr(torch, dtype.name): dtype for dtype in ELEMENT_TYPES}


class Tensors(Framework):
    """torch's side of the rules of a step. It runs a step at once, and a subclass records it."""

    def dtype_of(self, array: Any) -> DType:
        if array.dtype == torch.bfloat16:
            return bfloat16()
        if array.dtype not in _OUR_TYPES:
            raise TypeError(f"a tensor has dtype {array.dtype}, and must have one of: {SUPPORTED_NAMES}")
        return _OUR_TYPES[array.dtype]

    def cast(self, array: Any, like: Any) -> Any:
        is_alike = array.dtype == like.dtype and array.device == like.device
        return array if is_alike else array.to(like.device, like.dtype)

    def broadcast_to(self, array: Any, shape: Shape) -> Any:
        return torch.as_tensor(array).expand(shape)

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        try:
            return tuple(torch.broadcast_shapes(*shapes))
        except RuntimeError as error:
            raise ValueError(str(error)) from None

    def divide(self, array: Any, count: Any) -> Any:
        wide = array.to(torch.promote_types(array.dtype, torch.float32))
        return (wide / count.to(array.device)).to(array.dtype)

    def new_results(self, step: Step, tensors: Sequence[Any]) -> list[Any]:
        """Return empty results, laid out as the first tensor of their shape is. A fake call's must match."""
        dtypes = [getattr(torch, dtype.name) for dtype in as_tuple(step.results(self, tensors).dtypes)]
        shape, device = step.geometry(self, [each.shape for each in tensors]).result, _device_of(tensors)
        like = next((each for each in tensors if each.ndim == len(shape) > 1 and each.shape == shape), None)
        if like is None:
            return [torch.empty(shape, dtype=dtype, device=device) for dtype in dtypes]
        return [torch.empty_like(like, dtype=dtype, device=device) for dtype in dtypes]

    def fill(self, step: Step, tensors: Sequence[Any]) -> list[Any]:
        """Return a step's results in torch's own memory. On a GPU, the work is only queued."""
        tensors = list(map(_plain, tensors))
        inputs, params = step.arguments(tensors)
        outputs = self.new_results(step, tensors)
        for output in outputs if step.skips_elements else ():
            output.zero_()
        stream = current_stream(outputs[0])
        # Nobody would ask for the fault of a kernel that was only queued.
        if stream is None or step.results(self, tensors).can_fail:
            step.spec(*inputs, out=tuple(outputs), **params)
        else:
            runner_of_spec(step.spec).run(_QUEUED, inputs, tuple(outputs), params, stream)
        return outputs

    def apply(self, step: Step, arrays: Sequence[Any]) -> Sequence[Any]:
        if not all(map(_is_on_host, arrays)):
            return self.fill(step, arrays)
        # A plain call has less to work out, and NumPy gives a large result huge pages, as torch does not.
        inputs, params = step.arguments(map(_plain, arrays))
        if type(result := step.spec(*inputs, **params)) is torch.Tensor:
            return (result,)
        return [x if type(x) is torch.Tensor else _from_numpy(x) for x in as_tuple(result)]


AT_ONCE = Tensors()


def _from_numpy(result: Any) -> Any:
    array = np.asarray(result)
    return to_library("torch", array) if is_bfloat16(array.dtype) else torch.from_numpy(array)


def current_stream(tensor: Any) -> int | None:
    """Return the handle of torch's current stream on a tensor's device, or None on the CPU."""
    return None if tensor.is_cpu else int(torch.cuda.current_stream(tensor.device).cuda_stream)


def _device_of(tensors: Sequence[Any]) -> Any:
    """As in torch, a number in a host tensor may go with a GPU's tensors."""
    return next((each.device for each in tensors if not each.is_cpu), tensors[0].device)


def _plain(tensor: Any) -> Any:
    """Return a tensor whose memory is all that there is to it."""
    tensor = tensor.detach()
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor
