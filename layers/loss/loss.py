"""What the layers with one number per sample have in common."""

from __future__ import annotations

import math
from collections.abc import Sequence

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
    def _num_entries(self) -> int:
        return math.prod(self.input_dims[0])


class ClassLoss(Loss):
    """Compares a vector of scores with a one-hot label, or with the number of a class."""

    def classes_to_encode(self, input_dims: Sequence[Dims]) -> int:
        if len(input_dims) != 2 or math.prod(input_dims[1]) > 1:
            return 0
        count = math.prod(input_dims[0])
        return count if 1 < count == max(input_dims[0]) else 0
