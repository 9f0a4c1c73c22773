"""Draws the edges of a picture in its own colours, and saves the result. It needs Pillow."""

import argparse
import math

import numpy as np
from PIL import Image

import gompute_py as g

LUMA = np.array([0.299, 0.587, 0.114], g.f32)


@g.map(signature="(),()->(3)")
def mandelbrot(real: g.f32, imaginary: g.f32) -> g.u8:
    """A picture to filter, if none is given."""
    z, c = 0j, real + 1j * imaginary
    for step in range(64):
        z = z * z + c
        if z.real * z.real + z.imag * z.imag > 4:
            return 255 * (step / 64) ** np.array([0.9, 0.5, 0.25])
    return np.zeros(3)


@g.map(signature="(3)->()")
def brightness(pixel: g.f32):
    """A row kernel: each call of the function gets one pixel's red, green and blue."""
    return LUMA @ pixel


@g.stencil(mode="nearest")
def sobel(grey):
    """A stencil: the function indexes the picture by offsets from its own pixel."""
    across = vertical = 0.0
    for offset, weight in ((-1, 1), (0, 2), (1, 1)):
        across += weight * (grey[offset, 1] - grey[offset, -1])
        vertical += weight * (grey[1, offset] - grey[-1, offset])
    return math.hypot(across, vertical)


@g.map(signature="(3),()->(3)")
def glow(pixel: g.f32, strength) -> g.u8:
    """Keeps the pixel's hue, and makes it as bright as its edge is strong. The cast to u8 saturates."""
    return (pixel + 1) * (strength / (pixel.max() + 1))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", nargs="?", help="a picture; by default, a fractal")
parser.add_argument("--output", default="edges.png")
arguments = parser.parse_args()

if arguments.source:
    picture = np.asarray(Image.open(arguments.source).convert("RGB"))
else:
    picture = mandelbrot(
        np.linspace(-2.2, 1, 800, dtype=g.f32), np.linspace(-1.2, 1.2, 600, dtype=g.f32)[:, None]
    )
with g.AutoKernel(sobel) as kernel:
    edges = kernel(brightness(picture))
Image.fromarray(glow(picture, edges)).save(arguments.output)
height, width = edges.shape
print(f"saved {arguments.output}, {width} x {height}, from {kernel.selected()}")
