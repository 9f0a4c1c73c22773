"""The workloads in torch, eager and under `torch.compile` with static shapes."""

import os
from functools import partial

import torch
from torch.nn import functional

from benchmarks.axes.workloads import ALPHA, TO_XYZ, WEIGHTS, Calls

# With this torch asks for huge pages, as NumPy does. Otherwise a large result's page faults dominate.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
_TAPS = [(i, j, weight) for i, row in enumerate(WEIGHTS.tolist()) for j, weight in enumerate(row)]


def nanvar_over_time(x):
    return (x - x.nanmean(0)).square().nanmean(0)


def cosine_distance(a, b):
    return 1 - (a * b).sum(1) / torch.sqrt((a * a).sum(1) * (b * b).sum(1))


def cosine_distance_by_norms(a, b):
    products = torch.einsum("ij,ij->i", a, b)
    return 1 - products / (torch.linalg.vector_norm(a, dim=1) * torch.linalg.vector_norm(b, dim=1))


def moving_average(x):
    y = torch.empty_like(x)
    level = x[0]
    for value, out in zip(x, y, strict=True):
        level = torch.lerp(level, value, ALPHA, out=out)
    return y


def rgb_to_lab(rgb):
    linear = torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    mixed = [row[0] * linear[..., 0] + row[1] * linear[..., 1] + row[2] * linear[..., 2] for row in TO_XYZ]
    x, y, z = [torch.where(t > 0.008856, t ** (1 / 3), 7.787 * t + 16 / 116) for t in mixed]
    return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], dim=-1)


def _pad(a):
    return functional.pad(a[None, None], (2, 2, 2, 2), mode="replicate")


def blur(a):
    (height, width), padded = a.shape, _pad(a)[0, 0]
    return sum(weight * padded[i : i + height, j : j + width] for i, j, weight in _TAPS)


# The recurrences are left out, since `torch.compile` would unroll their hundreds or thousands of steps.
COMPILED = {
    "row_sums": lambda x: x.sum(1),
    "column_sums": lambda x: x.sum(0),
    "nanvar_over_time": nanvar_over_time,
    "argmax": lambda x: x.argmax(1),
    "cumsum_flat": lambda x: x.cumsum(0),
    "cumsum_rows": lambda x: x.cumsum(1),
    "softmax": lambda x: x.softmax(1),
    "cosine_distance": cosine_distance,
    "rgb_to_lab": rgb_to_lab,
    "blur": blur,
}
EAGER = COMPILED | {
    "cosine_distance": cosine_distance_by_norms,
    "moving_average_rows": lambda x: moving_average(x.T.contiguous()).T,
    "moving_average_over_time": moving_average,
    "blur": lambda a: functional.conv2d(_pad(a), torch.from_numpy(WEIGHTS)[None, None])[0, 0],
}


def prepare(name: str, inputs) -> Calls:
    tensors = [torch.from_numpy(x) for x in inputs]
    calls = {"torch": partial(EAGER[name], *tensors)}
    if name in COMPILED:
        torch.compiler.reset()
        compiled = torch.compile(COMPILED[name], fullgraph=True, dynamic=False)
        calls["torch.compile"] = partial(compiled, *tensors)
    return calls
