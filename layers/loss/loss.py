"""The bases of losses, and the losses that are plain sums over a sample's entries."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from distmat import copy, entrywise_map, partial_sums
from dnnlib import fn
from layers.dims import same_axes
from layers.layer import Dims, Layer, Matrices
from layers.transform.indexing import ClassLabels


class Loss(Layer):
    """A layer that compares a prediction with a target, which has the same axes or is flat.

    By default y is the sum of `_term(x, t)` over the entries, and `_gradients(x, t, dy)` gives dx
    and dt.
    """

    can_split_samples = True

    num_parents = 2

    _term: ClassVar[Callable[..., Any]]
    _gradients: ClassVar[Callable[..., Any]]

    def setup_dims(self) -> Dims:
        if len({math.prod(dims) for dims in self.input_dims}) > 1:
            self.common_input_dims()
        if not same_axes(self.input_dims[0], self.input_dims[-1]):
            ours, theirs = map(list, self.input_dims)
            self.object_to(
                f"its prediction has the dims {ours} and its target {theirs}, so their entries do "
                "not correspond; reorder one with TensorPermute, or Reshape it if they do"
            )
        return (1,)

    def tensor_dims(self, index: int) -> Dims:
        return self.input_dims[0]

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        copy(partial_sums(self._term, *inputs, axis=self.feature_axes), *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        entrywise_map(self._gradients, *inputs, *output_grads, out=input_grads)

    @property
    def _num_entries(self) -> int:
        return math.prod(self.input_dims[0])


class MeanSquaredError(Loss):
    """y = Σᵢ (xᵢ − tᵢ)² / n, for samples of n entries."""

    def _term(self, x: Any, t: Any) -> Any:
        return 1 / self._num_entries * (x - t) ** 2

    def _gradients(self, x: Any, t: Any, dy: Any) -> Any:
        dx = 2 / self._num_entries * dy * (x - t)
        return dx, -dx


class MeanAbsoluteError(Loss):
    """y = Σᵢ |xᵢ − tᵢ| / n, with slope 0 where the two are equal."""

    def _term(self, x: Any, t: Any) -> Any:
        return 1 / self._num_entries * fn.abs(x - t)

    def _gradients(self, x: Any, t: Any, dy: Any) -> Any:
        dx = dy / self._num_entries * fn.sign(x - t)
        return dx, -dx


class L1Norm(Loss):
    """y = Σᵢ |xᵢ|, with slope 0 at 0."""

    num_parents = 1

    def _term(self, x: Any) -> Any:
        return fn.abs(x)

    def _gradients(self, x: Any, dy: Any) -> Any:
        return dy * fn.sign(x)


class ClassLoss(Loss):
    """A layer that compares a vector of scores with a one-hot label, or with a class's number."""

    def classes_to_encode(self, input_dims: Sequence[Dims]) -> int:
        if len(input_dims) != 2 or math.prod(input_dims[1]) > 1:
            return 0
        count = math.prod(input_dims[0])
        return count if 1 < count == max(input_dims[0]) else 0

    def _require_classes(self, count: int, remedy: str) -> None:
        if count < 2:
            self.object_to(
                "it gets one score, but needs one for each class; give the model two outputs, or "
                f"use {remedy} on the probability of class 1"
            )

    @property
    def _has_one_hots(self) -> bool:
        """Whether the labels were made from numbers, and so have been checked."""
        return isinstance(self.parents[1], ClassLabels)
