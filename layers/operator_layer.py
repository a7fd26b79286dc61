"""The layer that applies an entry-wise operator (`lbann::OperatorLayer`)."""

from __future__ import annotations

from layers.layer import Dims, Layer, Matrices
from operators import Operator


class OperatorLayer(Layer):
    """y = op(x₁, …), in either layout and with no communication. `ops` holds the one operator."""

    num_parents = None

    ops: tuple[Operator, ...]

    def setup_dims(self) -> Dims:
        if len(self.ops) != 1:
            raise ValueError(f"it takes one operator, not {len(self.ops)}; use a layer for each")
        (self.operator,) = self.ops
        self.operator.check_arguments()
        if len(self.parents) != self.operator.num_inputs:
            raise ValueError(
                f"it needs {self.operator.num_inputs} parent layer(s), but has {len(self.parents)}"
            )
        return self.common_input_dims()

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        self.operator.fp_compute(inputs, outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        self.operator.bp_compute(inputs, output_grads, input_grads)
