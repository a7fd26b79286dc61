"""A rank's part of a normalization's operands, checked, and seen as (samples, groups, entries)."""

from __future__ import annotations

import abc
import math
from typing import Any

import numpy as np

from distmat import STAR, Communicator, DistMatrix, DistTensor
from distmat.elemental import require_summed, require_writable
from distmat.layout.distribution import cross_dims, pair_name
from distmat.layout.layout import WHOLE, Layout, Split, box_shape
from distmat.transfer.redistribution import require_one_grid
from dnnlib.axes import LONGEST
from dnnlib.core.memory import overlap
from dnnlib.core.placeholder import Array


class Shards(abc.ABC):
    """The local arrays of a norm: the input `x`, and `mean` and `variance` by sample and group.

    A group has `size` entries over the ranks of `comm`. Checks go by what all ranks know, so all
    fail alike.
    """

    x: Array
    mean: Array
    variance: Array
    size: int
    comm: Communicator

    _shape: tuple[int, int, int]  # of `x`
    # The shape that each kind of operand must have, and how it must be spread.
    _of_input: tuple[Any, Any]
    _of_group: tuple[Any, Any]
    _of_statistics: tuple[Any, Any]

    @staticmethod
    def of(input: Any, statistics: Any, resize: bool = False) -> Shards:
        kind = _TensorShards if isinstance(input, DistTensor) else _MatrixShards
        shards = kind(input, statistics)
        if statistics.dtype.itemsize < input.dtype.itemsize:
            raise TypeError(f"statistics of {input.dtype} need that precision too; use float64")
        shards.x = shards.like_input(input)
        shards.mean, shards.variance = shards.halves(statistics, resize)
        return shards

    def like_input(self, other: Any) -> Array:
        return self._checked(other, *self._of_input).reshape(self._shape)

    def per_entry(self, other: Any, absent: float | None = None) -> Any:
        """A scale or a bias."""
        if other is None:
            return absent
        return self._checked(other, *self._of_group).reshape(1, 1, self._shape[2])

    def halves(self, statistics: Any, resize: bool = False) -> tuple[Array, Array]:
        samples, groups, _ = self._shape
        both = self._checked(statistics, *self._of_statistics).reshape(samples, 2, groups, 1)
        return both[:, 0], both[:, 1]

    @abc.abstractmethod
    def _checked(self, operand: Any, shape: Any, spread: Any) -> Array:
        """Return an operand's local array, with the samples first, if it lies as it must."""

    @abc.abstractmethod
    def add_up(self, statistics: Any) -> None:
        """Add the statistics up over `comm`."""

    def can_fuse(self, output: Array, *others: Array) -> bool:
        """Whether a fused kernel may take these, given that it trusts its pointers."""
        given = [x for x in (self.x, *others) if x is not None]
        return bool(
            self.comm.size == 1
            and 1 < self.size <= LONGEST
            and self.x.size
            and self.mean.dtype == np.float64
            and all(x.dtype == output.dtype for x in given)
            and not any(overlap(x, output) for x in given)
        )


class _TensorShards(Shards):
    def __init__(self, input: DistTensor, statistics: DistTensor) -> None:
        if not isinstance(statistics, DistTensor) or not 2 <= statistics.ndim <= input.ndim + 1:
            raise TypeError(f"the statistics of {input} must come from new_statistics")
        first = statistics.ndim - 1  # the first axis within a group
        shape, axes, local = input.shape, input.layout.axes, box_shape(input.owned)
        self._input, self.size = input, math.prod(shape[first:])
        self.comm = input.comm_over(range(first, input.ndim))
        self._shape = local[0], math.prod(local[1:first]), math.prod(local[first:])
        self._of_input = shape, input.layout.bare.axes
        self._of_group = shape[first:], axes[first:]
        self._of_statistics = (shape[0], 2, *shape[1:first]), (axes[0], WHOLE, *axes[1:first])

    def add_up(self, statistics: DistTensor) -> None:
        self.comm.allreduce(statistics.local.T)

    def _checked(self, tensor: Any, shape: tuple[int, ...], axes: tuple[Split, ...]) -> Array:
        layout = Layout(self._input.layout.mesh, axes)
        if not isinstance(tensor, DistTensor) or (tensor.shape, tensor.layout) != (shape, layout):
            raise ValueError(
                f"layer normalization of {self._input} needs a tensor of the shape {shape} as "
                f"{layout} here, not {tensor}; make one with its like()"
            )
        return tensor.local


class _MatrixShards(Shards):
    def __init__(self, input: DistMatrix, statistics: DistMatrix) -> None:
        require_one_grid("layer normalization", input, statistics)
        if cross_dims(input.dist):
            raise ValueError(f"cannot normalize {input}; redistribute it, as to [MC,MR]")
        self._input, groups = input, max(statistics.height // 2, 1)
        splits = input.height % groups or input.col_stride > 1
        if (groups > 1 and splits) or (statistics.height > 1 and statistics.height % 2):
            raise ValueError(
                f"{statistics.height} rows of statistics do not suit {input}; give it 2 rows, or "
                "2G for G groups that divide whole samples"
            )
        self.size, self.comm = input.height // groups, input.col_comm
        (rows, cols), (entries, samples) = input.dist, input.local.shape
        self._shape = samples, groups, entries // groups
        self._of_input = input.shape, input.dist
        self._of_group = (self.size, 1), (rows, STAR)
        self._of_statistics = (2 * groups, input.width), (STAR, cols)

    def halves(self, statistics: DistMatrix, resize: bool = False) -> tuple[Array, Array]:
        shape, dist = self._of_statistics
        if resize and statistics.dist == dist:
            require_one_grid("layer normalization", self._input, statistics)
            require_writable(statistics, "write statistics to")
            statistics.align_rows(self._input.row_align)
            statistics.resize(*shape)
        return super().halves(statistics)

    def add_up(self, statistics: DistMatrix) -> None:
        statistics.allreduce(self.comm)

    def _checked(self, matrix: DistMatrix, shape: tuple[int, int], dist: Any) -> Array:
        model = self._input
        require_one_grid("layer normalization", model, matrix)
        require_summed(matrix, "normalize with")
        if matrix.dtype.kind != "f":
            raise TypeError(f"layer normalization needs floats, not {matrix.dtype}; use astype")
        aligns = (matrix.col_align, model.col_align), (matrix.row_align, model.row_align)
        aligned = all(d is STAR or a == b for d, (a, b) in zip(dist, aligns, strict=True))
        if (matrix.dist, matrix.shape) != (dist, shape) or not aligned:
            raise ValueError(
                f"layer normalization of {model} needs a {shape[0]}×{shape[1]} {pair_name(dist)} "
                f"matrix aligned with it here, not {matrix}; make one with its like()"
            )
        return matrix.local.T
