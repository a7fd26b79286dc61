"""Sums over branches that lie on different sub-grids.

Such a layer has parents on several grids, and so runs on the whole one. Each rank gets its samples
of every term, which is a reduce-scatter. Sending the sum on to the children is an all-gather.
"""

from __future__ import annotations

import dnnlib
from distmat import DistMatrix, copy
from distmat.maps import add_up
from dnnlib.core.placeholder import Array
from layers.layer import Dims, Layer, Matrices
from layers.tensors import samples
from layers.transform.sums import Sum


class Cross_Grid_Sum(Sum):
    """A layer that gives each child the sum of all parents: an all-reduce between sub-grids."""


class Cross_Grid_Sum_Slice(Layer):
    """A layer that adds its n parents, and gives child i the i-th n-th of the sum's last axis.

    Children count in the order that they were attached.
    """

    num_parents = None

    output_per_child = True

    def setup_dims(self) -> list[Dims]:
        (*outer, last), count = self.common_input_dims(), len(self.parents)
        if last % count:
            raise ValueError(
                f"its {count} parents do not divide their last axis, of {last}; change one of those"
            )
        if len(self.children) > count:
            raise ValueError(
                f"it has {count} slices, one for each parent, but {len(self.children)} children; "
                "to use a slice twice, put one Identity behind it"
            )
        return [(*outer, last // count)] * max(len(self.children), 1)

    def whole_axes(self) -> range:
        return range(len(self.input_dims[0]))

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        add_up(inputs, total := inputs[0].like())
        for k, y in enumerate(outputs):
            dnnlib.copy(self._slice(total, k), samples(y, self.output_dims[0]))

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        first, *others = input_grads
        if len(output_grads) < len(inputs):
            dnnlib.fill(first.local, 0)
        for k, dy in enumerate(output_grads):
            dnnlib.copy(samples(dy, self.output_dims[0]), self._slice(first, k))
        for dx in others:
            copy(first, dx)

    def _slice(self, whole: DistMatrix, k: int) -> Array:
        width = self.output_dims[0][-1]
        return samples(whole, self.input_dims[0])[..., k * width : (k + 1) * width]
