"""The calls of the sample's kernels. Each takes a function that opens a kernel by name, and their module."""

import hashlib

import numpy as np

from tests.support import edge_values

COUNT = 4099


def anything(dtype, seed, count=COUNT):
    """Return random bits. NumPy's generators would use the platform's C library."""
    return np.frombuffer(hashlib.shake_128(bytes([seed])).digest(count * np.dtype(dtype).itemsize), dtype)


def everyday(dtype, *shape):
    return (anything(np.int32, 0, int(np.prod(shape))) / 2**27).astype(dtype).reshape(shape)


def pairs(dtype):
    """Return two arrays with every pair of edge values, then everyday numbers, and then random bits."""
    edges, ordinary = edge_values(dtype), everyday(np.float64, 2, COUNT)
    ordinary = ordinary if edges.dtype.kind == "f" else ordinary.astype(np.int64)
    return [
        np.concatenate([spread(edges, len(edges)), ordinary[k].astype(dtype), anything(dtype, k + 1)])
        for k, spread in enumerate((np.repeat, np.tile))
    ]


def _on_pairs(name, dtype):
    return lambda kernel, module: kernel(name)(*pairs(dtype))


def _block_sums(kernel, module):
    kernel("block_sums")[50, module.BLOCK](everyday("f4", 50 * module.BLOCK), sums := np.zeros(50, "f4"))
    return sums


CALLS = {
    **{f"arithmetic on {dtype}": _on_pairs("arithmetic", dtype) for dtype in ("f2", "f4", "f8")},
    **{f"functions on {dtype}": _on_pairs("functions", dtype) for dtype in ("f4", "f8")},
    **{f"integers on {dtype}": _on_pairs("integers", dtype) for dtype in ("i1", "u4", "i8")},
    "a transpose and a row": lambda kernel, _: kernel("arithmetic")(
        everyday("f4", 90, 70).T, everyday("f4", 90)
    ),
    "a loop": lambda kernel, _: kernel("escape")((everyday("f4", 2 * COUNT) / 8).view("c8")),
    "constructs": lambda kernel, module: kernel("constructs")(
        everyday("f4", COUNT), line=module.Line(0.5, 3)
    ),
    "a while loop": lambda kernel, _: kernel("newton")(everyday("f4", COUNT)),
    "random numbers": lambda kernel, _: kernel("draws")(np.arange(COUNT), seed=7),
    "a table": lambda kernel, _: kernel("look_up")(anything("u1", 3), table=everyday("f8", 256)),
    "a sum on threads": lambda kernel, _: kernel("total")(everyday("f4", 1_000_003)),
    "a sum along an axis": lambda kernel, _: kernel("total")(everyday("f4", 300, 70), axis=0),
    "a scan": lambda kernel, _: kernel("running")(everyday("f4", 20_001)),
    "a histogram": lambda kernel, _: kernel("counts")(everyday("f4", 300_001)),
    "rows": lambda kernel, _: kernel("softmax")(everyday("f4", 40, 100)),
    "a stencil": lambda kernel, _: kernel("laplace")(everyday("f4", 60, 70)),
    "a raw kernel": _block_sums,
}


def digest(results):
    """Return a digest of the dtypes, shapes and bits of a call's results, in which all NaNs are alike."""
    parts = []
    for array in map(np.asarray, results if isinstance(results, tuple) else [results]):
        parts.append(f"{array.dtype.str}{array.shape}".encode())
        for part in (array.real, array.imag):
            parts += (part != part).tobytes(), np.where(part != part, 0, part).tobytes()
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
