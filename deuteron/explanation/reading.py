"""Recording one rank's step without its memory or its peers, and reading the costs off it.

It is the recording that training would replay, so its messages are exact by construction.
"""

from __future__ import annotations

import bisect
import os
from functools import cache
from typing import Any

from deuteron.engine.memory import node_layout
from deuteron.engine.network import Arrangement, Network
from deuteron.engine.phases import phase_of
from deuteron.engine.recorded import RecordedStep
from deuteron.engine.session import Session
from deuteron.engine.step import Purpose, StepKind
from deuteron.explanation.costs import (
    Explanation,
    LayerCost,
    Memory,
    Recorded,
    Transfer,
    WeightsCost,
)
from deuteron.planning.machine import Estimate, Machine
from deuteron.planning.rehearsal import Rehearsal
from deuteron.runtime.parallel import FreeGrid, Parallel, grid_of, plan_for, typical_machine
from distmat import Communicator, DistArray, Grid
from distmat.comm.communicator import Message
from distmat.comm.tracing import Event
from distmat.comm.world import planned_world
from distmat.layout.planner import Move
from dnnlib.core.memory import without_collection
from dnnlib.core.profiling import Path
from dnnlib.recording.fusion import JOINT
from dnnlib.recording.tape import Recording
from layers import Layer, Weights
from layers.layer import form_name
from operators.declared.arguments import checked_count

MOST_RANKS = 2**20


def planned_grid(grid: Any, rank: int | None = None) -> Grid:
    """Make a grid of ranks that do not exist, as one of them sees it."""
    grid = FreeGrid.tall() if grid is None else grid
    if isinstance(grid, Grid):
        ranks = _ranks(grid.size, grid.rank if rank is None else rank)
        return type(grid)(ranks, grid.height, grid.order)
    if not isinstance(grid, tuple | list):
        return FreeGrid.tall(
            _ranks(checked_count("grid, as a number of ranks,", grid, 1), rank or 0)
        )
    if len(grid) != 2:
        raise ValueError(f"grid must be (rows, columns) or a number of ranks, not {grid!r}")
    height, width = (checked_count("each side of the grid", side, 1) for side in grid)
    return Grid(_ranks(height * width, rank or 0), height)


def _ranks(size: int, rank: int) -> Communicator:
    if size > MOST_RANKS:
        raise ValueError(f"a grid of {size:,} ranks is too large; explain at most {MOST_RANKS:,}")
    if (rank := checked_count("rank", rank, least=0)) >= size:
        raise ValueError(f"the grid has {size:,} rank(s), so rank must be below that, not {rank}")
    return planned_world(size, rank)


def explain(
    rehearsal: Rehearsal, grid: Grid, parallel: Parallel, objective: str | None, only: Any
) -> Explanation:
    """Explain a step on a `planned_grid`. With "auto", it is on nodes like this one."""
    plan, arrangement = None, Arrangement()
    if parallel is not None:
        machine = parallel if isinstance(parallel, Machine) else None
        machine = machine or typical_machine(rehearsal, _such_nodes(grid, rehearsal.backend.device))
        plan = plan_for(parallel, rehearsal, grid, machine)
        grid, arrangement = grid_of(plan, grid), plan.arrangement

    def kinds(session: Session) -> list[StepKind]:
        purpose: Purpose = "train" if session.can_train else "gradients"
        name = next(iter(session.network.objectives)) if objective is None else objective
        return [StepKind(purpose, session.batch_size, aim=session.machinery.aims.find(name, only))]

    def estimate(machine: Machine, ranks: int | None) -> Estimate:
        where = (planned_grid(ranks), Arrangement()) if ranks else (grid, arrangement)
        found = rehearsal.forecast(*where, machine, kinds)
        return Estimate((where[0].height, where[0].width), *found[:3])

    @cache
    def recorded() -> Recorded:
        with without_collection():
            rows = _Rows(session, step := RecordedStep(session.machinery, kind))
            events, kernels = rows.add_transfers(step.recording), rows.add_kernels(step)
        stored = [weights for row in rows.all for weights in row.weights]
        kept = sum(w.bytes for w in stored), sum(w.state_bytes for w in stored)
        return Recorded(events, rows.all, kernels, Memory(*kept, step.nbytes))

    (kind,) = kinds(session := rehearsal.session(grid, arrangement))
    if (
        plan is None
    ):  # a plan's step may have hundreds of micro-batches, and wait until it is asked for
        recorded()
    return Explanation(
        grid=(grid.height, grid.width),
        rank=grid.rank,
        batch_size=rehearsal.batch_size,
        dtype=rehearsal.dtype,
        backend=rehearsal.backend.name,
        plan=plan,
        _recorded=recorded,
        _estimate=estimate,
    )


