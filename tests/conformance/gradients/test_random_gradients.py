"""Random kernels have the derivatives of torch's autograd. RANDOM_GRADIENTS=first:last runs other seeds."""

import functools
import os
import random

import numpy as np
import pytest

import gompute_py as g
from tests.support import assert_same_bits, run

SEEDS = range(*map(int, os.environ.get("RANDOM_GRADIENTS", "0:24").split(":")))
# Each is defined for all reals, and keeps its result small.
UNARY = ["m.sin({})", "m.tanh({})", "m.arctan({})", "m.arcsinh({})", "m.exp(m.cos({}))", "abs({})", "(-{})"]
UNARY += ["m.log1p(abs({}))", "m.sqrt(1 + {} ** 2)", "m.floor({})", "m.clip({}, -0.5, 1.0)", "helper({})"]
BINARY = ["({} + {})", "({} - {})", "({} * {})", "({} / (2 + m.sin({})))", "m.maximum({}, {})", "min({}, {})"]
BINARY += ["m.arctan2({}, 1 + abs({}))", "(1.5 + m.cos({})) ** m.tanh({})", "({} % (1 + abs({})))"]
BINARY += ["m.logaddexp({}, {})", "m.fmin({}, {})"]
HELPER = "def helper(v):\n    if v < 0:\n        return 0.1 * v\n    return m.sqrt(1 + v)\n"


class Generator:
    """Writes a function that runs both as a kernel and on 0-d tensors, with `m` as NumPy or as torch."""

    def __init__(self, seed):
        self.random, self.lines, self.loops = random.Random(seed), [], 0
        self.block(2, 1, False)
        self.block(2, 1, False)
        body = "\n".join(self.lines)
        self.source = (
            f"{HELPER}def kernel(x, y, *, k):\n    a, b, c = x, y, x * k\n{body}\n    return a * b, c\n"
        )

    def expression(self, depth):
        choose = self.random.choice
        if not depth:
            return choose(["a", "b", "c", "a", "b", "c", "x", "y", "(k * y)"])
        if self.random.random() < 0.15:
            return f"m.where({self.condition()}, {self.expression(depth - 1)}, {self.expression(0)})"
        return choose(UNARY + BINARY).format(self.expression(depth - 1), self.expression(depth - 1))

    def condition(self):
        return f"{self.expression(1)} {self.random.choice('<>')} {self.random.uniform(-1, 1):.3f}"

    def block(self, depth, indent, in_loop):
        def line(text):
            self.lines.append("    " * indent + text)

        for _ in range(self.random.randint(1, 3)):
            kind = self.random.choice(["assign", "assign", "leave"] + ["if", "for", "while"] * (depth > 0))
            if kind == "assign":
                line(f"{self.random.choice('abc')} = 2 * m.tanh({self.expression(2)} / 2)")
            elif kind == "leave":
                line(f"if {self.condition()}:")
                line("    " + self.random.choice(["return c + a, b", *["break", "continue"] * in_loop]))
            elif kind == "if":
                for header in (f"if {self.condition()}:", "else:"):
                    line(header)
                    self.block(depth - 1, indent + 1, in_loop)
            else:
                self.loops += 1
                name = f"i{self.loops}"
                if kind == "for":
                    line(f"for {name} in range(int(2 * abs({self.expression(0)}) + 0.3) % 4):")
                else:
                    line(f"{name} = 0")
                    line(f"while {name} < 4 and {self.condition()}:")
                    line(f"    {name} += 1")
                self.block(depth - 1, indent + 1, True)

    def function(self, module):
        exec(self.source, scope := {"m": module})
        return scope["kernel"]


@functools.cache
def make_case(seed):
    generator = Generator(seed)
    return (
        generator,
        g.grad(generator.function(np), (0, 1, "k")),
        np.random.default_rng(seed).normal(size=(2, 40)),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_the_derivatives_are_autograds(torch, seed):
    generator, spec, inputs = make_case(seed)
    function, expected = generator.function(torch), []
    for point in inputs.T:
        x, y, k = leaves = [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (*point, 0.7)]
        options = {"retain_graph": True, "materialize_grads": True}
        expected.append(
            [float(d) for r in function(x, y, k=k) for d in torch.autograd.grad(r, leaves, **options)]
        )
    found = np.transpose(spec(*inputs, k=0.7))
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12, err_msg=generator.source)


@pytest.mark.parametrize("seed", SEEDS[::3])
@pytest.mark.sampled(every=4)
def test_every_backend_gives_the_same_bits(gpu, seed):
    _, spec, inputs = make_case(seed)
    inputs = inputs.astype(g.f32 if seed % 2 else g.f64)
    for found, expected in zip(run(gpu, spec, *inputs, k=0.7), spec(*inputs, k=0.7), strict=True):
        assert_same_bits(found, expected, *inputs)
