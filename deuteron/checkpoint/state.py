"""Saving a model and restoring it. All ranks make each call, and fail together."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from deuteron.checkpoint import graph, manifest, shards, store
from deuteron.checkpoint.manifest import Manifest, OptimizerEntry, Piece, WeightsEntry, as_json
from deuteron.engine.handover import require_same_shape
from deuteron.engine.session import Session
from deuteron.engine.signature import difference, graph_nodes, swap
from deuteron.files import write_on_root
from deuteron.model import Model
from deuteron.setting_up import grid_or_default
from distmat import Communicator, DistMatrix, Grid
from distmat.comm.verdict import failing_together
from dnnlib import Backend
from layers import Weights
from layers.naming import blaming


def save(model: Model, folder: Path, keep: int = 1, is_periodic: bool = False) -> str | None:
    """Add a checkpoint to the folder. Returns the reason, if `load` will not be able to open it."""
    session, comm = model.session, model.grid.comm
    places = {weights: place for place, weights in enumerate(session.network.weights)}
    stored: int | str = 0
    with store.adding(comm, folder, keep, is_periodic) as draft:
        with store.writing(comm, folder):
            own = shards.write(draft, comm.rank, _matrices(session, places, session.optimizers))
            if own:
                store.flush(shards.path(draft, comm.rank))
        pieces = comm.allgather_object(own)
        with store.writing(comm, folder):
            if comm.rank == 0:
                stored = graph.write(model, draft)
                _manifest(model, stored, pieces).write(draft)
                store.flush(*draft.glob(graph.FILE), draft / manifest.FILE)
    return stored if isinstance(stored, str) else None


def load(
    path: str | os.PathLike[str],
    grid: Grid | None = None,
    backend: str | Backend | None = None,
    batch_size: int | None = None,
    trains: bool = True,
) -> Model:
    """`deuteron.load`. Unless it `trains`, the model needs no memory for the default optimizer."""
    grid = grid_or_default(grid)
    comm = grid.comm
    with failing_together(comm):
        folder = store.find(Path(path)) if comm.rank == 0 else None
    folder = comm.allgather_object(folder)[0]
    assert folder is not None
    found = read_manifest(comm, folder)
    with _reading(comm, folder):
        text = graph.read(folder, found.graph) if isinstance(found.graph, int) else b""
    with failing_together(comm), blaming(f"the checkpoint {folder}"):
        if isinstance(found.graph, str):
            raise ValueError(
                f"its model could not be stored ({found.graph}). Build the model in a script, and "
                "give it CallbackCheckpoint(restart_dir=...)"
            )
        model, optimizer = graph.build(text)
    model.data_info = found.data_info
    settings = optimizer if trains else None, grid, found.dtype, found.seed, backend
    with blaming(f"the checkpoint {folder}"):
        model.setup(batch_size or found.batch_size, found.input_dims, *settings)
    restore(model, folder, found)
    progress = model.session.progress
    progress.should_stop, progress.next_start = False, None
    return model


def read_manifest(comm: Communicator, folder: Path) -> Manifest:
    with _reading(comm, folder):
        return Manifest.read(folder)


def require_same_training(model: Model, folder: Path, found: Manifest) -> None:
    """The grid, layouts, dtype, batch size, optimizer and the objective's scales may change."""
    nodes = graph_nodes(model.session.network)
    problem = difference(nodes, found.layers, "this model", "it") or swap(nodes, found.layers)
    if model.session.seed != found.seed:
        problem = problem or f"it has the seed {found.seed}, and this run {model.session.seed}"
    for key in (own := as_json(model.data_info)) | found.data_info:
        if len({json.dumps(info.get(key), sort_keys=True) for info in (own, found.data_info)}) > 1:
            was, now = (f"{info.get(key)!s:.200}" for info in (found.data_info, own))
            problem = problem or f"its data had {key} = {was}, and this run's has {now}"
    if problem:
        raise ValueError(
            f"the checkpoint {folder} is of another training: {problem}. Undo that change to "
            "resume it, or use another folder to start afresh"
        )


