"""Random raw kernels on the CPU's vectors, against plain Python.

Each kernel is free of races, and mixes the indices that take different routes through the vectoriser. Set
`RANDOM_RAW=100:1000` to try more seeds.
"""

import math
import os
import random

import numpy as np
import pytest

import gompute_py as g
from gompute_cpu.driver import CpuDevice
from tests.conftest import CPU_LEVELS
from tests.raw_support import launch
from tests.support import assert_same_bits

SEEDS = range(*map(int, os.environ.get("RANDOM_RAW", "0:40").split(":")))
ROWS = 3  # the elements of `out` that each thread owns

# How a kernel finds its number along x, and the blocks that suit that way.
WIDE = [(1,), (5,), (32,), (64,), (70,), (96,), (131,), (16, 4), (7, 9), (40, 2), (4, 5, 4), (1, 33)]
PLACES = {
    "grid": ("b.x * size.x + t.x", WIDE),
    "thread": ("t.x + {width} * b.x", WIDE),
    "block": ("b.x", [(1,), (1, 2)]),
}
# Each is a function of an integer, which is mostly one that goes up evenly from thread to thread.
INDICES = [
    *("{} + 1", "{} - 3", "{} - n", "n - {}", "-1 - {}", "2 * {}", "{} * k + 1", "{} // 3", "{} ^ 1", "k"),
    *(
        "g.i32({}) + 2",
        "g.u8(g.i64({} + 200))",
        "g.i8(g.i64({} + 100))",
        "g.u64({})",
        "g.u16({}) << 1",
        "g.i16({}) * -1",
    ),
    *("min({} + 1, n - 1)", "max({} - 2, 0)", "({} + 5) % n", "np.where(k > 1, {}, k)"),
]
TESTS = [
    *("{} < n", "{} >= 17", "40 < {}", "{} <= k", "{} == 33", "{} != 64", "n - {} > 9", "{} * k < 50"),
    *(
        "{} % 3",
        "k > 1",
        "v & 1",
        "v > 20000",
        "g.i8(g.i64({} + 90)) < 3",
        "g.u32(g.i64({} - 20)) < 30",
        "g.u8(g.i64(3 * {})) == 2",
    ),
    *("g.i64({}) + (2**63 - 40) > 0", "g.i64({}) * 2**59 < 1", "g.u64(g.i64({} - 9)) >= 5"),
]
RANGES = [
    *("{}, n, 37", "{}, n, count.x * size.x", "n - {}, 0, -41", "{0}, {0} + 3", "k", "v & 3", "{} % 4"),
    *("{}, 90, 20 * k + 1", "{}, -5, -30 * k - 7", "80, {}, 25"),
]


