"""The workloads' data, and the constants that every contender shares."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import numpy as np

from benchmarks.contenders import OURS

Calls = dict[str, Callable[[], object]]
# Each library's module has a `prepare(name, inputs)` that returns the library's ways to run a workload.
LIBRARIES = (OURS, "numpy", "bottleneck", "numba", "jax", "torch")

ALPHA = 0.125  # the weight of the newest value in a moving average
# Linear sRGB to XYZ, with each row divided by the D65 white point.
TO_XYZ = ((0.433953, 0.376219, 0.189828), (0.212671, 0.715160, 0.072169), (0.017758, 0.109477, 0.872766))
# The usual integer approximation of a Gaussian. It is not separable, so every contender adds 25 products.
_HALF = [[1, 4, 7, 4, 1], [4, 16, 26, 16, 4]]
WEIGHTS = np.array([*_HALF, [7, 26, 41, 26, 7], *_HALF[::-1]], np.float32) / 273


def _normal(rng, shape):
    return rng.standard_normal(shape, np.float32)


def _uniform(rng, shape):
    return rng.random(shape, np.float32)


def _temperatures(rng, shape):
    """Return temperatures in kelvin, of which a tenth are missing."""
    return np.where(_uniform(rng, shape) < 0.1, np.float32("nan"), 280 + 10 * _normal(rng, shape))


class Workload(NamedTuple):
    shape: tuple[int, ...]
    draw: Callable[..., np.ndarray] = _normal
    inputs: int = 1
    tolerance: float = 2e-5  # as a fraction of the largest result

    def data(self, scale: float = 1) -> list[np.ndarray]:
        """Return the inputs, with the length of their first axis multiplied by `scale`."""
        rng, shape = np.random.default_rng(0), (max(16, round(self.shape[0] * scale)), *self.shape[1:])
        return [self.draw(rng, shape) for _ in range(self.inputs)]


_CUBE = 256, 180, 360  # time, latitude and longitude
WORKLOADS = {
    "row_sums": Workload((16384, 1024), _uniform),
    "column_sums": Workload((16384, 1024), _uniform),
    "nanvar_over_time": Workload(_CUBE, _temperatures),
    "argmax": Workload((16384, 1000), tolerance=0),
    # Contenders that add from left to right drift this far.
    "cumsum_flat": Workload((1 << 24,), tolerance=1e-3),
    "cumsum_rows": Workload((4096, 4096)),
    "softmax": Workload((16384, 1024)),
    "cosine_distance": Workload((11000, 768), inputs=2),
    "moving_average_rows": Workload((4096, 4096)),
    "moving_average_over_time": Workload(_CUBE),
    "rgb_to_lab": Workload((2048, 2736, 3), _uniform),
    "blur": Workload((4096, 4096), _uniform),  # the nearest pixel stands in for one beyond the edge
}


def prepare(library: str, name: str, inputs: list[np.ndarray]) -> Calls:
    """Return the library's calls by their labels. Each call allocates its result and returns it."""
    return import_module(f"{__package__}.with_{library}").prepare(name, inputs)
