"""A step: a sweep that is recorded once and then replayed, or run layer by layer for a debugger."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

import dnnlib
from deuteron.engine.feed import Batch, Inlet
from deuteron.engine.network import Network
from deuteron.engine.phases import COMPILING, working_on
from deuteron.engine.sweep import Sweep
from deuteron.optimizers import OptimizerState
from distmat import DistMatrix, DistTensor, copy
from dnnlib import Backend
from dnnlib.collector import without_collection
from dnnlib.placeholder import Array
from dnnlib.recording.placement import Arena
from dnnlib.recording.program import Plan, Program
from dnnlib.recording.tape import Recording
from layers import Layer, Weights
from layers.layer import StepContext

Purpose = Literal["train", "gradients", "evaluate", "predict"]


class StepKind(NamedTuple):
    """There is one recording for each of these."""

    purpose: Purpose
    batch_size: int
    outputs: tuple[Layer, ...] = ()
    training: bool | None = None  # by default, whether the purpose involves backprop
    keeps_gradients: bool = False  # of a training step, as backprop gives them


class Results(NamedTuple):
    """What a step leaves behind, until the model's next step."""

    totals: Array | None
    outputs: dict[Layer, list[DistMatrix]]
    gradients: dict[Weights, DistMatrix]


class Hooks(NamedTuple):
    """Code that is recorded into each step but those for `gradients`, after one of its passes."""

    forward: tuple[Callable[[Sweep], None], ...] = ()
    backward: tuple[Callable[[Sweep], None], ...] = ()


@dataclass
class Machinery:
    """What all steps of one model share."""

    network: Network
    backend: Backend
    seed: int
    step_number: Array
    optimizers: Mapping[Weights, OptimizerState]
    arena: Arena
    micro_batch_size: int | None
    hooks: Hooks = field(default_factory=Hooks)
    stops_at_nan: Array = field(default_factory=lambda: np.zeros((), bool))


class NanLoss(FloatingPointError):
    """Raised on all ranks between the forward pass and backprop, so before any update."""


@dnnlib.kernel
def _stop_at_nan(sums: Array, is_wanted: Array) -> None:
    if is_wanted and math.isnan(sum(sums.tolist())):
        raise NanLoss


def targets(network: Network, purpose: Purpose, outputs: tuple[Layer, ...]) -> list[Layer]:
    """The layers that a step is run for."""
    averaging = [x for x in network.layers if x.keeps_averages] if purpose == "train" else []
    return [*([] if purpose == "predict" else network.reported), *outputs, *averaging]


