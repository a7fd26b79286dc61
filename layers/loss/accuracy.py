"""Whether a prediction picks the right class. The lower index wins a tie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distmat import copy, entrywise_map, partial_sums, reduce
from dnnlib import fn
from dnnlib.expression import Function
from layers.dims import checked_axis, require_dims, same_axes
from layers.indices import narrowed, refuse_strangers
from layers.layer import Dims, Matrices
from layers.loss.loss import ClassLoss
from layers.tensors import global_indices, input_tensors


class _Accuracy(ClassLoss):
    """The base of accuracies.

    Each declares `axis` itself, as stored arguments go by their order.
    """

    differentiable = False

    if TYPE_CHECKING:
        axis: int | None

    def classes_to_encode(self, input_dims: Sequence[Dims]) -> int:
        return super().classes_to_encode(input_dims) if self.axis is None else 0

    def setup_dims(self) -> Dims:
        scores, labels = self.input_dims
        self._count, self._has_numbers = math.prod(scores), False
        if self.axis is None:
            super().setup_dims()
            if self._count > min(max(scores), max(labels)):
                self.object_to(
                    f"its scores {list(scores)} and labels {list(labels)} do not tell which axis "
                    "has the classes; pass it as axis=, or Reshape both to one vector of classes"
                )
        else:
            self._axis = k = checked_axis("axis", self.axis, scores)
            self._count, self._places = scores[k], (*scores[:k], 1, *scores[k + 1 :])
            self._has_numbers = same_axes(labels, self._places)
            fits = self._has_numbers or same_axes(labels, scores)
            require_dims("its labels", labels, fits, f"{list(scores)} or {list(self._places)}")
        self._require_classes(self._count, "BooleanAccuracy")
        return (1,)

    def index_inputs(self) -> dict[int, int]:
        return {1: self._count} if self._has_numbers else {}

    def whole_axes(self) -> Sequence[int]:
        return () if self.axis is None else range(len(self.input_dims[0]))

    def tensor_dims(self, index: int) -> Dims:
        return self._places if index and self._has_numbers else self.input_dims[0]

    def _scores_and_classes(self, inputs: Matrices) -> tuple[Any, Any]:
        scores, labels = inputs if self.axis is None else input_tensors(self, inputs)
        if self._has_numbers:
            refuse_strangers(self, labels.local, self._count)
            return scores, labels.with_local(narrowed(labels.local, self.dtype))
        truth = self._argmax(labels, floor=0.0)
        if not self._has_one_hots:
            complaint = "a label names no class, having a NaN or no positive entry; make it one-hot"
            self.refuse(complaint, lambda j: j >= self._count, truth.local)
        return scores, truth

    def _over_classes(self, function: Function, x: Any, *others: Any, **options: Any) -> Any:
        """Reduce function(x, *others, the entry's class)."""
        if self.axis is None:
            axes, terms = self.feature_axes, global_indices(x)[1:]
        else:
            axes, terms = 1 + self._axis, (x.index(1 + self._axis),)
        count = 1 + len(others)
        return reduce(
            lambda *e: function(*e[:count], sum(e[count:])),
            *(x, *others, *terms),
            axis=axes,
            **options,
        )

    def _argmax(self, x: Any, floor: float) -> Any:
        """The first maximum. The number of classes, if that is NaN or not above `floor`."""

        def place(entry: Any, top: Any, j: Any) -> Any:
            return fn.where((entry == top) & (entry > floor), j, self._count)

        top = self._over_classes(lambda x, j: x, x, op="max")
        return self._over_classes(place, x, top, op="min", dtype=np.int64)

    def _score(self, is_right: Function, first: Any, *others: Any, out: Matrices) -> None:
        if self.axis is None:
            entrywise_map(is_right, first, *others, out=out)
        else:
            hits = partial_sums(is_right, first, *others, axis=range(1, first.ndim))
            copy(hits, total := out[0].like())
            entrywise_map(lambda n: n / math.prod(self._places), total, out=out)


class CategoricalAccuracy(_Accuracy):
    """A metric that is 1 if the highest score is at the label, which is one-hot or a number.

    Scores for each token or pixel need the `axis` of their classes, and give the share of hits.
    """

    axis: int | None = None

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        scores, truth = self._scores_and_classes(inputs)
        self._score(lambda i, j: i == j, self._argmax(scores, floor=-fn.inf), truth, out=outputs)


class TopKCategoricalAccuracy(_Accuracy):
    """A metric that is 1 if fewer than k scores beat the label's. See CategoricalAccuracy."""

    k: int
    axis: int | None = None

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        def beats(x: Any, own: Any, truth: Any, j: Any) -> Any:
            return ~(x <= own) | ((x == own) & (j < truth))

        scores, truth = self._scores_and_classes(inputs)
        own = self._over_classes(lambda x, truth, j: fn.where(j == truth, x, 0.0), scores, truth)
        ahead = self._over_classes(beats, scores, own, truth)
        self._score(lambda n, own: (n < self.k) & ~fn.isnan(own), ahead, own, out=outputs)
