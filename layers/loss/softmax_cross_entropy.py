"""The loss of a language model: a softmax and a cross entropy in one, over split logits."""

from __future__ import annotations

from typing import Any

import numpy as np

import dnnlib
from distmat import copy, entrywise_map, partial_sums, reduce
from distmat.layout.blocking import axis_names
from dnnlib import fn
from dnnlib.core.placeholder import Array
from layers.dims import require_dims, same_axes
from layers.indices import is_index, narrowed
from layers.layer import Dims, Form, Layer, Matrices
from layers.strategy import REPLICA, Blocked
from layers.tensors import input_tensors


class SoftmaxCrossEntropy(Layer):
    """The cross entropy of a softmax over the last axis, as a language model is trained on.

    For logits x of [..., V] and integer labels t of [...], each token's loss is

        ℓ = ln Σ exp(xⱼ) − (1 − ε)·x_t − (ε/V)·Σ xⱼ,   ε = `label_smoothing`

    and 0 where t is `ignore_label`. A sample's output is its Σ ℓ, times B over the number of tokens
    in the whole mini-batch that are not ignored. So the objective is the mean loss per token.

    If the classes are split, two all-reduces of a few numbers per token go between those ranks, as
    in Megatron-LM. Backprop sends nothing, and no probability is stored.
    """

    can_split_samples = True

    num_parents = 2
    surveyed_input = 1

    ignore_label: int = -100
    label_smoothing: float = 0.0

    def setup_dims(self) -> Dims:
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(
                f"label_smoothing must lie between 0 and 1, not {self.label_smoothing}"
            )
        logits, labels = self.input_dims
        fits = same_axes(logits[:-1], labels)
        require_dims("its labels", labels, fits, str(list(logits[:-1] or [1])))
        self.num_classes = logits[-1]
        if self.num_classes < 2:
            self.object_to(
                "its last axis has one logit, but needs one for each class; give the model two "
                "outputs, or use SigmoidBinaryCrossEntropy"
            )
        return (1,)

    def index_inputs(self) -> dict[int, int]:
        return {1: max(self.num_classes, abs(self.ignore_label))}

    def whole_axes(self) -> range:
        return range(len(self.input_dims[0]))

    def split_dims(self) -> Dims:
        return self.input_dims[0]

    def tensor_dims(self, index: int) -> Dims:
        return (*self.input_dims[0][:-1], 1) if index else self.input_dims[0]

    def input_form(self, index: int) -> Form | None:
        """The ranks that divide the classes all have the labels."""
        by_class = axis_names(1 + len(self.input_dims[0]))[-1]
        if index and self.mesh and by_class in self.mesh.dims:
            return Blocked(self.mesh.merged((by_class,), REPLICA), self.tensor_dims(1))
        return super().input_form(index)

    def survey(self, micro_batches: Matrices) -> Array:
        """Count the tokens that are not ignored."""
        dnnlib.fill(count := dnnlib.empty((), np.int64), 0)
        for labels in micro_batches:
            own = reduce(self._counts, labels, axis=None).local.reshape(())
            dnnlib.entrywise(lambda total, own: total + own, count, own, out=count)
        return count

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        def is_no_class(t: Any) -> Any:
            return self._counts(t) & ~is_index(t, self.num_classes)

        def loss(t: Any, top: Any, total: Any, hit: Any, count: Any) -> Any:
            return fn.where(self._counts(t), (top - hit + fn.log(total)) * self._share(count), 0.0)

        x, t = input_tensors(self, inputs)
        complaint = (
            f"a label is neither a class from 0 to {self.num_classes - 1} nor the "
            f"ignore_label {self.ignore_label}; correct the data"
        )
        self.refuse(complaint, is_no_class, t.local)
        self._labels = t = t.with_local(narrowed(t.local, self.dtype))
        top = reduce(lambda x: x, x, axis=-1, op="max")
        sums = dnnlib.empty((2, *t.local.shape), x.dtype, "C")
        dnnlib.reduce(lambda x, top: fn.exp(x - top), x.local, top.local, out=sums[0])
        dnnlib.reduce(self._weighted, x.local, t.local, x.index(-1), out=sums[1])
        x.comm_over([x.ndim - 1]).allreduce(sums)
        self._top, self._total = top.local, sums[0]
        losses = partial_sums(
            loss, t, top.local, sums[0], sums[1], self.surveyed, axis=range(1, t.ndim)
        )
        copy(losses, outputs[0])

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        def weight(t: Any, dy: Any, count: Any) -> Any:
            return fn.where(self._counts(t), dy * self._share(count), 0.0)

        def gradient(x: Any, top: Any, total: Any, weight: Any, t: Any, j: Any) -> Any:
            return fn.where(
                weight != 0, weight * (fn.exp(x - top) / total - self._target(t, j)), 0.0
            )

        x, t = input_tensors(self, inputs)[0], self._labels
        dx, dt = input_tensors(self, input_grads)
        weights = t.like(dtype=self.dtype)
        entrywise_map(weight, t, output_grads[0], self.surveyed, out=weights)
        operands = self._top, self._total, weights.local, t.local, x.index(-1)
        dnnlib.entrywise(gradient, x.local, *operands, out=dx.local)
        dnnlib.fill(dt.local, 0)

    def _counts(self, t: Any) -> Any:
        return t != self.ignore_label

    def _share(self, count: Any) -> Any:
        return self.step.whole_size / fn.to_float(count)

    def _target(self, t: Any, j: Any) -> Any:
        rest = self.label_smoothing / self.num_classes
        return fn.where(t == j, 1 - self.label_smoothing + rest, rest)

    def _weighted(self, x: Any, t: Any, j: Any) -> Any:
        """A class may be ruled out by a logit of -inf, which must not be multiplied by 0."""
        return x * self._target(t, j) if self.label_smoothing else fn.where(t == j, x, 0.0)