class Step:
    """`load` a batch, then `run`. This base class runs the layers' code anew every time.

    Gradient accumulation is several sweeps in one step. They never live at the same time, so their
    activations share memory, and only the last one's backprop sends the gradients.
    """

    def __init__(self, machinery: Machinery, kind: StepKind) -> None:
        self.machinery, self.kind = machinery, kind

    @property
    def nbytes(self) -> int:
        """Of its temporaries, as far as that is known beforehand."""
        return 0

    def load(self, batch: Batch, first: int) -> None:
        with dnnlib.using(self.machinery.backend):
            self._sweeps = self._new_sweeps()
        for inlet in self._new_inlets(lambda matrix: matrix):
            inlet.fill(batch, first)

    def run(self) -> Results:
        with dnnlib.using(self.machinery.backend):
            return self._perform()

    @property
    def outputs(self) -> dict[Layer, list[DistMatrix]]:
        """Of all layers and micro-batches. Only this base class keeps them."""
        layers = self._sweeps[0].layers
        return {x: [y for sweep in self._sweeps for y in sweep.outputs[x]] for x in layers}

    def output_bytes(self, layer: Layer) -> int:
        """This rank's share of what the layer gives for one micro-batch."""
        return sum(y.local.nbytes for y in self._sweeps[0].outputs.get(layer, ()))

    def _new_sweeps(self) -> list[Sweep]:
        """One for each micro-batch."""
        shared, (purpose, size, outputs, training, _) = self.machinery, self.kind
        training = purpose in ("train", "gradients") if training is None else training
        rest = size, training, purpose == "train", shared.seed, shared.step_number
        most, wanted = shared.micro_batch_size or size, targets(shared.network, purpose, outputs)
        return [
            Sweep(shared.network, StepContext(min(most, size - first), first, *rest), wanted)
            for first in range(0, size, most)
        ]

    def _new_inlets(self, real: Callable[[DistMatrix], DistMatrix]) -> list[Inlet]:
        return [
            Inlet(layer.data_field, real(matrix), sweep.context.first_sample)
            for sweep in self._sweeps
            for layer, matrix in sweep.fed.items()
        ]

    def _perform(self) -> Results:
        purpose, last, totals = self.kind.purpose, self._sweeps[-1], None
        self._begin()
        for sweep in self._sweeps:
            sweep.forward()
            for hook in self.machinery.hooks.forward if purpose != "gradients" else ():
                hook(sweep)
            totals = None if purpose == "predict" else sweep.own_totals(totals)
            if sweep is not last and purpose in ("train", "gradients"):
                sweep.accumulate()
        outputs = {layer: self._joined(layer) for layer in self.kind.outputs}
        if totals is not None:
            last.complete_totals(totals)
            if purpose == "train" and (count := len(last.network.terms)):
                with working_on("objective", "totals"):
                    _stop_at_nan(totals[0, :count], self.machinery.stops_at_nan)
        gradients = self._train(last) if purpose == "train" else {}
        if purpose == "gradients":
            last.backward(last.gradients.__setitem__)
            gradients = {w: last.with_penalty(w, g) for w, g in last.gradients.items()}
        return Results(totals, outputs, gradients)

    def _begin(self) -> None:
        network = self.machinery.network
        for weights in network.weights:
            weights.clear_gradient()
        for layer in self._sweeps[0].layers:
            if layer.surveyed_input is not None:
                source = network.sources[layer][layer.surveyed_input]
                pieces = [sweep.preview(source) for sweep in self._sweeps]
                with working_on(layer.name, "forward"):
                    layer.survey(pieces)

    def _joined(self, layer: Layer) -> list[DistMatrix]:
        """The layer's outputs for the whole mini-batch."""
        if len(self._sweeps) == 1:
            return self._sweeps[0].outputs[layer]
        wholes = layer.new_outputs(self.kind.batch_size)
        for sweep in self._sweeps:
            first, stop = (
                sweep.context.first_sample,
                sweep.context.first_sample + sweep.context.batch_size,
            )
            for piece, whole in zip(sweep.outputs[layer], wholes, strict=True):
                is_tensor = isinstance(whole, DistTensor)
                copy(
                    piece,
                    whole.view(0, first, stop)
                    if is_tensor
                    else whole.view(slice(None), slice(first, stop)),
                )
        return wholes

    def _train(self, sweep: Sweep) -> dict[Weights, DistMatrix]:
        def update(weights: Weights, gradient: DistMatrix) -> None:
            with working_on(weights.name, "update"):
                self.machinery.optimizers[weights].update(sweep.with_penalty(weights, gradient))

        if not (self.machinery.hooks.backward or self.kind.keeps_gradients):
            sweep.backward(update)
            return {}
        sweep.backward(sweep.gradients.__setitem__)
        kept = dict(sweep.gradients) if self.kind.keeps_gradients else {}
        for hook in self.machinery.hooks.backward:
            hook(sweep)
        for weights, gradient in sweep.gradients.items():
            update(weights, gradient)
        return kept


class RecordedStep(Step):
    """Making one records it, which sends nothing. Its first `load` compiles and binds it."""

    def __init__(self, machinery: Machinery, kind: StepKind) -> None:
        super().__init__(machinery, kind)
        with without_collection(), dnnlib.using(machinery.backend), Recording() as self.recording:
            self._sweeps = self._new_sweeps()
            self._results = self._perform()
        self._replay: Callable[[], None] | None = None

    def load(self, batch: Batch, first: int) -> None:
        if self._replay is None:
            with without_collection(), dnnlib.region(COMPILING):
                self._replay = self._bind()
        for inlet in self._inlets:
            inlet.fill(batch, first)

    def run(self) -> Results:
        assert self._replay is not None
        self._replay()
        return self._results

    @cached_property
    def plan(self) -> Plan:
        totals, outputs, gradients = self._results
        kept = [matrix.local for matrix in itertools.chain(*outputs.values(), gradients.values())]
        kept += [] if totals is None else [totals]
        with without_collection():
            fed = [matrix.local for sweep in self._sweeps for matrix in sweep.fed.values()]
            return Plan(self.recording, fed, kept)

    @property
    def nbytes(self) -> int:
        return self.plan.nbytes

    def _bind(self) -> Program:
        totals, outputs, gradients = self._results
        program = Program(self.plan, self.machinery.arena)

        def real(matrix: DistMatrix) -> DistMatrix:
            return matrix.with_local(program.array(matrix.local))

        self._inlets = self._new_inlets(real)
        gradients = {weights: real(gradient) for weights, gradient in gradients.items()}
        outputs = {layer: list(map(real, matrices)) for layer, matrices in outputs.items()}
        self._results = Results(program.array(totals), outputs, gradients)
        return program


def new_step(machinery: Machinery, kind: StepKind) -> Step:
    eager = os.environ.get("DEUTERON_EAGER", "0") not in ("", "0")
    return (Step if eager else RecordedStep)(machinery, kind)
