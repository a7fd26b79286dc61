"""What the layers with one number per sample have in common."""

from __future__ import annotations

import math

from layers.layer import Dims, Layer


class Loss(Layer):
    """Compares a prediction with a target that has as many entries."""

    can_split_samples = True

    num_parents = 2

    def setup_dims(self) -> Dims:
        if len({math.prod(dims) for dims in self.input_dims}) > 1:
            self.common_input_dims()
        return (1,)

    def tensor_dims(self, index: int) -> Dims:
        return self.input_dims[0]

    @property
    def num_entries(self) -> int:
        return math.prod(self.input_dims[0])