def _such_nodes(grid: Grid, device: str) -> tuple[int, int]:
    """The ranks and the memory of nodes like this one, with a rank for each core or GPU."""
    memory = node_layout(planned_world(1), device)[1]
    return min(grid.size, os.cpu_count() or 1) if device == "cpu" else 1, memory


class _Rows:
    """The costs of a step: a row for each layer, and one for the objective and the callbacks."""

    def __init__(self, session: Session, step: RecordedStep) -> None:
        self._layers = session.network.layer_by_name
        self._by_layer: dict[str, LayerCost] = {}
        self._by_weights: dict[str, LayerCost] = {}
        for layer in session.network.layers:
            row = self._by_layer[layer.name] = _new_row(layer, session.network, step)
            for weights in layer.weights:
                if weights.name not in self._by_weights:
                    self._by_weights[weights.name] = row
                    row.weights.append(_weights_cost(session, weights))
        self.all = [*self._by_layer.values(), LayerCost("objective", "")]

    def add_transfers(self, recording: Recording) -> list[Event]:
        """Give each row its messages. None is dropped, so a move's is the next one recorded."""
        subjects = (call.kernel.subject(call.arguments) for call in recording.calls)
        messages = {k: found for k, found in enumerate(subjects) if isinstance(found, Message)}
        positions, placed = list(messages), {}
        for position, label, regions, move in recording.remarks:
            if isinstance(move, Move):
                layouts = str(move.source), str(move.target)
                transfer = Transfer(phase_of(regions), move.kind, *layouts)
                if sends := move.source.mesh.size(move.dims) > 1:
                    position = positions[bisect.bisect_left(positions, position)]
                placed[position, sends] = label, regions, transfer
        for position, (event, collective, _) in messages.items():
            call = recording.calls[position]
            bare = call.label, call.regions, Transfer(phase_of(call.regions))
            transfer = placed.setdefault((position, True), bare)[2]
            transfer.event, transfer.partners = event, collective.partners
        for key in sorted(placed):
            label, regions, transfer = placed[key]
            self._owner(label, regions).transfers.append(transfer)
        return [message.event for message in messages.values()]

    def add_kernels(self, step: RecordedStep) -> int:
        kernels = 0
        for call in step.plan.calls:
            if call.kernel.subject(call.arguments) is not None:
                continue
            flops = call.kernel.flops(**call.arguments) if call.kernel.flops else 0
            kernels += 1
            names = call.label.split(JOINT)
            row = self._owner(names[0], call.regions)
            row.flops += flops
            if flops and row.type:
                row.gemm_variant = self._layers[row.name].gemm_variant()
            fusion = f"{phase_of(call.regions)}: {call.label}"
            if len(names) > 1 and fusion not in row.fusions:
                row.fusions.append(fusion)
        return kernels

    def _owner(self, name: str, regions: Path) -> LayerCost:
        """Find a call's row by its phase too, since a layer and weights may have one name."""
        phase = phase_of(regions)
        found = self._by_weights if phase in ("gradient", "update") else self._by_layer
        first = found.get(name.partition(JOINT)[0], self.all[-1])  # of a bucket
        return self.all[-1] if phase == "totals" else found.get(name, first)


def _new_row(layer: Layer, network: Network, step: RecordedStep) -> LayerCost:
    inputs = (
        form or source.layer.output_form(source.output)
        for source, form, *_ in network.deliveries[layer]
    )
    return LayerCost(
        layer.name,
        type(layer).__name__,
        layer.output_dims,
        list(map(form_name, inputs)),
        [form_name(layer.output_form(k)) for k in range(len(layer.output_dims))],
        step.output_bytes(layer),
    )


def _weights_cost(session: Session, weights: Weights) -> WeightsCost:
    state = sum(matrix.local.nbytes for matrix in _state(session, weights))
    own = weights.values.local.nbytes
    return WeightsCost(weights.name, weights.shape.dims, weights.dist_name, own, state)


def _state(session: Session, weights: Weights) -> list[DistArray]:
    return list(session.state.weights[weights].moments.values())
