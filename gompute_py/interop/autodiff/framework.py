"""What the rules of a step need of torch or JAX."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

from gompute_py.core.dtypes import DType

Shape: TypeAlias = tuple[Any, ...]  # An extent may be one of the framework's symbols.


class Framework(ABC):
    """The arrays of both libraries also have `shape`, `dtype`, `reshape` and `sum`, as NumPy's do."""

    @abstractmethod
    def apply(self, step: Any, arrays: Sequence[Any]) -> Sequence[Any]:
        """Return a step's results, in a way that the framework records."""

    @abstractmethod
    def dtype_of(self, array: Any) -> DType: ...

    @abstractmethod
    def cast(self, array: Any, like: Any) -> Any:
        """Return an array in the dtype of another."""

    @abstractmethod
    def broadcast_to(self, array: Any, shape: Shape) -> Any:
        """Return a view of one of its own arrays, or its own array for one of NumPy's."""

    @abstractmethod
    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        """Return the common shape, or raise ValueError."""

    @abstractmethod
    def divide(self, array: Any, count: Any) -> Any:
        """Return a quotient by an array of integers, in a dtype that need not be able to hold those."""

    def summed(self, array: Any, axes: Sequence[int]) -> Any:
        """Return the sum along some axes, which stay. Given none, torch would sum along all."""
        return array.sum(axis=tuple(axes), keepdims=True) if axes else array

    def unbroadcast(self, gradient: Any, like: Any) -> Any:
        """Return the gradient of an array, given that of each element that the array was broadcast to."""
        if gradient.shape != like.shape:
            padded = (*[1] * (len(gradient.shape) - len(like.shape)), *like.shape)
            axes = [k for k, extent in enumerate(padded) if extent != gradient.shape[k]]
            gradient = self.summed(gradient, axes).reshape(like.shape)
        return self.cast(gradient, like)
