"""Short ways to write the idioms that patterns of layers repeat."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

import layers
from deuteron.optimizers import NoOptimizer
from layers import Layer


class Builder:
    """Makes layers that share options: `Builder(device="cpu").Add(a, b)` is an Add on the CPU."""

    def __init__(self, **options: Any) -> None:
        self._options = options

    def __getattr__(self, kind: str) -> Callable[..., Layer]:
        return functools.partial(getattr(layers, kind), **self._options)

    def split(self, x: Layer, count: int, size: int, axis: int, name: str) -> list[Layer]:
        """`count` consecutive pieces of x, each `size` long."""
        points = range(0, (count + 1) * size, size)
        pieces = self.Slice(x, axis=axis, slice_points=points, name=name)
        return [self.Identity(pieces) for _ in range(count)]

    def span(self, x: Layer, start: int, stop: int, axis: int) -> Layer:
        """x[start:stop] along an axis."""
        return self.Identity(self.Slice(x, axis=axis, slice_points=(start, stop)))

    def drop(self, x: Layer, probability: float, name: str) -> Layer:
        """Dropout, or x itself if nothing is to be dropped."""
        return self.Dropout(x, keep_prob=1 - probability, name=name) if probability else x


def constant(array: NDArray[Any], name: str | None = None) -> Layer:
    """A layer that gives every sample this array. Its weights are never trained."""
    values = layers.ValueInitializer(values=array)
    weights = layers.Weights(values, NoOptimizer(), name=name and f"{name}_weights")
    return layers.WeightsLayer(dims=array.shape, weights=weights, name=name)


def checked_dropout(probability: float) -> float:
    if not 0 <= probability < 1:
        raise ValueError(
            f"dropout is the probability of dropping an entry, so it must be at least 0 and "
            f"less than 1, not {probability!r}"
        )
    return probability
