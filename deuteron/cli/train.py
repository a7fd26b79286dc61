"""`deuteron train`: train a classifier, and test it"""

from __future__ import annotations

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any

from deuteron.callbacks.reporting import CallbackPrint, CallbackProgressBar
from deuteron.cli.classifiers import CLASSIFIERS, classifier
from deuteron.cli.job import UserError, add_job_arguments, join_job, plain_errors, positive
from deuteron.data.digits import read_digits
from deuteron.data.idx import read_idx_folder
from deuteron.data.labelled import LabelledData
from deuteron.experiment import run
from deuteron.model import DEFAULT_SEED, Model
from deuteron.objective import Metric
from deuteron.optimizers import Adam, Optimizer
from deuteron.trainer import Trainer
from distmat import Grid
from distmat.comm.verdict import failing_together
from dnnlib import get_backend, num_threads
from layers import CategoricalAccuracy

_EPOCHS, _BATCH_SIZE = 20, 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", help="digits (the default), or a folder of IDX files")
    add(
        "--model",
        default="mlp",
        help="mlp (the default), lenet, or a prototext file, whose settings replace the defaults",
    )
    add_job_arguments(parser)
    add(
        "--layout",
        default="model",
        choices=["model", "data"],
        help="what to split (default: model)",
    )
    add("--epochs", type=positive, help=f"default: {_EPOCHS}")
    add("--batch-size", type=positive, help=f"over all ranks (default: {_BATCH_SIZE})")
    add("--learning-rate", type=float, help="default: Adam with 0.001")
    add(
        "--hidden",
        type=positive,
        nargs="+",
        metavar="WIDTH",
        help="the hidden dense layers (default: 256 128 100, and 128 for lenet)",
    )
    add("--dropout", type=float, default=0.1, help="the share of units to drop (default: 0.1)")
    add("--seed", type=int, help=f"default: {DEFAULT_SEED}")
    add("--dtype", default="float32", choices=["float32", "float64"], help="default: float32")
    add("--backend", help="default: the best that `deuteron info` lists")
    add("--json", type=Path, metavar="FILE", help="write the results there")


def execute(options: argparse.Namespace) -> int:
    if not 0 <= options.dropout < 1:
        raise UserError(f"--dropout must be at least 0 and below 1, not {options.dropout}")
    comm = join_job(options)
    with plain_errors():
        with failing_together(comm):
            if options.json and comm.rank == 0:
                _check_writable(options.json)
            (trainer, model, data, optimizer), about = _experiment(options)
            backend = get_backend(options.backend)
        grid = Grid.tall(comm)
        if comm.rank == 0:
            print(
                f"Training {about}: {grid} grid, {num_threads()} thread(s) per rank, "
                f"{backend.name} backend",
                flush=True,
            )
        run(trainer, model, data, optimizer, grid=grid, dtype=options.dtype, backend=backend)
        results = _results(model)
        if options.json and comm.rank == 0:
            options.json.write_text(json.dumps(results, indent=2) + "\n")
        if results["losses"][-1:] == [None]:
            raise UserError("the loss is no longer finite; try a lower --learning-rate")
    return 0


def _experiment(options: argparse.Namespace) -> tuple[tuple[Trainer, Model, Any, Optimizer], str]:
    """The arguments of `run`, and a few words on them. An option beats what a file says."""
    trainer = model = data = optimizer = None
    if options.model not in CLASSIFIERS:
        trainer, model, data, optimizer = _load(options.model)
    about = options.model if model else f"a {options.layout}-parallel {options.model}"
    if options.data or data is None:
        labelled = _read(options.data or "digits")
        model, data = model or classifier(options, labelled.num_classes), labelled.splits()
        about += f" on {options.data or 'digits'} ({len(labelled.train.labels):,} samples)"
    assert model is not None
    trainer, optimizer = trainer or Trainer(_BATCH_SIZE), optimizer or Adam()
    model.epochs = options.epochs or (_EPOCHS if options.model in CLASSIFIERS else model.epochs)
    trainer.mini_batch_size = options.batch_size or trainer.mini_batch_size
    if options.seed is not None:
        trainer.random_seed = options.seed
    if options.learning_rate is not None:
        optimizer.learn_rate = options.learning_rate
    if not any(isinstance(c, CallbackPrint | CallbackProgressBar) for c in model.callbacks):
        model.callbacks.append(CallbackProgressBar())
    return (trainer, model, data, optimizer), about


def _load(file: str) -> tuple[Trainer | None, Model | None, Any, Optimizer | None]:
    from deuteron.proto import load_prototext

    if not Path(file).is_file():
        raise UserError(f"--model must be mlp, lenet or a prototext file, and {file} is none")
    if (experiment := load_prototext(file)).model is None:
        raise UserError(f"{file} has no model; name a file that has a `model {{ ... }}`")
    return experiment


def _read(source: str) -> LabelledData:
    if source == "digits":
        return read_digits()
    if not Path(source).is_dir():
        raise UserError(
            f"--data must be `digits` or a folder of IDX files, and {source} is neither"
        )
    return read_idx_folder(Path(source))


def _check_writable(path: Path) -> None:
    """Find out now, not after the training."""
    if path.is_dir() or not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise UserError(f"--json cannot write {path}; name a file in a folder that exists")


def _results(model: Model) -> dict[str, Any]:
    losses, tested = (
        model.history.get("train", {}).get("objective", []),
        model.history.get("test", {}),
    )
    accuracies = [
        tested[metric.name][-1] / (100 if metric.unit == "%" else 1)
        for metric in model.metrics
        if tested and isinstance(metric, Metric) and isinstance(metric.layer, CategoricalAccuracy)
    ]
    return {
        "losses": [loss if math.isfinite(loss) else None for loss in losses],
        "test_accuracy": accuracies[0] if accuracies else None,
        "ranks": model.grid.size,
        "grid": str(model.grid),
        "backend": model.session.backend.name,
    }
