# test_example_app.py adds this to the example's program, to look at the frozen app from inside.
import importlib.util
import os
import sys


def compile_afresh():
    import colorsys  # the app's own module of that name
    import statistics

    import numpy as np

    import gompute_py as g
    from gompute_py.fingerprint.origins import is_users

    assert is_users(colorsys.twice) and not is_users(statistics.mean) and not is_users(np.full)
    spec = g.map(lambda x: colorsys.twice(np.exp(np.full_like(x, 0))) + x)
    assert spec(np.arange(3.0)).tolist() == [2, 3, 4]


def use_pandas():
    import pandas as pd
    from photo import kernels

    result = kernels.expose(pd.Series([0, 255], index=["a", "b"], dtype="uint8"), gain=1)
    assert result.to_dict() == {"a": 0, "b": 255}


def lack_unused_libraries():
    assert not any(map(importlib.util.find_spec, ["dask", "hatchling", "jax", "torch", "xarray", "ziglang"]))


if probe := os.environ.get("PROBE"):
    globals()[probe]()
print("imported the compiler" if "numba" in sys.modules else "needed no compiler")
