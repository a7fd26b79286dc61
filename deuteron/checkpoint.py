"""Checkpoints: all that training has changed in a model, in a form that any grid can read.

A checkpoint is a folder. Each rank writes the entries that it owns into one safetensors file.
`manifest.json` says which rows and columns of which matrix each of those tensors holds, with its
checksum. The folder gets its name only once it is whole.
"""

from __future__ import annotations

import itertools
import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from deuteron.engine.session import Session
from deuteron.model import Model
from distmat import DistMatrix
from distmat.comm.verdict import failing_together
from distmat.layout import Box, box_shape, box_size, intersect, locate
from layers import Weights

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def save(model: Model, folder: Path, progress: Any = None) -> None:
    """All ranks must call it. `progress` is any JSON value, which `restore` gives back."""
    session, comm = model.session, model.grid.comm
    draft = folder.with_name(f".{folder.name}.draft")
    with failing_together(comm):
        if comm.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
    with failing_together(comm):
        own = _write_shard(session, draft / f"shard-{comm.rank}.safetensors")
    shards = comm.allgather_object(own)
    with failing_together(comm):
        if comm.rank == 0:
            manifest = _describe(model) | {"shards": shards, "progress": progress}
            (draft / MANIFEST).write_text(json.dumps(manifest))
            _flush(draft / MANIFEST, draft)
            draft.rename(folder)
            _flush(folder.parent)


def restore(model: Model, folder: Path, origins: Sequence[Any] | None = None) -> Any:
    """Into a model that is set up, on any grid. If anything is amiss, nothing is changed.

    The graph must be the same, unless there are the saved network's `origins` to match weights by.
    """
    session, network = model.session, model.session.network
    known = {origin: place for place, origin in enumerate(origins or network.origins)}
    places = {
        w: known[o] for w, o in zip(network.weights, network.origins, strict=True) if o in known
    }
    with failing_together(model.grid.comm):
        try:
            manifest = json.loads((folder / MANIFEST).read_text())
            _check(manifest, _describe(model)["layers"] if origins is None else None, places)
            stored = {
                w: manifest["optimizers"][places[w]] for w in places.keys() & session.optimizers
            }
            kept = {
                w: e
                for w, e in stored.items()
                if e and e["kind"] == session.optimizers[w].optimizer.label
            }
            found = {key for shard in manifest["shards"] for key in shard}
            matrices = {
                key: matrix
                for key, matrix in _matrices(session, places, kept)
                if key in found or key.endswith("/values")
            }
            entries = _read_shards(folder, manifest["shards"], matrices)
            counters = int(manifest["steps"]), int(manifest["epochs"])
        except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
            raise ValueError(f"cannot resume from {folder}: {error}") from error
    for key, matrix in matrices.items():
        matrix.local[...] = entries[key]
    for weights, entry in kept.items():
        state = session.optimizers[weights]
        state.steps = entry["steps"]
        if entry["first_rate"] == state.first_rate:  # else the user has asked for another
            state.optimizer.learn_rate = entry["rate"]
    (session.steps_done, session.epochs_done), model.history = counters, manifest["history"]
    return manifest["progress"]


def _describe(model: Model) -> dict[str, Any]:
    session, network = model.session, model.session.network
    states = map(session.optimizers.get, network.weights)
    return {
        "format_version": FORMAT_VERSION,
        "layers": [
            [_kind(layer), *map(list, layer.output_dims), [p.position for p in layer.parents]]
            for layer in network.users_layers
        ],
        "weights": [list(weights.shape.matrix) for weights in network.weights],
        "optimizers": [
            state
            and {
                "kind": state.optimizer.label,
                "steps": state.steps,
                "first_rate": state.first_rate,
                "rate": state.optimizer.learn_rate,
            }
            for state in states
        ],
        "steps": session.steps_done,
        "epochs": session.epochs_done,
        "history": model.history,
    }


def _kind(layer: Any) -> str:
    return type(getattr(layer, "operator", layer)).__name__


def _check(stored: dict[str, Any], layers: list[Any] | None, places: Mapping[Weights, int]) -> None:
    if stored["format_version"] != FORMAT_VERSION:
        raise ValueError(f"its format version is {stored['format_version']}; upgrade Deuteron")

    def require_equal(what: str, place: int, theirs: Any, own: Any) -> None:
        if theirs != own:
            raise ValueError(
                f"it is of another model: number {place} of its {what} is {theirs}, and of this "
                f"model's {own}. Use another folder to start afresh"
            )

    for place, pair in enumerate(itertools.zip_longest(stored["layers"], layers) if layers else ()):
        require_equal("layers", place, *pair)
    for weights, place in places.items():
        require_equal("weights", place, stored["weights"][place], list(weights.shape.matrix))


def _matrices(
    session: Session, places: Mapping[Weights, int], with_state: Any
) -> Iterator[tuple[str, DistMatrix]]:
    for weights, place in places.items():
        yield f"{place}/values", weights.values
        if weights in with_state:
            for name, matrix in session.optimizers[weights].matrices.items():
                yield f"{place}/{name}", matrix


def _write_shard(session: Session, file: Path) -> dict[str, Any]:
    """Of replicas, the first writes. A tensor is the transpose of a local matrix, so in C order."""
    places = {weights: place for place, weights in enumerate(session.network.weights)}
    own = {
        key: matrix
        for key, matrix in _matrices(session, places, session.optimizers)
        if matrix.redundant_comm.rank == 0 and matrix.local.size
    }
    try:
        save_file({key: matrix.local.T for key, matrix in own.items()}, file)
    except SafetensorError as error:
        raise OSError(f"cannot write {file}: {error}") from None
    _flush(file)
    return {
        key: {
            "indices": [[part.start, part.stop, part.step] for part in matrix.indices],
            "crc32": zlib.crc32(matrix.local.T),
        }
        for key, matrix in own.items()
    }


def _read_shards(
    folder: Path, shards: list[Any], matrices: dict[str, DistMatrix]
) -> dict[str, Any]:
    """This rank's entries of each matrix, from the tensors that have any."""
    entries = {key: np.empty_like(matrix.local) for key, matrix in matrices.items()}
    missing = {key: array.size for key, array in entries.items()}
    for rank, shard in enumerate(shards):
        boxes: dict[str, Box] = {
            key: tuple(range(*part) for part in shard[key]["indices"])
            for key in shard.keys() & matrices
        }
        parts = {key: intersect(box, matrices[key].indices) for key, box in boxes.items()}
        if not (parts := {key: part for key, part in parts.items() if box_size(part)}):
            continue
        with safe_open(file := folder / f"shard-{rank}.safetensors", "numpy") as tensors:
            for key, part in parts.items():
                tensor = tensors.get_tensor(key)
                if (zlib.crc32(tensor), tensor.T.shape) != (
                    shard[key]["crc32"],
                    box_shape(boxes[key]),
                ):
                    raise ValueError(f"{file.name} is damaged; remove this checkpoint")
                entries[key][locate(part, matrices[key].indices)] = tensor.T[
                    locate(part, boxes[key])
                ]
                missing[key] -= box_size(part)
    if any(missing.values()):
        raise ValueError("its manifest does not list every entry once; remove this checkpoint")
    return entries


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
