"""Cutting a sample into pieces along an axis, and joining pieces. Each is the other's adjoint."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import dnnlib
from distmat import DistMatrix, copy
from dnnlib.placeholder import Array
from layers.layer import Dims, Layer, Matrices
from layers.whole_samples import checked_axis, samples
from operators.arguments import Ints


class _Pieces(Layer):
    """Along the first axis that is longer than 1, a piece is a range of the matrix's rows.

    That works in either layout, at the cost of a realignment. Other axes need whole samples.
    """

    axis: int = 0

    def _setup_pieces(self, whole: Dims, points: Sequence[int]) -> None:
        axis = checked_axis("axis", self.axis, whole)
        self.outer, inner = math.prod(whole[:axis]), math.prod(whole[axis + 1 :])
        self.spans = [slice(a * inner, b * inner) for a, b in itertools.pairwise(points)]

    def whole_axes(self) -> Sequence[int]:
        return range(len(self.input_dims[0])) if self.outer > 1 else ()

    def _cut(self, whole: DistMatrix, pieces: Matrices) -> None:
        for span, piece in zip(self.spans, pieces, strict=True):
            if self.outer > 1:
                dnnlib.copy(self._rows(whole)[..., span], self._rows(piece))
            else:
                copy(whole.locked_view(span), piece)

    def _join(self, pieces: Matrices, whole: DistMatrix) -> None:
        for span, piece in zip(self.spans, pieces, strict=True):
            if self.outer > 1:
                dnnlib.copy(self._rows(piece), self._rows(whole)[..., span])
            else:
                copy(piece, whole.view(span))

    def _rows(self, matrix: DistMatrix) -> Array:
        return samples(matrix, (self.outer, matrix.height // self.outer))


class Slice(_Pieces):
    """Child i gets the indices from `slice_points[i]` up to `slice_points[i + 1]` along `axis`.

    Children count in the order that they were attached. Points beyond theirs are ignored.
    """

    output_per_child = True

    slice_points: Ints

    def setup_dims(self) -> list[Dims]:
        (dims,), count = self.input_dims, max(len(self.children), 1)
        axis, points = checked_axis("axis", self.axis, dims), self.slice_points[: count + 1]
        if len(points) <= count:
            raise ValueError(
                f"its {count} children need {count + 1} slice_points, not {list(points)}; to use a "
                "piece twice, put one Identity behind it"
            )
        sizes = [stop - start for start, stop in itertools.pairwise(points)]
        if points[0] < 0 or min(sizes) < 1 or points[-1] > dims[axis]:
            raise ValueError(
                f"slice_points must ascend from at least 0 to at most {dims[axis]}, the extent of "
                f"axis {axis} of {list(dims)}, unlike {list(points)}"
            )
        self._setup_pieces(dims, points)
        self.leaves_gaps = sum(sizes) < dims[axis]
        return [(*dims[:axis], size, *dims[axis + 1 :]) for size in sizes]

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        self._cut(inputs[0], outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        if self.leaves_gaps:
            dnnlib.fill(input_grads[0].local, 0)
        self._join(output_grads, *input_grads)


class Concatenation(_Pieces):
    """The inputs end to end along `axis`. Their other dims must agree."""

    num_parents = None

    def setup_dims(self) -> Dims:
        first = self.input_dims[0]
        axis = checked_axis("axis", self.axis, first)
        for parent, dims in zip(self.parents, self.input_dims, strict=True):
            if dims[:axis] + dims[axis + 1 :] != first[:axis] + first[axis + 1 :] or len(
                dims
            ) != len(first):
                raise ValueError(
                    f'it gets {list(first)} from "{self.parents[0].name}" and {list(dims)} from '
                    f'"{parent.name}"; they may differ along axis {axis} only'
                )
        points = [0, *itertools.accumulate(dims[axis] for dims in self.input_dims)]
        self._setup_pieces(whole := (*first[:axis], points[-1], *first[axis + 1 :]), points)
        return whole

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        self._join(inputs, *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        self._cut(output_grads[0], input_grads)
