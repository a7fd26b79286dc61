"""`deuteron train`: train a classifier, and test it"""

from __future__ import annotations

import argparse
import json
import math
import os
from pathlib import Path

from deuteron.callbacks.reporting import CallbackProgressBar
from deuteron.cli.job import UserError, add_job_arguments, join_job, plain_errors, positive
from deuteron.data.digits import read_digits
from deuteron.data.idx import read_idx_folder
from deuteron.data.labelled import LabelledData
from deuteron.model import DEFAULT_SEED, Model
from deuteron.objective import Metric
from deuteron.optimizers import Adam
from deuteron.trainer import Trainer, run
from distmat import Grid
from distmat.comm.verdict import failing_together
from dnnlib import get_backend, num_threads
from layers import (
    CategoricalAccuracy,
    CrossEntropy,
    Dropout,
    FullyConnected,
    Input,
    Layer,
    Relu,
    Softmax,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", default="digits", help="digits (the default), or a folder of IDX files")
    add("--model", default="mlp", choices=["mlp"], help="default: mlp")
    add_job_arguments(parser)
    add(
        "--layout",
        default="model",
        choices=["model", "data"],
        help="what to split (default: model)",
    )
    add("--epochs", type=positive, default=20, help="default: 20")
    add("--batch-size", type=positive, default=64, help="over all ranks (default: 64)")
    add("--learning-rate", type=float, default=1e-3, help="Adam's (default: 0.001)")
    add(
        "--hidden",
        type=positive,
        nargs="+",
        default=[256, 128, 100],
        metavar="WIDTH",
        help="the MLP's hidden layers (default: 256 128 100)",
    )
    add("--dropout", type=float, default=0.1, help="the share of units to drop (default: 0.1)")
    add("--seed", type=int, default=DEFAULT_SEED, help=f"default: {DEFAULT_SEED}")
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
            data, backend = _read(options.data), get_backend(options.backend)
        grid, model = Grid.tall(comm), _classifier(options, data.num_classes)
        if comm.rank == 0:
            print(
                f"Training a {options.layout}-parallel {options.model} on {options.data} "
                f"({len(data.train.labels):,} samples): {grid} grid, {num_threads()} thread(s) "
                f"per rank, {backend.name} backend",
                flush=True,
            )
        trainer = Trainer(options.batch_size, random_seed=options.seed)
        optimizer = Adam(learn_rate=options.learning_rate)
        run(
            trainer,
            model,
            data.splits(),
            optimizer,
            grid=grid,
            dtype=options.dtype,
            backend=backend,
        )
        if options.json and comm.rank == 0:
            options.json.write_text(json.dumps(_results(model), indent=2) + "\n")
        if not math.isfinite(model.history["train"]["objective"][-1]):
            raise UserError("the loss is no longer finite; try a lower --learning-rate")
    return 0


def _read(source: str) -> LabelledData:
    if source == "digits":
        return read_digits()
    if not Path(source).is_dir():
        raise UserError(
            f"--data must be `digits` or a folder of IDX files, and {source} is neither"
        )
    return read_idx_folder(Path(source))


def _classifier(options: argparse.Namespace, num_classes: int) -> Model:
    layout = f"{options.layout}_parallel"
    hidden: Layer = Input(data_field="samples")
    labels = Input(data_field="labels")
    for width in options.hidden:
        hidden = FullyConnected(hidden, num_neurons=width, has_bias=True, data_layout=layout)
        hidden = Relu(hidden, data_layout=layout)
        hidden = Dropout(hidden, keep_prob=1 - options.dropout, data_layout=layout)
    logits = FullyConnected(hidden, num_neurons=num_classes, has_bias=True, data_layout=layout)
    # A few classes are not worth splitting: whole samples need no message for the softmax.
    probabilities = Softmax(logits, name="probabilities")
    return Model(
        options.epochs,
        objective_function=CrossEntropy(probabilities, labels),
        metrics=[Metric(CategoricalAccuracy(probabilities, labels), name="accuracy", unit="%")],
        callbacks=[CallbackProgressBar()],
    )


def _check_writable(path: Path) -> None:
    """Find out now, not after the training."""
    if path.is_dir() or not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise UserError(f"--json cannot write {path}; name a file in a folder that exists")


def _results(model: Model) -> dict[str, object]:
    losses = model.history["train"]["objective"]
    return {
        "losses": [loss if math.isfinite(loss) else None for loss in losses],
        "test_accuracy": model.history["test"]["accuracy"][-1] / 100,
        "ranks": model.grid.size,
        "grid": str(model.grid),
        "backend": model.session.backend.name,
    }
