"""A step that is recorded once, on placeholders, and then replayed."""

from __future__ import annotations

import itertools
from functools import cached_property

import dnnlib
from deuteron.engine.feed import Batch
from deuteron.engine.phases import COMPILING
from deuteron.engine.step import Machinery, Results, Step, StepKind
from distmat.transfer.copy import Target
from dnnlib.core.memory import without_collection
from dnnlib.recording.program import Plan, Program
from dnnlib.recording.tape import Recording


class RecordedStep(Step):
    """A step that is recorded when it is made, which sends nothing. `bind` compiles it."""

    def __init__(self, machinery: Machinery, kind: StepKind) -> None:
        super().__init__(machinery, kind)
        with without_collection(), dnnlib.using(machinery.backend), Recording() as self.recording:
            self._sweeps = self._new_sweeps()
            self._results = self._perform()
        self._recorded = self._results
        self._bound: Program | None = None

    def bind(self) -> None:
        if self._bound is None:
            with without_collection(), dnnlib.region(COMPILING):
                self._bound = self._bind()

    def evict(self) -> None:
        """The arena that all recordings share must grow, so this one will be bound anew."""
        self._bound, self._inlets, self._results = None, [], self._recorded

    def load(self, batch: Batch, first: int) -> None:
        for inlet in self._inlets:
            inlet.fill(batch, first)

    def run(self) -> Results:
        assert self._bound is not None
        for inlet in self._inlets:
            inlet.spread()
        self._bound()
        return self._results

    @cached_property
    def plan(self) -> Plan:
        _, outputs, gradients = self._recorded
        kept = [matrix.local for matrix in itertools.chain(*outputs.values(), gradients.values())]
        with without_collection():
            fed = [matrix.local for sweep in self._sweeps for matrix in sweep.fed.values()]
            return Plan(self.recording, fed, kept)

    @property
    def nbytes(self) -> int:
        return self.plan.nbytes

    def _bind(self) -> Program:
        totals, outputs, gradients = self._recorded
        program = Program(self.plan, self.machinery.arena, tenant=self)

        def real(matrix: Target) -> Target:
            return matrix.with_local(program.array(matrix.local))

        self._inlets = self._new_inlets(real)
        gradients = {weights: real(gradient) for weights, gradient in gradients.items()}
        outputs = {layer: list(map(real, matrices)) for layer, matrices in outputs.items()}
        self._results = Results(totals, outputs, gradients)
        return program
