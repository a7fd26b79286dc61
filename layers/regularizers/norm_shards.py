"""A rank's part of a normalization's matrices, checked, and seen as (samples, groups, entries)."""

from __future__ import annotations

from typing import Any

import numpy as np

from distmat import STAR, DistMatrix
from distmat.distribution import cross_dims, pair_name
from distmat.redistribution import require_one_grid
from dnnlib.memory import overlap
from dnnlib.placeholder import Array
from dnnlib.slices import LONGEST


class Shards:
    """`x` is the input, and `mean` and `variance` have one entry per sample and group.

    A group has `size` entries over all ranks. Checks go by what all ranks know, so all fail alike.
    """

    def __init__(self, input: DistMatrix, statistics: DistMatrix, resize: bool = False) -> None:
        require_one_grid("layer normalization", input, statistics)
        if statistics.dtype.itemsize < input.dtype.itemsize:
            raise TypeError(f"statistics of {input.dtype} need that precision too; use float64")
        if cross_dims(input.dist):
            raise ValueError(f"cannot normalize {input}; redistribute it, as to [MC,MR]")
        self._input, self._groups = input, max(statistics.height // 2, 1)
        splits = input.height % self._groups or input.col_stride > 1
        if (self._groups > 1 and splits) or (statistics.height > 1 and statistics.height % 2):
            raise ValueError(
                f"{statistics.height} rows of statistics do not suit {input}; give it 2 rows, or "
                "2G for G groups that divide whole samples"
            )
        self.size = input.height // self._groups
        self.x = self.like_input(input)
        self.mean, self.variance = self.halves(statistics, resize)

    def like_input(self, matrix: DistMatrix) -> Array:
        self._check(matrix, self._input.dist, self._input.shape)
        samples = matrix.local.T
        return samples.reshape(samples.shape[0], self._groups, samples.shape[1] // self._groups)

    def per_entry(self, matrix: DistMatrix | None, absent: float | None = None) -> Any:
        if matrix is None:
            return absent
        self._check(matrix, (self._input.dist[0], STAR), (self.size, 1))
        return matrix.local.T[None]

    def halves(self, statistics: DistMatrix, resize: bool = False) -> tuple[Array, Array]:
        dist, shape = (STAR, self._input.dist[1]), (2 * self._groups, self._input.width)
        if resize and statistics.dist == dist:
            require_one_grid("layer normalization", self._input, statistics)
            statistics.require_writable("write statistics to")
            statistics.align_rows(self._input.row_align)
            statistics.resize(*shape)
        self._check(statistics, dist, shape)
        both = statistics.local.T[:, :, None]
        return both[:, : self._groups], both[:, self._groups :]

    def can_fuse(self, output: Array, *others: Array) -> bool:
        """Whether a fused kernel may take these, given that it trusts its pointers."""
        given = [x for x in (self.x, *others) if x is not None]
        return bool(
            self._input.col_stride == 1
            and 1 < self.size <= LONGEST
            and self.x.size
            and self.mean.dtype == np.float64
            and all(x.dtype == output.dtype for x in given)
            and not any(overlap(x, output) for x in given)
        )

    def _check(self, matrix: DistMatrix, dist: Any, shape: tuple[int, int]) -> None:
        model = self._input
        require_one_grid("layer normalization", model, matrix)
        matrix.require_summed("normalize with")
        if matrix.dtype.kind != "f":
            raise TypeError(f"layer normalization needs floats, not {matrix.dtype}; use astype")
        aligns = (matrix.col_align, model.col_align), (matrix.row_align, model.row_align)
        aligned = all(d is STAR or a == b for d, (a, b) in zip(dist, aligns, strict=True))
        if (matrix.dist, matrix.shape) != (dist, shape) or not aligned:
            raise ValueError(
                f"layer normalization of {model} needs a {shape[0]}×{shape[1]} {pair_name(dist)} "
                f"matrix aligned with it here, not {matrix}; make one with its like()"
            )
