"""The cross entropy between two distributions."""

from __future__ import annotations

import math
from typing import Any

from distmat import copy, entrywise_map, partial_sums
from dnnlib import fn
from layers.activations.softmax import LogSoftmax, Softmax
from layers.layer import Dims, Layer, Matrices
from layers.loss.loss import Loss


class CrossEntropy(Loss):
    """y = −Σᵢ tᵢ · ln xᵢ over the tᵢ > 0. As in LBANN, x holds probabilities.

    A probability can underflow where its logarithm would not. So behind a Softmax this layer
    reads a LogSoftmax of the same logits instead; the Softmax's other children keep theirs.
    """

    takes_logarithms = False

    def rewrite(self) -> list[Layer]:
        if not self.parents or type(softmax := self.parents[0]) is not Softmax:
            return []
        if softmax.softmax_mode != "instance":
            return []
        self._softmax_name = softmax.name
        self.parents[0] = softmax.stand_in(LogSoftmax, f"log_for_{self.name}")
        self.takes_logarithms = True
        return self.parents[:1]

    def setup_dims(self) -> Dims:
        scores, labels = self.input_dims
        if math.prod(scores) != math.prod(labels):
            name = self._softmax_name if self.takes_logarithms else self.parents[0].name
            raise ValueError(
                f'its inputs must have the same dims, but it gets {list(scores)} from "{name}", '
                f'{list(labels)} from "{self.parents[1].name}"; labels must be one-hot'
            )
        return (1,)

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        def term(x: Any, t: Any) -> Any:
            return fn.where(t > 0, -t * self._log(x), 0.0)

        copy(partial_sums(term, *inputs, axis=0), *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        def gradients(x: Any, t: Any, dy: Any) -> Any:
            slope = t if self.takes_logarithms else t / x
            return fn.where(t > 0, -dy * slope, 0.0), -dy * self._log(x)

        entrywise_map(gradients, *inputs, *output_grads, out=input_grads)

    def _log(self, x: Any) -> Any:
        return x if self.takes_logarithms else fn.log(x)
