"""Finding the layer at which a mini-batch turns NaN."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from deuteron.engine.feed import Batch
from deuteron.engine.step import Machinery, Step, StepKind
from distmat import DistMatrix
from layers import Input, Layer

_FINITE, _INFINITE, _NAN = range(3)


def first_fault(machinery: Machinery, batch: Batch, size: int) -> str:
    """Runs the forward pass again, layer by layer and with the same random numbers.

    An infinity may be meant, as in a mask, so it counts only where it leads to the first NaN.
    """
    step, network = Step(machinery, StepKind("evaluate", size, training=True)), machinery.network
    step.load(batch, 0)
    with np.errstate(all="ignore"):
        step.run()
    layers = list(step.outputs)
    # The running statistics of batch norm have seen this mini-batch, but do not act on it.
    own = [
        (_worst(step.outputs[x]), _worst(w.values for w in x.weights if w.trainable))
        for x in layers
    ]
    worst = np.max(network.grid.comm.allgather_object(own), axis=0)
    outputs, weights = (dict(zip(layers, column, strict=True)) for column in worst.T)
    if (first := next((x for x in layers if outputs[x] == _NAN), None)) is None:
        return "no layer gives a NaN, but the objective adds up infinities of both signs"
    layer: Layer = first
    while parent := next((p for p in layer.parents if outputs[p] != _FINITE), None):
        layer = parent
    what = "a NaN" if layer is first else f"an infinity, which becomes a NaN in the {first.label}"
    if isinstance(layer, Input):
        return f"the field {layer.data_field!r} of the {layer.label} has {what}. Correct the data"
    cause = "Its weights are not finite" if weights[layer] else "Its inputs are finite"
    return (
        f"the {layer.label} is the first to give {what}. {cause}. If training has diverged, lower "
        "the learning rate or clip the gradients"
    )


def _worst(matrices: Iterable[DistMatrix]) -> int:
    arrays = [matrix.local for matrix in matrices]
    if any(np.isnan(array).any() for array in arrays):
        return _NAN
    return _INFINITE if any(np.isinf(array).any() for array in arrays) else _FINITE