def restore(
    model: Model, folder: Path, found: Manifest, origins: Sequence[Any] | None = None
) -> None:
    """Into a model that is set up, on any grid. If anything is amiss, nothing is changed.

    The graph must be the same, unless there are the saved network's `origins` to match weights by.
    An optimizer of another class starts without state.
    """
    session, network = model.session, model.session.network
    if origins is None:
        require_same_training(model, folder, found)
    known = {origin: place for place, origin in enumerate(origins or network.origins)}
    pairs = zip(network.weights, network.origins, strict=True)
    places = {weights: known[origin] for weights, origin in pairs if origin in known}
    for weights, place in places.items() if origins else ():
        require_same_shape(weights, found.weights[place].shape == weights.shape.matrix)
    with _reading(network.grid.comm, folder):
        kept = dict(_optimizer_entries(session, places, found.weights))
        keys = {key for shard in found.shards for key in shard}
        matrices = _matrices(session, places, kept)
        matrices = {k: m for k, m in matrices.items() if k in keys or k.endswith("/values")}
        shards.verify(folder, found.shards, matrices)
    with _reading(network.grid.comm, folder):
        shards.read(folder, found.shards, matrices)
    for weights, entry in kept.items():
        state = session.optimizers[weights]
        state.steps = entry.steps
        if entry.first_rate == state.first_rate:  # else the user has asked for another
            state.optimizer.learn_rate = entry.rate
    session.steps_done, session.epochs_done = found.steps, found.epochs
    model.history, model.data_info = found.history, found.data_info
    session.progress = found.progress


def export_weights(model: Model, file: Path) -> None:
    """Only rank 0 holds them all."""
    comm, arrays = model.grid.comm, dict[str, Any]()
    for weights in model.session.network.weights:
        array = weights.gathered(weights.values)
        if comm.rank == 0:
            arrays[weights.name] = array
    write_on_root(comm, file, partial(shards.write_tensors, arrays))


def _manifest(model: Model, stored: int | str, pieces: list[dict[str, Piece]]) -> Manifest:
    session, network = model.session, model.session.network

    def entry(weights: Weights) -> OptimizerEntry | None:
        if (state := session.optimizers.get(weights)) is None:
            return None
        rule = state.optimizer
        return OptimizerEntry(rule.label, state.steps, state.first_rate, rule.learn_rate)

    return Manifest(
        steps=session.steps_done,
        epochs=session.epochs_done,
        seed=session.seed,
        batch_size=session.batch_size,
        dtype="float32" if network.dtype == "float32" else "float64",
        input_dims=network.input_dims,
        data_info=model.data_info,
        history=model.history,
        progress=session.progress,
        graph=stored,
        layers=graph_nodes(network),
        weights=[WeightsEntry(w.name, w.shape.matrix, entry(w)) for w in network.weights],
        shards=pieces,
    )


def _optimizer_entries(
    session: Session, places: Mapping[Weights, int], entries: Sequence[WeightsEntry]
) -> Iterator[tuple[Weights, OptimizerEntry]]:
    for weights, place in places.items():
        if place >= len(entries) or entries[place].shape != weights.shape.matrix:
            raise ValueError(f"it has no {weights.label} with the dims {list(weights.shape.dims)}")
        entry, state = entries[place].optimizer, session.optimizers.get(weights)
        if entry and state and entry.kind == state.optimizer.label:
            yield weights, entry


def _matrices(
    session: Session, places: Mapping[Weights, int], with_state: Collection[Weights]
) -> dict[str, DistMatrix]:
    matrices = {}
    for weights, place in places.items():
        state = session.optimizers[weights].matrices if weights in with_state else {}
        for name, matrix in {"values": weights.values, **state}.items():
            matrices[f"{place}/{name}"] = matrix
    return matrices


@contextlib.contextmanager
def _reading(comm: Communicator, folder: Path) -> Iterator[None]:
    with failing_together(comm):
        try:
            yield
        except (OSError, ValueError, TypeError) as error:
            earlier = [path for path in store.checkpoints(folder.parent) if path.name < folder.name]
            remedy = "If it is damaged, copy it again"
            remedy += f", or remove it to fall back on {earlier[-1].name}" if earlier else ""
            message = f"cannot read the checkpoint {folder}: {str(error).rstrip('.')}. {remedy}"
            raise ValueError(message) from None
