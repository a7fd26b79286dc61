"""A network with memory behind it: weights, optimizer state, and the steps recorded so far."""

from __future__ import annotations

from collections import OrderedDict
from functools import cache

import numpy as np

import dnnlib
from deuteron.engine.diagnosis import first_fault
from deuteron.engine.feed import Batch, count_samples
from deuteron.engine.network import Network
from deuteron.engine.phases import LOADING
from deuteron.engine.step import (
    Hooks,
    Machinery,
    NanLoss,
    Purpose,
    Results,
    Step,
    StepKind,
    new_step,
    targets,
)
from deuteron.optimizers import NoOptimizer, Optimizer, OptimizerState
from distmat.comm.verdict import failing_together
from dnnlib import Backend
from dnnlib.placeholder import Array
from dnnlib.recording.placement import Arena
from layers import Input, Layer, Weights
from layers.naming import blaming

_MOST_RECORDINGS = 32
_WEIGHTS_STREAM = -1  # where a layer's random key has its position


class Session:
    """All that `Model.setup` makes, and all that training changes."""

    def __init__(
        self,
        network: Network,
        batch_size: int,
        seed: int,
        backend: Backend,
        micro_batch_size: int | None,
    ) -> None:
        self.micro_batch_size = micro_batch_size
        self.network, self.batch_size, self.seed, self.backend = network, batch_size, seed, backend
        self.steps_done = self.epochs_done = 0
        self.optimizer: Optimizer | None = None
        self.optimizers: dict[Weights, OptimizerState] = {}
        self._steps: OrderedDict[StepKind, Step] = OrderedDict()
        self._step_number = np.zeros((), np.int64)
        self.machinery = Machinery(
            network, backend, seed, self._step_number, self.optimizers, Arena(), micro_batch_size
        )
        self._inputs = cache(self._find_inputs)
        self._can_be_trained = [weights for weights in network.weights if weights.trainable]
        with dnnlib.using(backend):
            for weights in network.weights:
                with blaming(weights.label):
                    weights.allocate(network.grid)

    def initialize_weights(self) -> None:
        with dnnlib.using(self.backend):
            for position, weights in enumerate(self.network.weights):
                with blaming(weights.label):
                    weights.initialize(self.seed, _WEIGHTS_STREAM, position)
            for layer in self.network.layers:
                layer.finish_weights()

    def set_optimizer(self, default: Optimizer | None) -> None:
        """Weights whose optimizer keeps its class keep their state.

        One with the same arguments as before also keeps the rate that a schedule has given it.
        """
        _check_optimizer(default)
        for weights in self._can_be_trained:
            with blaming(weights.label):
                _check_optimizer(weights.optimizer)
        self.optimizer = default
        for weights in self._can_be_trained:
            optimizer, state = weights.optimizer or default, self.optimizers.pop(weights, None)
            weights.trainable = not isinstance(optimizer, NoOptimizer)
            if optimizer is None or not weights.trainable:
                continue
            if state is None or type(state.optimizer) is not type(optimizer):
                state = OptimizerState(optimizer, weights.values)
            elif state.given != optimizer.argument_values():
                state.adopt(optimizer)
            self.optimizers[weights] = state
        self._steps.clear()

    @property
    def hooks(self) -> Hooks:
        return self.machinery.hooks

    def set_hooks(self, hooks: Hooks) -> None:
        if hooks != self.machinery.hooks:
            self.machinery.hooks = hooks
            self._steps.clear()

    @property
    def can_train(self) -> bool:
        return all(w in self.optimizers for w in self.network.weights if w.trainable)

    def record(self, kind: StepKind) -> Step:
        """The step of this kind. Recording a new one sends nothing."""
        if kind not in self._steps:
            if kind.purpose == "train" and not self.can_train:
                raise ValueError("the model has no optimizer; pass one, such as Adam()")
            self._steps[kind] = new_step(self.machinery, kind)
            if len(self._steps) > _MOST_RECORDINGS:
                self._steps.popitem(last=False)
        self._steps.move_to_end(kind)
        return self._steps[kind]

    def count_samples(self, batch: Batch, purpose: Purpose, outputs: tuple[Layer, ...] = ()) -> int:
        size = count_samples(batch, self._inputs(purpose, outputs), self.network.input_dims)
        return self.batch_size if size is None else size

    def run(self, kind: StepKind, batch: Batch, first: int = 0, turn: int = 0) -> Results:
        """One step on `kind.batch_size` samples of a checked batch, from sample `first` on.

        Between two training steps, each `turn` has random numbers of its own.
        """
        if kind not in self._steps:
            with failing_together(self.network.grid.comm):
                self.record(kind)
        step = self.record(kind)
        with dnnlib.region(LOADING):
            step.load(batch, first)
        if read_ahead := getattr(batch, "read_ahead", None):
            read_ahead()
        self._step_number[()] = self.steps_done + (turn << 36)
        updated = self.optimizers.values() if kind.purpose == "train" else ()
        for state in updated:
            state.prepare()
        results = step.run()
        self.steps_done += kind.purpose == "train"
        for state in updated:
            state.steps += 1
        return results

    def train(self, kind: StepKind, batch: Batch) -> Results:
        """`run`, but a loss that is NaN raises an error instead of ruining the weights."""
        self.machinery.stops_at_nan[()] = True
        try:
            return self.run(kind, batch)
        except NanLoss:
            fault = first_fault(self.machinery, batch, kind.batch_size)
            raise FloatingPointError(
                f"the loss is NaN in training step {self.steps_done + 1}: {fault}"
            ) from None
        finally:
            self.machinery.stops_at_nan[()] = False

    def statistics(self, totals: Array, batch_size: int) -> dict[str, float]:
        """The objective and each metric, as means over the mini-batch."""
        network, sums = self.network, iter(totals[0].tolist())
        objective = sum(term.scale * next(sums) for term in network.terms) / batch_size
        metrics = {
            metric.name: next(sums) / batch_size * (100 if metric.unit == "%" else 1)
            for metric in network.metrics
        }
        objective += sum(scale / 2 * next(sums) for scale in network.l2_scales.values())
        return {"objective": objective, **metrics}

    def _find_inputs(self, purpose: Purpose, outputs: tuple[Layer, ...]) -> list[Input]:
        needed = self.network.needed_for(targets(self.network, purpose, outputs))
        return [layer for layer in needed if isinstance(layer, Input)]


def _check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, Optimizer):
        optimizer.check_arguments()
    elif optimizer is not None:
        raise TypeError(f"the optimizer must be an object such as Adam(), not {optimizer!r}")
