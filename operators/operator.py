"""The stateless entry-wise operator (LBANN's `ElementwiseOperator`)."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import dnnlib
from distmat import DistMatrix, entrywise_map
from dnnlib.placeholder import Array
from operators.arguments import Declared


class Operator(Declared):
    """A function of one entry from each input, and its derivative. Both are written with `fn`::

        class Swish(Operator):
            def forward(self, x):
                return x / (1 + fn.exp(-x))

            def backward(self, x, dy):
                s = 1 / (1 + fn.exp(-x))
                return dy * s * (1 + x * (1 - s))

    `backward` takes the inputs and then dy, and returns one gradient for each input. Each is
    traced once and compiled into a single loop, so neither may branch on an entry's value.
    """

    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]

    @property
    def num_inputs(self) -> int:
        return len(inspect.signature(self.forward).parameters)

    def fp_compute(self, inputs: Sequence[DistMatrix], outputs: Sequence[DistMatrix]) -> None:
        """y = f(x₁, …). Nothing is sent if all matrices share a distribution."""
        entrywise_map(self.forward, *inputs, out=outputs)

    def bp_compute(
        self,
        inputs: Sequence[DistMatrix],
        output_grads: Sequence[DistMatrix],
        input_grads: Sequence[DistMatrix],
    ) -> None:
        """dxₖ = dy · ∂f/∂xₖ, for all k in one pass."""
        entrywise_map(self.backward, *inputs, *output_grads, out=input_grads)

    def fp_compute_local(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        dnnlib.entrywise(self.forward, *inputs, out=outputs)

    def bp_compute_local(
        self, inputs: Sequence[Array], output_grads: Sequence[Array], input_grads: Sequence[Array]
    ) -> None:
        dnnlib.entrywise(self.backward, *inputs, *output_grads, out=input_grads)
