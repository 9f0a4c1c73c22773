"""Other libraries' bf16 arrays go in without a copy, and come back as they would in any other dtype."""

import importlib

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gompute_py as g
from gompute_py.dispatch.dispatcher import Dispatcher
from tests.support import assert_same_bits

X = np.random.default_rng(0).random(1200).astype(g.bf16)


@g.map
def affine(x):
    return 1 + x * 0.5


def test_torch_tensors(torch, backend, monkeypatch):
    x = torch.rand(4, 5).bfloat16().T
    out = torch.zeros_like(x)
    with g.Kernel(affine, backend) as kernel:
        for turn in range(4):
            if turn == 3:
                monkeypatch.setattr(Dispatcher, "call", None)
            x = x + 1
            result = kernel(x)
            assert result.dtype == torch.bfloat16 and torch.equal(result, 1 + x * 0.5)
            assert kernel(x, out=out) is out and torch.equal(out, result)
        monkeypatch.undo()
        assert kernel(x.half()).dtype == torch.float16
        assert kernel(x.requires_grad_()).requires_grad


def test_torch_shares_memory_in_both_directions(torch):
    tensor = torch.zeros(3, dtype=torch.bfloat16)
    back = torch.from_dlpack(g.from_dlpack(tensor))
    assert (back.dtype, back.data_ptr()) == (torch.bfloat16, tensor.data_ptr())
    assert_same_bits(affine.reference(tensor), np.ones(3, g.bf16))
    g.check(affine, tensor)
    with pytest.raises(TypeError, match="cannot be read"):
        affine(torch._neg_view(tensor))


def test_jax_arrays(jnp, backend):
    x = jnp.asarray(X)
    with g.Kernel(affine, backend) as kernel:
        for _ in range(3):
            result = kernel(x)
            assert type(result) is type(x)
            assert_same_bits(result, 1 + X * 0.5)
        with pytest.raises(ValueError, match="read-only"):
            kernel(x, out=x)
    assert_same_bits(jnp.from_dlpack(g.from_dlpack(x).copy()), X)


def test_labelled_masked_and_chunked_arrays():
    expected = 1 + X * 0.5
    assert_same_bits(affine(pd.Series(X)).to_numpy(), expected)
    assert_same_bits(affine(xr.DataArray(X)).values, expected)
    assert_same_bits(affine(np.ma.array(X, mask=X > 0.5)).filled(0), np.where(X > 0.5, 0, expected))
    total = g.sum()
    assert_same_bits(total(da.from_array(X, 500)).compute(scheduler="sync"), total(X))


def test_a_nullable_column_holds_the_result_as_f32():
    result = g.map(lambda x: g.bf16(x))(pd.Series([0.1, None], dtype="Float64"))
    assert result.dtype == "Float32" and result.tolist() == [float(g.bf16(0.1)), pd.NA]


@pytest.mark.frameworks
def test_a_polars_column_holds_the_result_as_f32():
    pl = importlib.import_module("polars")
    result = pl.DataFrame({"x": [0.1, None]}).select(g.map(lambda x: g.bf16(x))(pl.col("x")))["x"]
    assert result.dtype == pl.Float32 and result.to_list() == [float(g.bf16(0.1)), None]
