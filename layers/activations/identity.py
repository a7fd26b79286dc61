"""Layers that pass their input on. The recording elides their copies, so they cost nothing."""

from __future__ import annotations

from distmat import DistMatrix, copy, entrywise_map
from layers.layer import Layer, Matrices


class Identity(Layer):
    """y = x."""

    can_split_samples = True

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        self._pass_on(*inputs, *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        self._pass_on(*output_grads, *input_grads)

    def _pass_on(self, source: DistMatrix, target: DistMatrix) -> None:
        copy(source, target)


class Split(Identity):
    """A layer that gives x to every child and adds their gradients, as any layer does."""


class Evaluation(Identity):
    """An identity with which LBANN ends each term and metric. Here they need none."""


class StopGradient(Identity):
    """y = x, with no gradient."""

    differentiable = False


class Dummy(StopGradient):
    """A child that uses nothing, as for a piece of a Slice that is not wanted."""


class TrainingSwitch(Layer):
    """y is the first input in training, and the second otherwise. Both are computed."""

    can_split_samples = True

    num_parents = 2

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        copy(inputs[not self.step.training], *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        copy(output_grads[0], input_grads[not self.step.training])
        entrywise_map(lambda: 0.0, out=input_grads[self.step.training])


class IdentityZero(Identity):
    """The identity, or with `freeze=True` zero in both directions."""

    def _pass_on(self, source: DistMatrix, target: DistMatrix) -> None:
        entrywise_map(lambda x: 0.0 if self.freeze else x, source, out=target)
