"""Writing a fine-tuned GPT-2 as a folder that transformers loads."""

from __future__ import annotations

import json
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from deuteron.files import write_on_root
from deuteron.model import Model
from deuteron.models.hub import WEIGHTS, Repository
from deuteron.models.transformer import HEAD, PREFIX, gpt2
from deuteron.setting_up import new_network
from distmat.comm.verdict import failing_together

_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"


def export_gpt2(
    model: Model, folder: str | os.PathLike[str], source: str | os.PathLike[str]
) -> None:
    """Write a folder that transformers loads. The config and tokenizer are those of `source`."""
    from deuteron.checkpoint.shards import write_tensors

    comm, repository = model.grid.comm, Repository(source)
    with failing_together(comm):
        config = repository.json("config.json") | {"architectures": ["GPT2LMHeadModel"]}
        _require_alike(model, source)
        found = map(repository.optional_file, _TOKENIZER_FILES if comm.rank == 0 else ())
        tokenizer = list(filter(None, found))
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    text = json.dumps(config, indent=2)
    write_on_root(comm, Path(folder, WEIGHTS), partial(write_tensors, _tensors(model)))
    write_on_root(comm, Path(folder, "config.json"), lambda file: file.write_text(text))
    for path in comm.allgather_object(tokenizer)[0]:
        write_on_root(comm, Path(folder, path.name), partial(shutil.copyfile, path))


def _tensors(model: Model) -> dict[str, Any]:
    """By transformers' names, with q, k and v side by side. Only rank 0 gets any."""
    parts: dict[str, list[Any]] = {}
    for weights in sorted(model.session.network.weights, key=lambda weights: weights.name):
        matrix = weights.values.to_numpy().T.astype(np.float32, copy=False)
        name = weights.name.partition(":")[0]
        if model.grid.rank == 0:
            key = name if name == HEAD else PREFIX + name
            parts.setdefault(key, []).append(matrix if weights.shape.cols else matrix[0])
    return {key: np.ascontiguousarray(np.concatenate(x, axis=-1)) for key, x in parts.items()}


def _require_alike(model: Model, source: str | os.PathLike[str]) -> None:
    """transformers would make up the weights that a folder lacks."""
    plain = new_network(gpt2(source, seq_len=1), {}, "float32", model.session.backend, model.grid)
    own = {(w.name, w.shape.dims) for w in model.session.network.weights}
    wanted = {(w.name, w.shape.dims) for w in plain.weights}
    if own != wanted:
        name, dims = min(own ^ wanted)
        raise ValueError(
            f"only {'the model' if (name, dims) in own else source} has weights {name} with the "
            f"dims {list(dims)}; name the source that it came from, or use model.export_weights"
        )
