"""Callbacks that change the course of training."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

import dnnlib
from deuteron.callbacks.callback import Callback
from deuteron.engine.sweep import Sweep
from distmat import entrywise_map
from dnnlib import fn
from operators.arguments import Names

if TYPE_CHECKING:
    from deuteron.trainer import Run


class CallbackClipGradientNorm(Callback):
    """Scales gradients down to an L2 norm of at most `value`: each, or jointly if `global_norm`.

    Every entry counts once, however many ranks hold it. The norms share one all-reduce.
    """

    weights: Names = ()
    global_norm: bool = False
    value: float

    def on_backward_prop_end(self, sweep: Sweep) -> None:
        if not self.value >= 0:
            raise ValueError(f"{self.label}: value is a norm, so at least 0, not {self.value}")
        clipped = [w for w in sweep.network.find_weights(self.weights) if w in sweep.gradients]
        squares = dnnlib.empty((1, len(clipped)), np.float64)
        own = [squares[:, k : k + 1] for k in range(len(clipped))]
        for weights, square in zip(clipped, own, strict=True):
            gradient = sweep.gradients[weights]
            share = 1 / gradient.redundant_comm.size
            dnnlib.reduce(lambda g, share: share * g * g, gradient.local, share, out=square)
        sweep.network.grid.comm.allreduce(squares)
        if self.global_norm:
            total = dnnlib.empty((1, 1), np.float64)
            dnnlib.reduce(lambda square: square, squares, out=total)
            own = [total] * len(clipped)

        def factor(square: Any) -> Any:
            return fn.where(fn.sqrt(square) > self.value, self.value / fn.sqrt(square), 1.0)

        for weights, square in zip(clipped, own, strict=True):
            gradient, scale = sweep.gradients[weights], dnnlib.empty((1, 1), np.float64)
            dnnlib.entrywise(factor, square, out=scale)
            sweep.gradients[weights] = gradient.like()
            entrywise_map(np.multiply, gradient, scale[0, 0, ...], out=sweep.gradients[weights])


class CallbackEarlyStopping(Callback):
    """Ends training after `patience` + 1 validations without a new lowest objective."""

    steers_training = True

    patience: int = 0

    def on_validation_end(self, run: Run) -> None:
        if has_stalled(run.memory(self), run.means["objective"], self.patience):
            run.should_stop = True
            if run.is_root:
                print(f"Model 0 terminating training due to early stopping at epoch {run.epoch}")


class CallbackSetWeightsValue(Callback):
    """Fills the named weights with `value`, just before training step `step`, counted from 0."""

    steers_training = True

    weights: str
    value: float = 0.0
    step: int = 0

    def setup(self, run: Run) -> None:
        run.network.find_weights([self.weights])

    def on_batch_begin(self, run: Run) -> None:
        if run.step == self.step:
            entrywise_map(lambda: self.value, out=run.network.weights_by_name[self.weights].values)


def has_stalled(memory: dict[str, Any], objective: float, patience: int) -> bool:
    """Whether this is one too many without a new low. The count then starts again from it."""
    is_lowest = objective < memory.get("lowest", math.inf)
    memory["waited"] = 0 if is_lowest else memory.get("waited", 0) + 1
    stalled: bool = memory["waited"] > patience
    if stalled or is_lowest:
        memory.update(lowest=objective, waited=0)
    return stalled
