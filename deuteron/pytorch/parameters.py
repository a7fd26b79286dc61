"""A module's parameters and buffers as weights."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
import xxhash

from deuteron.optimizers import NoOptimizer
from distmat import DistArray
from layers import Initializer, Layer, Weights, WeightsLayer
from layers.initializers import Fans, Key
from layers.weights import WeightsShape

Storage: TypeAlias = Literal["flat", "matrix", "table"]
"""How layers keep weights: as one column, as a Linear's matrix, or as an Embedding's transpose."""


class ModuleValues(Initializer):
    """A copy of a module's tensor. Its `digest` shows if the ranks' modules differ."""

    digest: str = ""

    _array: Any = None

    @classmethod
    def of(cls, tensor: Any) -> ModuleValues:
        is_narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
        copy = tensor.detach().to("cpu", torch.float32 if is_narrow else torch.float64, copy=True)
        array = copy.contiguous().numpy()
        initializer = cls(xxhash.xxh3_64_hexdigest(array.reshape(-1).view(np.uint8)))
        initializer._array = array
        return initializer

    def check_shape(self, shape: WeightsShape) -> None:
        if self._array is None:
            raise ValueError(
                "prototext holds no values of a PyTorch module; store the model with model.save"
            )
        self._is_transposed = shape.transposed

    def fill(self, values: DistArray, fans: Fans, random_key: Key) -> None:
        values.assign(self._array.T if self._is_transposed else self._array.reshape(values.shape))


class StoredTwoWays(Exception):
    """Two layers would keep one parameter differently, so the conversion must start again."""


class Parameter:
    """A tensor of the `state_dict`. One that `is_flat` is never a matrix or a table."""

    def __init__(self, name: str, tensor: Any, is_flat: bool = False) -> None:
        self.name, self.shape, self.is_flat = name, tuple(tensor.shape), is_flat
        self.tensor = tensor
        self.storage: Storage | None = None

    @cached_property
    def _weights(self) -> Weights:
        optimizer = None if self.tensor.requires_grad else NoOptimizer()
        return Weights(ModuleValues.of(self.tensor), optimizer, self.name)

    def weights(self, storage: Storage = "flat") -> Weights:
        if self.storage not in (None, storage):
            raise StoredTwoWays(self.name)
        self.storage = storage
        return self._weights

    @cached_property
    def layer(self) -> Layer:
        """The values as every sample's, for operations that take no weights themselves."""
        return WeightsLayer(dims=self.shape or 1, weights=self.weights())
