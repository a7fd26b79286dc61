"""`deuteron train`: train a classifier or a regression, and test it"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import sys
from pathlib import Path
from typing import Any

from deuteron.callbacks.checkpoint import CallbackCheckpoint
from deuteron.callbacks.reporting import CallbackPrint, CallbackProgressBar
from deuteron.cli.classifiers import CLASSIFIERS, named_model
from deuteron.cli.data_options import (
    add_data_arguments,
    check_writable,
    refuse_file_options,
    training_data,
)
from deuteron.cli.job import UserError, add_job_arguments, join_job, plain_errors, positive
from deuteron.data.formats.source import listed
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
    add_data_arguments(parser, trains=True)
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
    add("--checkpoint", metavar="DIR", help="save there after each epoch, and resume from there")
    add("--checkpoint-steps", type=positive, metavar="N", help="also save every N steps")
    add("--json", type=Path, metavar="FILE", help="write the results there")


def execute(options: argparse.Namespace) -> int:
    if not 0 <= options.dropout < 1:
        raise UserError(f"--dropout must be at least 0 and below 1, not {options.dropout}")
    if options.checkpoint_steps and not options.checkpoint:
        raise UserError("--checkpoint-steps needs --checkpoint DIR")
    comm = join_job(options)
    with plain_errors():
        with failing_together(comm):
            if options.json and comm.rank == 0:
                check_writable("--json", options.json, options)
            (trainer, model, data, optimizer), labelled = _experiment(options)
            backend = get_backend(options.backend)
        grid = Grid.tall(comm)
        if comm.rank == 0:
            print(
                f"Training {_about(options, labelled)}: {grid} grid, {num_threads()} thread(s) "
                f"per rank, {backend.name} backend",
                *([_about_data(labelled)] if labelled else []),
                sep="\n",
                flush=True,
            )
        try:
            run(trainer, model, data, optimizer, grid=grid, dtype=options.dtype, backend=backend)
        except FloatingPointError as error:
            afresh = f", and another folder than {options.checkpoint}" * bool(options.checkpoint)
            raise UserError(f"{error}; try a lower --learning-rate{afresh}") from error
        unit = labelled.info.target_scaling.spread[0] ** 2 if labelled else 1.0
        results = _results(model, unit)
        if comm.rank == 0 and unit != 1 and results["test_loss"] is not None:
            print(f"test loss in the original units: {results['test_loss']:.6g}", flush=True)
        if options.json and comm.rank == 0:
            options.json.write_text(json.dumps(results, indent=2) + "\n")
        if results["losses"][-1:] == [None]:
            raise UserError("the loss is no longer finite; try a lower --learning-rate")
    return 0


def _experiment(
    options: argparse.Namespace,
) -> tuple[tuple[Trainer, Model, Any, Optimizer], LabelledData | None]:
    """The arguments of `run`, and any data that we have read. An option beats what a file says."""
    trainer = model = data = optimizer = labelled = None
    if options.model not in CLASSIFIERS:
        trainer, model, data, optimizer = _load(options.model)
    if options.data or data is None:
        labelled = training_data(options, scales_target=model is None)
        model, data = model or named_model(options, labelled), labelled.splits(options.dtype)
        model.data_info = dataclasses.asdict(labelled.info)
    else:
        refuse_file_options(options)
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
    if options.checkpoint:
        periods = {"checkpoint_epochs": 1, "checkpoint_steps": options.checkpoint_steps or 0}
        model.callbacks[:] = [c for c in model.callbacks if not isinstance(c, CallbackCheckpoint)]
        model.callbacks.append(CallbackCheckpoint(checkpoint_dir=options.checkpoint, **periods))
    return (trainer, model, data, optimizer), labelled


def _load(file: str) -> tuple[Trainer | None, Model | None, Any, Optimizer | None]:
    from deuteron.proto import load_prototext

    if not Path(file).is_file():
        raise UserError(f"--model must be mlp, lenet or a prototext file, and {file} is none")
    if (experiment := load_prototext(file)).model is None:
        raise UserError(f"{file} has no model; name a file that has a `model {{ ... }}`")
    return experiment


def _about(options: argparse.Namespace, data: LabelledData | None) -> str:
    name = f"a {options.layout}-parallel " * (options.model in CLASSIFIERS) + options.model
    on = f" on {options.data or 'digits'} ({len(data.train.labels):,} samples)" if data else ""
    return f"{name}{on}"


def _about_data(data: LabelledData) -> str:
    """All that was chosen by default, so that a wrong choice is seen."""
    classes, columns = data.info.classes, data.info.columns
    task = f"{len(classes):,} classes: {listed(classes)}" if classes else "a regression"
    names = f" ({listed(columns.features)})" if columns.features else ""
    line = (
        f"Predicting {data.origin} ({task}) from {'×'.join(map(str, columns.dims))} "
        f"feature(s){names}; testing on {len(data.test.labels) if data.test else 0:,} samples"
    )
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def _results(model: Model, unit: float) -> dict[str, Any]:
    """`unit` takes the loss of a standardized target back to the original units."""
    losses, test_losses = (
        [
            unit * x if math.isfinite(x) else None
            for x in model.history.get(mode, {}).get("objective", [])
        ]
        for mode in ("train", "test")
    )
    tested = model.history.get("test", {})
    accuracies = [
        tested[metric.name][-1] / (100 if metric.unit == "%" else 1)
        for metric in model.metrics
        if tested and isinstance(metric, Metric) and isinstance(metric.layer, CategoricalAccuracy)
    ]
    return {
        "losses": losses,
        "test_loss": test_losses[-1] if test_losses else None,
        "test_accuracy": accuracies[0] if accuracies else None,
        "ranks": model.grid.size,
        "grid": str(model.grid),
        "backend": model.session.backend.name,
    }
