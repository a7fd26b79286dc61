"""The squared L2 norm, step for step as in LBANN's `l2_norm2_impl.hpp`."""

from __future__ import annotations

from typing import Any

import dnnlib
from distmat import STAR, DistMatrix, copy, entrywise_map, partial_sums
from layers.layer import Dims, Layer, Matrices


class L2Norm2(Layer):
    """y = Σᵢ xᵢ², and dx = 2·x·dy.

    The workspace is one row, spread like the input's columns: [STAR,MR] beside [MC,MR]. Its
    replicas are the ranks that share a sample, so summing over them completes each norm. A tensor
    takes the same steps within `partial_sums` and `copy`.
    """

    can_split_samples = True

    def setup_dims(self) -> Dims:
        return (1,)

    def setup_data(self) -> None:
        self.workspace = DistMatrix(self.grid, (STAR, self.dist[1]), self.dtype)

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        (x,), (y,), workspace = inputs, outputs, self.workspace
        if self.mesh:
            copy(partial_sums(_square, x, axis=self.feature_axes), y)
            return
        workspace.empty()
        workspace.align_with(x)
        workspace.resize(1, x.width)

        self.local_fp_compute(x)
        workspace.allreduce(workspace.redundant_comm)
        copy(workspace, y)

        workspace.empty()

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        (x,), (dy,), (dx,), workspace = inputs, output_grads, input_grads, self.workspace
        if self.mesh:
            entrywise_map(_gradient, x, dy, out=dx)
            return
        workspace.empty()
        workspace.align_with(x)
        copy(dy, workspace)

        self.local_bp_compute(x, dx)

        workspace.empty()

    def local_fp_compute(self, x: DistMatrix) -> None:
        dnnlib.reduce(_square, x.local, out=self.workspace.local)

    def local_bp_compute(self, x: DistMatrix, dx: DistMatrix) -> None:
        dnnlib.entrywise(_gradient, x.local, self.workspace.local, out=dx.local)


def _square(x: Any) -> Any:
    return x * x


def _gradient(x: Any, dy: Any) -> Any:
    return 2 * x * dy
