"""Layers with no parents, which bring data in or make it up. Random ones draw alike on any grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import dnnlib
from distmat import DistMatrix, entrywise_map
from distmat.layout.layout import as_slices
from distmat.tensor.tensor import as_tensor
from dnnlib import fn
from layers.layer import Dims, Layer, Matrices
from layers.tensors import counters, global_indices
from operators.declared.arguments import Floats, Ints


class Input(Layer):
    """A layer that gives one field of the data, such as "labels". `dims` default to the data's.

    Before each step the model copies this rank's part of the field into the layer's output.
    """

    can_split_samples = True

    num_parents = 0

    data_field: str
    dims: Ints | None = None

    def take_dims(self, dims_of_fields: Mapping[str, Dims]) -> None:
        self.check_arguments()
        found = dims_of_fields.get(self.data_field)
        if found is None and self.dims is None:
            raise ValueError(
                f"the dims of the field {self.data_field!r} are unknown (known fields: "
                f"{', '.join(dims_of_fields) or 'none'}). Put it in the data or in input_dims, "
                "or pass dims= to the layer"
            )
        if found and self.dims and math.prod(found) != math.prod(self.dims):
            raise ValueError(
                f"it has the dims {list(self.dims)}, but the field {self.data_field!r} has "
                f"{list(found)}; correct its dims, or leave them out"
            )
        self.dims = self.dims or found

    def why_dims_wait(self) -> str | None:
        return None if self.dims else f"pass dims= to the Input of the field {self.data_field!r}"

    def setup_dims(self) -> Dims:
        return self.dims or ()

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        """The output holds the data already."""


class Constant(Layer):
    """A layer whose every entry is `value`, or whose every sample is `values`, in C order."""

    can_split_samples = True

    num_parents = 0

    value: float = 0.0
    num_neurons: Ints = ()
    values: Floats = ()

    def setup_dims(self) -> Dims:
        dims = self.hinted("num_neurons")
        if len(self.values) not in (0, math.prod(dims)):
            raise ValueError(f"it has {len(self.values)} values for the dims {list(dims)}")
        return dims

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        if not self.values:
            entrywise_map(lambda: self.value, out=outputs)
            return
        y = as_tensor(outputs[0])
        with np.errstate(over="ignore"):
            sample = np.array(self.values, self.dtype).reshape(y.shape[1:])
        dnnlib.copy(sample[as_slices(y.owned[1:])].copy(), y.local)


class MiniBatchIndex(Layer):
    """A layer that gives each sample's place in the whole mini-batch."""

    num_parents = 0

    def setup_dims(self) -> Dims:
        return (1,)

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        entrywise_map(lambda j: j, outputs[0].global_cols + self.step.first_sample, out=outputs)


class MiniBatchSize(MiniBatchIndex):
    """The number of samples in this mini-batch, on all ranks together."""

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        entrywise_map(lambda: self.step.whole_size, out=outputs)


class _Random(Layer):
    can_split_samples = True

    num_parents = 0

    neuron_dims: Ints = ()

    def setup_dims(self) -> Dims:
        return self.hinted("neuron_dims")

    def _draw(self, y: DistMatrix, entry: Callable[..., Any], is_on: bool, resting: float) -> None:
        operands = *self.random_key, *global_indices(y, self.step.first_sample)
        entrywise_map(lambda *key: entry(*counters(*key)) if is_on else resting, *operands, out=y)


class Gaussian(_Random):
    """Normal noise; two zeros mean the standard one. With `training_only`, otherwise the mean."""

    mean: float = 0.0
    stdev: float = 0.0
    training_only: bool = False

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        stdev = self.stdev if self.mean or self.stdev else 1.0
        is_on = self.step.training or not self.training_only
        self._draw(outputs[0], lambda *key: self.mean + stdev * fn.normal(*key), is_on, self.mean)


class Uniform(_Random):
    """Uniform noise; two zeros mean 0 to 1. With `training_only`, otherwise the midpoint."""

    min: float = 0.0
    max: float = 0.0
    training_only: bool = False

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        low, span = self.min, self.max - self.min if self.min or self.max else 1.0
        is_on = self.step.training or not self.training_only
        self._draw(outputs[0], lambda *key: low + span * fn.uniform(*key), is_on, low + span / 2)


class Bernoulli(_Random):
    """A layer that in training gives 1 with the probability `prob`, and otherwise 0."""

    prob: float = 0.0

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        self._draw(outputs[0], lambda *key: fn.uniform(*key) < self.prob, self.step.training, 0.0)
