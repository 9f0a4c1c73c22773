"""The workloads under `jax.jit`. The inputs are on the device already."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.axes.workloads import ALPHA, TO_XYZ, WEIGHTS, Calls

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)


def cosine_distance(a, b):
    return 1 - (a * b).sum(1) / jnp.sqrt((a * a).sum(1) * (b * b).sum(1))


def moving_average(x):
    def step(level, value):
        level += ALPHA * (value - level)
        return level, level

    return jax.lax.scan(step, x[0], x)[1]


def rgb_to_lab(rgb):
    linear = jnp.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    mixed = (sum(weight * linear[..., k] for k, weight in enumerate(row)) for row in TO_XYZ)
    # XLA's cbrt is slower than its power.
    x, y, z = (jnp.where(t > 0.008856, t ** (1 / 3), 7.787 * t + 16 / 116) for t in mixed)
    return jnp.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], axis=-1)


def blur(a):
    (height, width), padded = a.shape, jnp.pad(a, 2, "edge")
    return sum(weight * padded[i : i + height, j : j + width] for (i, j), weight in np.ndenumerate(WEIGHTS))


FUNCTIONS = {
    "row_sums": partial(jnp.sum, axis=1),
    "column_sums": partial(jnp.sum, axis=0),
    "nanvar_over_time": partial(jnp.nanvar, axis=0),
    "argmax": partial(jnp.argmax, axis=1),
    "cumsum_flat": jnp.cumsum,
    "cumsum_rows": partial(jnp.cumsum, axis=1),
    "softmax": jax.nn.softmax,
    "cosine_distance": cosine_distance,
    "moving_average_rows": jax.vmap(moving_average),
    "moving_average_over_time": moving_average,
    "rgb_to_lab": rgb_to_lab,
    "blur": blur,
}


def prepare(name: str, inputs) -> Calls:
    compiled, arrays = jax.jit(FUNCTIONS[name]), [jax.device_put(x) for x in inputs]
    return {"jax": lambda: compiled(*arrays).block_until_ready()}
