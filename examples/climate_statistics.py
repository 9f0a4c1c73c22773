"""Statistics over time for each cell of a synthetic climate cube. It needs xarray."""

import numpy as np
import xarray as xr

import gompute_py as g

mean = g.mean(skipna=True)
spread = g.std(skipna=True, ddof=1)
warmest = g.argmax(skipna=True)


@g.map(signature="(n),(n)->()")
def trend(value, year):
    """The slope of the least-squares line through the values that are not missing."""
    present = ~np.isnan(value)
    offset = year - np.where(present, year, 0).sum() / present.sum()
    return np.where(present, offset * value, 0).sum() / np.where(present, offset * offset, 0).sum()


def make_cube():
    """Return 40 years of monthly temperatures, which rise fastest at the poles. One in 20 is missing."""
    rng = np.random.default_rng(0)
    months = np.arange("1980-01", "2020-01", dtype="datetime64[M]")
    year = xr.DataArray(1980 + np.arange(len(months)) / 12, {"time": months.astype("datetime64[s]")})
    lat = xr.DataArray(degrees := np.arange(-80.0, 81, 20), {"lat": degrees})
    lon = xr.DataArray(degrees := np.arange(0.0, 360, 30), {"lon": degrees})
    seasons = np.cos(2 * np.pi * (year - 1 / 24)) * lat / -10
    warming = (year - 2000) * (0.02 + 0.03 * (lat / 80) ** 2)
    cube = seasons + warming + 30 - abs(lat) / 2 + np.sin(np.deg2rad(lon))
    cube += rng.normal(0, 0.5, cube.shape)
    return cube.where(rng.random(cube.shape) > 0.05).assign_coords(year=year)


temperature = make_cube()
statistics = xr.Dataset(
    {
        "mean": mean(temperature, dim="time"),
        "spread": spread(temperature, dim="time"),
        "warmest": temperature.time[warmest(temperature, dim="time")].reset_coords(drop=True),
        "trend": trend(temperature, temperature.year, dim="time"),
    }
)
print(statistics.sel(lon=0, drop=True).to_dataframe().to_string(float_format="{:.3f}".format))
