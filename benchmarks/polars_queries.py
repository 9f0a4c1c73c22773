"""The haversine distance as a Polars expression: our kernel against the same formula in Polars' own."""

import argparse
import math
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

import gompute_py as g
from benchmarks.timing import compare

EARTH_KM = 6371.0
NAMES = "lat1", "lon1", "lat2", "lon2"
LEAST_GAIN, LEAST_KEPT = 3, 0.5  # against Polars, and with nulls against our own speed without them


@g.map
def haversine(lat1, lon1, lat2, lon2):
    lat1, lon1, lat2, lon2 = math.radians(lat1), math.radians(lon1), math.radians(lat2), math.radians(lon2)
    a = math.sin((lat2 - lat1) / 2) ** 2 + math.cos(lat1) * math.cos(lat2) * math.sin((lon2 - lon1) / 2) ** 2
    return 2 * EARTH_KM * math.asin(math.sqrt(a))


def in_polars(*columns: pl.Expr) -> pl.Expr:
    lat1, lon1, lat2, lon2 = (column.radians() for column in columns)
    a = ((lat2 - lat1) / 2).sin() ** 2 + lat1.cos() * lat2.cos() * ((lon2 - lon1) / 2).sin() ** 2
    return 2 * EARTH_KM * a.sqrt().arcsin()


def trips(rows: int, nulls: float) -> pl.DataFrame:
    """Each column has its own nulls, in random rows."""
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({name: rng.uniform(-1, 1, rows) * (90 if "lat" in name else 180) for name in NAMES})
    kept = (pl.when(pl.Series(rng.random(rows) >= nulls)).then(name).alias(name) for name in NAMES)
    return frame.with_columns(kept).rechunk() if nulls else frame


def collect(frame: pl.DataFrame, formula: Any, engine: Any) -> pl.DataFrame:
    return frame.lazy().select(km=formula(*map(pl.col, NAMES))).collect(engine=engine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    frames = {"no nulls": trips(arguments.rows, 0), "10% nulls": trips(arguments.rows, 0.1)}
    print(f"Polars {pl.__version__}, {pl.thread_pool_size()} threads, {arguments.rows:,} rows, in us")
    print("| engine | columns | gompute-py | Polars | Polars / ours | our speed kept |")
    print("|---|---|--:|--:|--:|--:|")
    misses = []
    for engine in ("streaming", "in-memory"):
        calls = {
            f"{kind} {who}": partial(collect, frame, formula, engine)
            for kind, frame in frames.items()
            for who, formula in (("ours", haversine), ("theirs", in_polars))
        }
        for kind in frames:
            assert_frame_equal(calls[f"{kind} ours"](), calls[f"{kind} theirs"](), rel_tol=1e-9)
        times = compare(calls, arguments.rounds, every_round=True)
        for kind in frames:
            ours, theirs = times[f"{kind} ours"], times[f"{kind} theirs"]
            gain, kept = theirs.median / ours.median, times["no nulls ours"].median / ours.median
            print(f"| {engine} | {kind} | {ours} | {theirs} | {gain:.1f} | {kept:.2f} |")
            if kept < LEAST_KEPT or (kind == "no nulls" and gain < LEAST_GAIN):
                misses.append(f"{engine}, {kind}")
    if misses:
        raise SystemExit(f"These miss their targets: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
