"""`run` and `evaluate`: LBANN's two ways to put a model to work."""

from __future__ import annotations

import copy
import time
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import dnnlib
from deuteron.callbacks.callback import Callback
from deuteron.compat.options import check_launch_options, notice, refuse_unknown_launch_options
from deuteron.data.split import Mode, Split, as_splits
from deuteron.engine.progress import Progress
from deuteron.model import Model
from deuteron.objective import ObjectiveFunction, PythonMetric
from deuteron.optimizers import Optimizer
from deuteron.surroundings import UsersModules, resolved, surroundings
from deuteron.trainer import Run, Trainer
from distmat import Grid, world
from distmat.comm.verdict import failing_together
from distmat.comm.world import is_in_job
from dnnlib import Backend
from layers import Layer
from layers.layer import Dims
from layers.naming import as_list
from layers.tensors import gathered
from operators.arguments import checked_count
from operators.datatype import as_dtype


def run(
    trainer: Trainer,
    model: Model,
    data_reader: Any,
    optimizer: Optimizer | None,
    work_dir: str | Path | None = None,
    *,
    grid: Grid | None = None,
    dtype: DTypeLike | None = None,
    backend: str | Backend | None = None,
    procs_per_node: int | None = None,
    nodes: int | None = None,
    environment: Mapping[str, Any] | None = None,
    setup_only: bool = False,
    proto_file_name: str | None = None,
    binary_protobuf: bool = False,
    experiment_dir: str | Path | None = None,
    **lbann_options: Any,
) -> int:
    """Train for `model.epochs` more epochs, then test. Returns 0, as LBANN's does.

    The data is LBANN's reader message, or maps "train", "validate" or "test" to its fields, as in
    `{"samples": x, "labels": y}`. A model that is set up goes on from where it is, by default on
    the same grid, dtype and backend. It runs in `work_dir`, with `environment` added.

    Outside an MPI job, `procs_per_node` starts that many ranks, and hands their result back to
    `model`. `setup_only` writes the experiment's prototext, and runs nothing.
    """
    if not isinstance(trainer, Trainer) or not isinstance(model, Model):
        raise TypeError("run takes a Trainer, a Model, the data and an optimizer, in that order")
    work_dir = work_dir or experiment_dir
    refuse_unknown_launch_options(lbann_options)
    if setup_only or proto_file_name or binary_protobuf:
        from deuteron.proto import save_prototext

        stamp = f"{time.strftime('%Y%m%d_%H%M%S')}_{lbann_options.get('job_name') or 'lbann'}"
        folder = resolved(work_dir or world().allgather_object(stamp)[0])
        name = proto_file_name or f"experiment.proto{'bin' if binary_protobuf else 'text'}"
        reader = None if isinstance(data_reader, Mapping) else data_reader
        parts = {"trainer": trainer, "model": model, "data_reader": reader, "optimizer": optimizer}
        folder.mkdir(parents=True, exist_ok=True)
        save_prototext(folder / name, binary_protobuf, **parts)
    if not setup_only:
        job = _Training(trainer, grid, dtype, backend, data_reader, optimizer)
        _launch(job, model, work_dir, environment, procs_per_node, nodes, **lbann_options)
    return 0


def evaluate(
    model: Model | Layer | Iterable[Layer],
    inputs: Any,
    outputs: Iterable[str | Layer] | None = None,
    extra_callbacks: Iterable[Callback] | None = None,
    training: bool = False,
    *,
    grid: Grid | None = None,
    dtype: DTypeLike | None = None,
    backend: str | Backend | None = None,
    **run_options: Any,
) -> NDArray[Any] | tuple[NDArray[Any], ...]:
    """The (B, *dims) outputs of the named layers, by default of all that have no children.

    `inputs` is flattened to (B, n), and fed as "samples" in one mini-batch. A model that is set up
    uses its weights as they are, and any other its initial ones. Its callbacks do not run.
    """
    model = copy.copy(model) if isinstance(model, Model) else Model(layers=model)
    model.callbacks, model.history, model.loaded_from = as_list(extra_callbacks), {}, set()
    model.progress = Progress()
    for name in ("proto_file_name", "binary_protobuf"):  # no prototext is needed
        run_options.pop(name, None)
    samples = np.atleast_2d(inputs)
    wanted = as_list(outputs) or [layer for layer in model.layers if not layer.children]
    trainer, flat = Trainer(max(len(samples), 1)), samples.reshape(len(samples), -1)
    found = _launch(
        _Evaluation(trainer, grid, dtype, backend, flat, wanted, training), model, **run_options
    )
    return found[0] if len(found) == 1 else tuple(found)