class Generator:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.cooperates = seed % 2
        place, blocks = PLACES[rng.choice(list(PLACES))]
        self.block = (*rng.choice(WIDE if self.cooperates else blocks), 1, 1)[:3]
        place = PLACES["grid"][0] if self.cooperates else place
        threads = math.prod(self.block)
        self.grid = (rng.randint(1, max(2, 200 // threads)), rng.choice([1, 1, 2]))
        # With two kinds of fault in one run, either may be the one that is raised.
        self.shuffles = self.cooperates and rng.random() < 0.6
        self.is_careless = not self.shuffles and rng.random() < 0.25
        self.returns = not self.shuffles or rng.random() < 0.25
        self.counters = ["i", "i", "me"] + ["here"] * self.cooperates
        self.own = rng.choice(["me + {} * total", f"me * {ROWS} + {{}}", "-1 - me - {} * total"])
        lines = [
            "t, b, size, count = g.thread_idx(), g.block_idx(), g.block_dim(), g.grid_dim()",
            f"i = {place.format(width=self.block[0])}",
            "me = ((b.y * size.z + t.z) * size.y + t.y) * count.x * size.x + i",
            "total, v = len(out) // 3, me",
        ]
        if self.cooperates:
            lines += [
                "here = (t.z * size.y + t.y) * size.x + t.x",
                f"tile, bins = g.shared_array({threads}, out.dtype), g.shared_array({threads}, g.i32)",
                f"plane = g.shared_array(({threads // self.block[0]}, {self.block[0]}), g.i32)",
                "tile[here] = bins[here] = plane[t.z * size.y + t.y, t.x] = 0",
                "g.barrier()",
            ]
        lines += [*self.statements(3, together=self.cooperates), f"out[{self.own.format(0)}] += v % 50"]
        self.source = "\n    ".join(["def kernel(x, out, counts, *, n: int, k: int):", *lines])

    def pick(self, forms):
        return self.random.choice(forms).format(self.random.choice(self.counters))

    def statements(self, depth, together=False, in_loop=False):
        """`together` says that all the block's threads which have not returned run these."""
        kinds = [self.load, self.load, self.store, self.atomic]
        kinds += [self.branch, self.branch, self.for_loop, self.while_loop] * bool(depth)
        kinds += [self.share, self.share, self.common_loop] * (together and depth > 0)
        kinds += [self.shuffle] * 3 * (together and self.shuffles)
        kinds += [self.leave] * (in_loop or self.returns)
        count = self.random.randint(1, 2) + 2 * (depth == 3)
        return [line for _ in range(count) for line in self.random.choice(kinds)(depth, in_loop)]

    def nested(self, depth, **context):
        return [f"    {line}" for line in self.statements(depth - 1, **context)]

    def load(self, depth, in_loop):
        lines = [f"j{(name := self.random.getrandbits(20))} = {self.pick(INDICES)}"]
        guard = "" if self.is_careless else f"if -n <= j{name} < n: "
        return [*lines, f"{guard}v = (3 * v + int(x[j{name}].real)) & 65535"]

    def store(self, depth, in_loop):
        return [f"out[{self.own.format(self.random.randrange(ROWS))}] += v % 50"]

    def atomic(self, depth, in_loop):
        return [f"g.atomic_add(counts, {self.pick(['0', 'v & 7', '{} % 8'])}, v)"]

    def leave(self, depth, in_loop):
        exits = ["break", "continue"] * in_loop + ["return"] * self.returns
        return [f"if {self.pick(TESTS)}: {self.random.choice(exits)}"]

    def branch(self, depth, in_loop):
        other = ["else:", *self.nested(depth, in_loop=in_loop)] * self.random.getrandbits(1)
        return [f"if {self.pick(TESTS)}:", *self.nested(depth, in_loop=in_loop), *other]

    def loop(self, counter, head, depth):
        self.counters += [counter] * 3
        body = self.nested(depth, in_loop=True)
        del self.counters[-3:]
        return [*head, *body]

    def for_loop(self, depth, in_loop):
        bounds = self.random.choice(RANGES).format(self.random.choice(["i", "me"]))
        return self.loop(f"r{depth}", [f"for r{depth} in range({bounds}):"], depth)

    def while_loop(self, depth, in_loop):
        w, change = f"w{depth}", self.random.choice(["50", "count.x * size.x + 20", "31 + k", "25 + i % 7"])
        lines = self.loop(
            w, [f"{w} = {self.pick(['{}', '2 * {}'])}", f"while {w} < n:", f"    {w} += {change}"], depth
        )
        return [*lines, f"v ^= {w} & 255", f"if {w} < n + 9: v += int(x[{w} % n].real)"]

    def common_loop(self, depth, in_loop):
        return [f"for c{depth} in range(k + b.x % 2):", *self.nested(depth, together=True)]

    def share(self, depth, in_loop):
        row = "t.z * size.y + t.y"
        write, read = self.random.choice(
            [
                (
                    "tile[here] = v % 50",
                    self.pick(["tile[here - 1]", "tile[-1 - here]", "tile[k % len(tile)]"]),
                ),
                ("tile[here] = v % 50", "tile[here + 9] if here + 9 < len(tile) else 1"),
                (f"plane[{row}, t.x] = v", self.pick([f"plane[{row}, -t.x]", "plane[t.x % len(plane), 0]"])),
                ("g.atomic_add(bins, v % len(bins), v & 15)", "bins[here]"),
                ("g.atomic_max(bins, 0, v)", "bins[0]"),
            ]
        )
        return [write, "g.barrier()", f"v = (v + int(({read}).real)) & 65535", "g.barrier()"]

    def shuffle(self, depth, in_loop):
        # A mask below this finds a partner in a last group that is not whole.
        limit = min(32, (threads := math.prod(self.block)) & -threads) << (self.random.random() < 0.05)
        mask = self.random.choice([str(self.random.randrange(32)), "k", "v"]) + f" % {min(32, limit)}"
        line = f"v = (v + 3 * int(g.shuffle_xor({self.pick(['v', 'g.f32(v)', 'g.i16(i)'])}, {mask}))) & 65535"
        return self.random.choice([[line], [f"if here // 32 % 2: {line}", f"else: {line}"]])


def outcome(run, x, out, params):
    """Return the arrays that a launch leaves, or the class of its fault."""
    out, counts = out.base.copy()[:: out.strides[0] // out.itemsize], np.zeros(8, np.int64)
    try:
        run(x, out, counts, **params)
    except (IndexError, ValueError) as error:
        return type(error)
    return out.base, counts


@pytest.mark.sampled(every=13)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_kernel_does_what_python_does(monkeypatch, seed):
    made, rng = Generator(seed), np.random.default_rng(seed)
    exec(made.source, namespace := {"g": g, "np": np})
    spec, shape = g.raw(namespace["kernel"]), (made.grid, made.block)
    level = made.random.choice([None, None, *CPU_LEVELS])
    if level in CpuDevice().archs:
        monkeypatch.setattr(CpuDevice, "arch", level)
    kinds = [made.random.choice([g.u8, g.i16, g.i32, g.f32, g.f32, g.i64, g.c64]) for _ in range(2)]

    for step in (1, made.random.choice([1, 2, -1])):
        params = {"n": made.random.choice([9, 100, 150, 700]), "k": made.random.randrange(4)}
        x = rng.integers(0, 100, params["n"] * abs(step)).astype(kinds[0])[::step]
        out = np.zeros(ROWS * math.prod(made.grid + made.block) * abs(step), kinds[1])[::step]
        expected = outcome(spec[shape].reference, x, out, params)
        found = outcome(lambda *args, **params: launch("cpu", spec, *shape, *args, **params), x, out, params)
        if isinstance(expected, type) or isinstance(found, type):
            assert found is expected, made.source
        else:
            for pair in zip(found, expected, strict=True):
                assert_same_bits(*pair, what=made.source)
