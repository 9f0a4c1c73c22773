"""Where the core axes of a row kernel's call are, and how long."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from gompute_py.core.recipes import Cores
from gompute_py.device.views import View
from gompute_py.dispatch.binding import broadcast_shape
from gompute_py.dispatch.operation import Axes, Core, Kept, Key
from gompute_py.ops import axes
from gompute_py.plan.values import Int

Names: TypeAlias = tuple[str | int, ...]  # those of one operand's core axes


class Shapes(NamedTuple):
    outer: tuple[Int, ...]
    sizes: dict[str | int, Int]  # of each core axis. A fixed size stands for itself.
    input_axes: list[Sequence[int]]  # of each input that is an array
    output_axes: list[Sequence[int]]  # With `keepdims`, these are the axes of one element.
    outputs: list[tuple[Int, ...]]

    def input_row(self, view: View, k: int) -> View:
        """Return an input with the outer shape, and then its core."""
        moved = axes.moved_last(view, self.input_axes[k])
        return moved.broadcast_to((*self.outer, *moved.shape[moved.ndim - len(self.input_axes[k]) :]))

    def output_row(self, view: View, k: int, core: Names) -> View:
        return (axes.moved_last if core else axes.without_axes)(view, self.output_axes[k])


def shown(core: Names) -> str:
    return f"({','.join(map(str, core))})"


class Placing:
    """What the options of one call say about its core axes."""

    def __init__(self, name: str, cores: Cores, inputs: Sequence[str], options: Mapping[str, Any]) -> None:
        self._name, self._cores, self._inputs, self._options = name, cores, inputs, options
        ranks = {len(core) for core in cores.inputs + cores.outputs if core}
        self._keepdims, self._has_axis = (
            axes.read_flag(name, options, "keepdims"),
            axes.is_given(options, "axis"),
        )
        if self._keepdims and (len(ranks) != 1 or any(cores.outputs)):
            raise TypeError(
                f"{name}: keepdims= needs a signature with one number of core axes, and outputs with none. "
                "Use np.moveaxis"
            )
        if self._has_axis and len(ranks) != 1:
            raise TypeError(
                f"{name}: axis= needs a signature with one number of core axes, wherever it has any. "
                "Use np.moveaxis"
            )
        self._counts = [max(ranks) if self._keepdims else len(core) for core in cores.outputs]

    def _places(self, ndim: int, count: int) -> Sequence[int]:
        """Return where an array has its core axes."""
        if not (self._has_axis and count):
            return range(ndim - count, ndim)
        if len(found := axes.read_axes(self._name, self._options["axis"], ndim)) != count:
            raise ValueError(
                f"{self._name}: the signature has {count} core axes, and axis= names {len(found)}"
            )
        return found

    def find_axes(self, ranks: Mapping[Key, int]) -> Axes:
        def joined(outer: Sequence[Any], core: Sequence[Any]) -> tuple[Any, ...]:
            return axes.with_axes(outer, self._places(len(outer) + len(core), len(core)), core)

        cores = {k: core for k, core in enumerate(self._cores.inputs) if k in ranks}
        for k, core in cores.items():
            if ranks[k] < len(core):
                raise ValueError(
                    f"{self._name}: {self._inputs[k]} is {ranks[k]}-D, and must have the axes {shown(core)}"
                )
        outer = Axes.broadcasting({k: ranks[k] - len(core) for k, core in cores.items()})
        kept = [
            Kept(axis) for axis in Core.of(max(self._cores.inputs, key=len, default=())) if self._keepdims
        ]
        return Axes(
            {k: joined(outer.inputs[k], Core.of(core)) for k, core in cores.items()},
            [joined(outer.results[0], Core.of(core) or kept) for core in self._cores.outputs],
        )

    def find_shapes(self, arrays: Mapping[str, View], given: Sequence[View]) -> Shapes:
        """Check the shapes of a call. `given` holds the arrays in `out`."""
        name, recipe, counts = self._name, self._cores, self._counts
        cores = dict(zip(self._inputs, recipe.inputs, strict=True))
        fixed = [n for core in recipe.inputs + recipe.outputs for n in core if isinstance(n, int)]
        sizes: dict[str | int, Int] = {n: n for n in fixed}
        sources = dict.fromkeys(sizes, "the signature")

        def measure(path: str, shape: Sequence[Int], core: Names, count: int) -> tuple[Sequence[int], Any]:
            """Note the sizes of an operand's core. Return the places of its axes, and its outer shape."""
            if len(shape) < count:
                raise ValueError(f"{name}: {path} has shape {shape}, and must have the axes {shown(core)}")
            found = self._places(len(shape), count)
            for axis, place in zip(core, found, strict=False):
                sources.setdefault(axis, path)
                if sizes.setdefault(axis, shape[place]) != shape[place]:
                    raise ValueError(
                        f"{name}: the core axis {axis} has {shape[place]} items in {path}, and {sizes[axis]} "
                        f"in {sources[axis]}. Make them agree, or choose other axes with axis="
                    )
            return found, SimpleNamespace(shape=tuple(n for k, n in enumerate(shape) if k not in found))

        inputs = {key: measure(key, x.shape, cores[key], len(cores[key])) for key, x in arrays.items()}
        outs = [measure("out", x.shape, recipe.outputs[k], counts[k])[1] for k, x in enumerate(given)]
        if missing := [axis for axis in recipe.names if axis not in sizes]:
            raise ValueError(
                f"{name}: no input has the core axis {missing[0]}. Pass out=, which gives its length"
            )
        outer = broadcast_shape({key: each for key, (_, each) in inputs.items()}, outs, name)
        output_axes = [self._places(len(outer) + count, count) for count in counts]
        shapes = [
            axes.with_axes(outer, found, [sizes[axis] for axis in core] or [1] * len(found))
            for core, found in zip(recipe.outputs, output_axes, strict=True)
        ]
        return Shapes(outer, sizes, [found for found, _ in inputs.values()], output_axes, shapes)
