"""Recording one rank's step without its memory or its peers, and reading the costs off it.

It is the recording that training would replay, so its messages are exact by construction.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from deuteron.engine.buckets import Buckets
from deuteron.engine.network import Network
from deuteron.engine.phases import phase_of
from deuteron.engine.session import Session
from deuteron.engine.step import Purpose, RecordedStep, StepKind
from deuteron.explanation.costs import Explanation, LayerCost, Memory, Transfer, WeightsCost
from deuteron.optimizers import Optimizer
from deuteron.runtime.hooks import recorded_hooks
from deuteron.runtime.model import BaseModel
from deuteron.runtime.setup import InputDims, checked_micro_batch_size, new_network
from distmat import Communicator, DistArray, Grid
from distmat.comm.communicator import Message
from distmat.comm.tracing import Event
from distmat.comm.world import planned_world
from distmat.layout.planner import Move
from dnnlib import Backend, get_backend
from dnnlib.core.memory import without_collection
from dnnlib.core.profiling import Path
from dnnlib.recording.fusion import JOINT
from dnnlib.recording.tape import Recording
from layers import Layer, Weights
from layers.layer import form_name
from operators.declared.arguments import checked_count

MOST_RANKS = 2**20

_ELSEWHERE = np.empty(0, np.uint8)  # as a buffer's storage, it keeps that out of the arena


def planned_grid(grid: Any, rank: int | None = None) -> Grid:
    """Make a grid of ranks that do not exist, as one of them sees it."""
    grid = Grid.tall() if grid is None else grid
    if isinstance(grid, Grid):
        return Grid(_ranks(grid.size, grid.rank if rank is None else rank), grid.height, grid.order)
    if not isinstance(grid, tuple | list):
        return Grid.tall(_ranks(checked_count("grid, as a number of ranks,", grid, 1), rank or 0))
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


def planner(
    model: BaseModel,
    batch_size: int,
    input_dims: InputDims,
    optimizer: Optimizer | None,
    dtype: DTypeLike,
    backend: str | Backend | None,
    objective: str | None = None,
    only: Any = None,
) -> Callable[[Grid], Explanation]:
    """Make a function that explains the model's step with these settings, on any grid."""
    batch_size = checked_count("batch_size", batch_size, least=1)
    micro_batch_size = checked_micro_batch_size(model)
    backend, hooks = get_backend(backend), recorded_hooks(model.callbacks)

    def planned_session(grid: Grid) -> Session:
        """Make a session whose weights and optimizer state are placeholders."""
        network = new_network(model, input_dims, dtype, backend, grid)
        with Recording():
            session = Session(network, Buckets(network), batch_size, 0, backend, micro_batch_size)
            session.set_optimizer(optimizer)
        session.set_hooks(hooks)
        for weights in network.weights:
            for matrix in (weights.values, *_state(session, weights)):
                matrix.local.buffer.storage = _ELSEWHERE
        return session

    def explain(grid: Grid) -> Explanation:
        with without_collection():
            session = planned_session(grid)
            purpose: Purpose = "train" if session.can_train else "gradients"
            name = next(iter(session.network.objectives)) if objective is None else objective
            aim = session.machinery.aims.find(name, only)
            step = RecordedStep(session.machinery, StepKind(purpose, batch_size, aim=aim))
            rows = _Rows(session, step)
            events, kernels = rows.add_transfers(step.recording), rows.add_kernels(step)
        stored = [weights for row in rows.all for weights in row.weights]
        kept = sum(w.bytes for w in stored), sum(w.state_bytes for w in stored)
        return Explanation(
            events,
            grid=(grid.height, grid.width),
            rank=grid.rank,
            batch_size=batch_size,
            dtype=session.network.dtype.name,
            backend=backend.name,
            layers=rows.all,
            kernels=kernels,
            memory=Memory(*kept, step.nbytes),
            _on_ranks=lambda count: explain(planned_grid(count)),
        )

    return explain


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

    def add_kernels(self, step: RecordedStep) -> list[tuple[int, int]]:
        kernels = []
        for call in step.plan.calls:
            if call.kernel.subject(call.arguments) is not None:
                continue
            flops = call.kernel.flops(**call.arguments) if call.kernel.flops else 0
            kernels.append((flops, sum(array.nbytes for array in call.arrays())))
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
        for source, form, _ in network.deliveries[layer]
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