@dataclass
class _Job:
    """What each rank is to do with the model."""

    trainer: Trainer
    grid: Grid | None
    dtype: DTypeLike | None
    backend: str | Backend | None

    def __call__(self, model: Model) -> Any:
        raise NotImplementedError

    def _seed(self, model: Model) -> int:
        if self.trainer.random_seed is not None:
            return self.trainer.random_seed
        return model.seed

    def _prepare(
        self,
        model: Model,
        splits: dict[Mode, Split],
        optimizer: Optimizer | None,
        afresh: bool = False,
    ) -> None:
        batch_size = min(self.trainer.mini_batch_size, max(map(len, splits.values())))
        model.revive(dims := dims_of(splits))
        if not model.is_set_up:
            settings = self.grid, as_dtype(self.dtype), self._seed(model), self.backend
            model.setup(batch_size, dims, optimizer, *settings)
            return
        old = model.session
        model.carry_on(
            batch_size,
            dims,
            self.grid or old.network.grid,
            as_dtype(self.dtype, old.network.dtype),
            self._seed(model),
            dnnlib.get_backend(self.backend or old.backend),
            afresh,
        )
        if optimizer is not None:
            with failing_together(model.grid.comm):
                model.session.set_optimizer(optimizer)


@dataclass
class _Training(_Job):
    data: Any
    optimizer: Optimizer | None

    def __call__(self, model: Model) -> None:
        epochs = checked_count("epochs", model.epochs, least=0)
        with UsersModules() as modules:
            with failing_together(self.grid.comm if isinstance(self.grid, Grid) else world()):
                splits = open_splits(self.data, modules, model, self._seed(model))
                metrics = {
                    metric.name: modules.function(metric.module_dir, metric.module, metric.function)
                    for metric in model.metrics
                    if isinstance(metric, PythonMetric)
                }
            if epochs and "train" not in splits:
                raise ValueError(
                    f'the model asks for {epochs} epoch(s), but the data has no "train" part'
                )
            if epochs and not ObjectiveFunction(model.objective_function).terms:
                warnings.warn(
                    "the model has no objective_function, so it learns nothing", stacklevel=4
                )
            self._prepare(model, splits, self.optimizer)
            Run(self.trainer, model, splits, metrics).execute(epochs)


def open_splits(data: Any, modules: UsersModules, model: Model, seed: int) -> dict[Mode, Split]:
    """Of LBANN's reader message, or of a mapping from each part to its fields."""
    if not hasattr(data, "DESCRIPTOR"):
        return as_splits(data, model.data_info)
    from deuteron.data.readers import open_readers

    return open_readers(data, modules, seed)


def dims_of(splits: Mapping[Mode, Split]) -> dict[str, Dims]:
    return {
        field: d for split in reversed(list(splits.values())) for field, d in split.dims.items()
    }


@dataclass
class _Evaluation(_Job):
    samples: NDArray[Any]
    outputs: list[str | Layer]
    training: bool

    def __call__(self, model: Model) -> list[NDArray[Any]]:
        splits = as_splits({"test": {"samples": self.samples}})
        self._prepare(model, splits, None, afresh=bool(model.callbacks))  # they may write weights
        layers = list(map(model.session.network.find, self.outputs))
        run = Run(self.trainer, model, splits)
        run.keep(layers)
        run.predict(self.training)
        return [gathered(run.results.outputs[layer][0], layer.output_dims[0]) for layer in layers]


def _launch(
    job: _Job,
    model: Model,
    work_dir: str | Path | None = None,
    environment: Mapping[str, Any] | None = None,
    procs_per_node: int | None = None,
    nodes: int | None = None,
    experiment_dir: str | Path | None = None,
    **lbann_options: Any,
) -> Any:
    ranks, nodes = checked_count("procs_per_node", procs_per_node or 1, 1), nodes or 1
    in_job = is_in_job()
    check_launch_options(lbann_options, nodes, world().size if in_job else ranks, in_job)
    if in_job and ranks * nodes not in (1, world().size):
        notice([f"procs_per_node={ranks} within this job of {world().size}"])
    with surroundings(work_dir or experiment_dir, environment or {}):
        if in_job or ranks == 1:
            return job(model)
        if job.grid is not None:
            raise ValueError("a grid cannot go to ranks that do not exist yet; leave grid out")
        from deuteron.spawn import on_new_ranks

        job.backend = job.backend and dnnlib.get_backend(job.backend).name
        return on_new_ranks(ranks, job, model)
