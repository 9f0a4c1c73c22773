"""Trains a small torch model with a custom activation, and plots it. It needs torch and matplotlib."""

import argparse
import math

import numpy as np
import torch
from matplotlib.figure import Figure

import gompute_py as g


@g.map
def snake(x, *, frequency: float):
    """An activation that suits periodic data."""
    return x + math.sin(frequency * x) ** 2 / frequency


@g.mean
def huber_loss(prediction, target):
    error = abs(prediction - target)
    return error * error / 2 if error < 1 else error - 0.5


class Snake(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frequency = torch.nn.Parameter(torch.tensor(2.0))  # It is learned with the weights.

    def forward(self, x):
        return snake(x, frequency=self.frequency)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--output", default="activation.png")
arguments = parser.parse_args()

torch.manual_seed(0)
inputs = torch.linspace(-3, 3, 256)[:, None]
targets = torch.sin(3 * inputs) + inputs / 2
activation = Snake()
model = torch.nn.Sequential(torch.nn.Linear(1, 32), activation, torch.nn.Linear(32, 1))
optimiser, losses = torch.optim.Adam(model.parameters(), lr=0.02), []
for _ in range(arguments.steps):
    optimiser.zero_grad()
    loss = huber_loss(model(inputs), targets)
    loss.backward()
    optimiser.step()
    losses.append(loss.item())
frequency = activation.frequency.item()
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.5f}, and the frequency became {frequency:.2f}.")

x = np.linspace(-3, 3, 400)
figure = Figure(figsize=(9, 3.5), layout="constrained")
curves = g.grad(snake, with_value=True)(x, frequency=frequency)
for axes, curve, title in zip(
    figure.subplots(1, 2), curves, ("The activation", "Its derivative"), strict=True
):
    axes.plot(x, curve)
    axes.set(title=title, xlabel="x")
    axes.grid(alpha=0.3)
figure.savefig(arguments.output)
print(f"The plot is in {arguments.output}.")
