"""Layers that go by the order of a sample's entries. Of equal ones, the lower index comes first.

A NaN has no rank, so a sample with one gives NaN. Only `Sort` keeps it, as the largest entry.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

import dnnlib
from dnnlib import fn
from dnnlib.core.placeholder import Array
from dnnlib.kernels.lookup import as_column, gather, scatter
from layers.dims import require_dims
from layers.indices import EXACT_IN_FLOAT32
from layers.layer import Dims
from layers.tensors import WholeSampleLayer


class Sort(WholeSampleLayer):
    """The flattened sample in ascending or `descending` order. Each gradient follows its entry."""

    descending: bool = False

    def forward(self, x: Array, y: Array) -> None:
        self.order = _order(x, self.descending)
        gather(as_column(x), self.order, as_column(y))

    def backward(self, x: Array, dy: Array, dx: Array) -> None:
        scatter(as_column(dy), self.order, as_column(dx))


class InTopK(WholeSampleLayer):
    """A layer that gives 1 at the k largest entries, and 0 elsewhere."""

    differentiable = False

    k: int

    def forward(self, x: Array, y: Array) -> None:
        top = _order(x, descending=True)[:, : max(self.k, 0)]
        dnnlib.fill(ones := dnnlib.empty((*top.shape, 1), self.dtype), 1)
        scatter(ones, top, as_column(y))
        _pass_nan_on(x, y)


class _Extremum(WholeSampleLayer):
    differentiable = False

    _find: ClassVar[Callable[..., Array]]

    def setup_dims(self) -> Dims:
        require_dims("its input", self.input_dims[0], len(self.input_dims[0]) == 1, "[size]")
        if self.input_dims[0][0] > EXACT_IN_FLOAT32:
            self.output_dtype = np.dtype(np.float64)
        return (1,)

    def forward(self, x: Array, y: Array) -> None:
        _locate(type(self)._find, x, y)
        _pass_nan_on(x, y)


class Argmax(_Extremum):
    """The index of the largest entry."""

    _find = np.argmax


class Argmin(_Extremum):
    """The index of the smallest entry."""

    _find = np.argmin


def _pass_nan_on(x: Array, y: Array) -> None:
    top = dnnlib.empty((x.shape[0], *[1] * (x.ndim - 1)), x.dtype)
    dnnlib.reduce(lambda x: x, x, out=top, op="max")
    dnnlib.entrywise(lambda y, top: fn.where(fn.isnan(top), top, y), y, top, out=y)


def _order(x: Array, descending: bool) -> Array:
    order = dnnlib.empty((x.shape[0], math.prod(x.shape[1:])), np.int64, "C")
    _argsort(x.reshape(order.shape), descending, order)
    return order


@dnnlib.kernel(writes="order")
def _argsort(x: Array, descending: bool, order: Array) -> None:
    if descending:  # sorting -x would put a NaN last, where a cut to the largest ones drops it
        order[:, ::-1] = x.shape[1] - 1 - np.argsort(x[:, ::-1], axis=1, kind="stable")
    else:
        order[...] = np.argsort(x, axis=1, kind="stable")


@dnnlib.kernel(writes="y")
def _locate(find: Callable[..., Array], x: Array, y: Array) -> None:
    y[:, 0] = find(x, axis=1)
