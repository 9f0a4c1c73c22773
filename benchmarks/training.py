"""A forward and a backward pass through Mish and a focal loss, against eager and compiled torch."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import gompute_py as g
from benchmarks.timing import compare

OURS = "gompute-py"
LEAST_GAIN = 1.5


@g.map
def mish(x):
    return x * math.tanh(math.log1p(math.exp(x)))


@g.mean
def focal_loss(logit, target, *, alpha=0.25, gamma=2):
    p = 1 / (1 + math.exp(-logit))
    entropy = (1 - target) * logit + np.maximum(-logit, 0) + math.log1p(math.exp(-abs(logit)))
    hit = p * target + (1 - p) * (1 - target)
    return (alpha * target + (1 - alpha) * (1 - target)) * entropy * (1 - hit) ** gamma


def written_mish(x: torch.Tensor) -> torch.Tensor:
    return x * torch.tanh(torch.log1p(torch.exp(x)))


def torch_focal_loss(logit: torch.Tensor, target: torch.Tensor, alpha: float = 0.25, gamma: int = 2) -> Any:
    p = torch.sigmoid(logit)
    entropy = F.binary_cross_entropy_with_logits(logit, target, reduction="none")
    hit = p * target + (1 - p) * (1 - target)
    return ((alpha * target + (1 - alpha) * (1 - target)) * entropy * (1 - hit) ** gamma).mean()


class Workload(NamedTuple):
    ours: Callable[..., Any]
    theirs: tuple[Callable[..., Any], ...]  # torch's figure is that of the fastest of these
    has_target: bool


WORKLOADS = {
    "Mish": Workload(mish, (F.mish, written_mish), False),
    "focal loss": Workload(focal_loss, (torch_focal_loss,), True),
}


def make_inputs(workload: Workload, size: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [
        (3 * torch.randn(size)).requires_grad_(),
        *[(torch.rand(size) < 0.1).float()] * workload.has_target,
    ]


def both_passes(function: Callable[..., Any], inputs: list[torch.Tensor], seed: torch.Tensor) -> list[Any]:
    result = function(*inputs)
    return [result, *torch.autograd.grad(result, inputs[0], seed)]


def saved_bytes(function: Callable[..., Any], inputs: list[torch.Tensor]) -> int:
    """Return the size of all the memory that a forward pass keeps for the backward pass."""
    sizes = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*inputs)
    return sum(sizes.values())


def check(name: str, found: list[Any], expected: list[Any]) -> None:
    for one, other in zip(found, expected, strict=True):
        scale = float(other.detach().abs().max())
        torch.testing.assert_close(one, other, rtol=1e-3, atol=1e-5 * scale, msg=f"{name} differs from ours")


def measure(workload: Workload, size: int, rounds: int) -> dict[str, tuple[Any, float]]:
    """Return the time and the saved bytes for each element of our kernel, eager torch and compiled torch."""
    torch.compiler.reset()
    functions = {OURS: workload.ours}
    for k, function in enumerate(workload.theirs):
        functions |= {
            f"eager {k}": function,
            f"compiled {k}": torch.compile(function, fullgraph=True, dynamic=False),
        }
    inputs = make_inputs(workload, size)
    seed = torch.rand_like(workload.ours(*inputs)) + 0.5
    calls = {name: partial(both_passes, function, inputs, seed) for name, function in functions.items()}
    expected = calls[OURS]()
    for name, call in calls.items():
        check(name, call(), expected)
    del expected
    times = compare(calls, rounds, every_round=True)
    saved = {name: saved_bytes(function, inputs) / size for name, function in functions.items()}
    return {
        kind: (
            min(x for name, x in times.items() if name.startswith(kind)),
            min(x for name, x in saved.items() if name.startswith(kind)),
        )
        for kind in (OURS, "eager", "compiled")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1 << 16, 1 << 24])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, f32, in us")
    print("| function | elements | gompute-py | eager | `torch.compile` | best / ours | saved bytes |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    misses = []
    for name, workload in WORKLOADS.items():
        for size in arguments.sizes:
            times, saved = zip(*measure(workload, size, arguments.rounds).values(), strict=True)
            gain = min(times[1:]).median / times[0].median
            cells = name, f"{size:,}", *times, f"{gain:.1f}", " / ".join(f"{each:.0f}" for each in saved)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            if gain < LEAST_GAIN or saved[0] > min(saved[1:]):
                misses.append(f"{name} at {size:,}")
    if misses:
        raise SystemExit(f"These miss their targets: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
