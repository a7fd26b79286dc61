"""The training loop: epochs of mini-batches, validation after each, and a test at the end."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from typing import Any

from numpy.typing import DTypeLike

import dnnlib
from deuteron.callbacks.callback import Callback
from deuteron.data.split import Mode, Split, as_splits
from deuteron.model import DEFAULT_SEED, Model
from deuteron.objective import ObjectiveFunction
from deuteron.optimizers import Optimizer
from distmat import Grid
from distmat.comm.verdict import failing_together
from dnnlib import Backend
from layers.naming import as_list, blaming
from operators.arguments import checked_count
from operators.datatype import as_dtype


class Trainer:
    """How to train (`lbann::trainer`). `mini_batch_size` counts the samples of all ranks."""

    def __init__(
        self,
        mini_batch_size: int,
        name: str | None = None,
        random_seed: int | None = None,
        callbacks: Callback | Iterable[Callback] = (),
    ) -> None:
        self.mini_batch_size = checked_count("mini_batch_size", mini_batch_size, least=1)
        self.name, self.random_seed = name or "trainer0", random_seed
        self.callbacks: list[Callback] = as_list(callbacks)


def run(
    trainer: Trainer,
    model: Model,
    data_reader: Any,
    optimizer: Optimizer | None,
    *,
    grid: Grid | None = None,
    dtype: DTypeLike | None = None,
    backend: str | Backend | None = None,
) -> int:
    """Train for `model.epochs` more epochs, then test. Returns 0, as LBANN's does.

    The data maps "train", "validate" or "test" to its fields, as in `{"samples": x, "labels": y}`.
    A model that is set up goes on from where it is, by default on the same grid, dtype and backend.
    """
    if not isinstance(trainer, Trainer) or not isinstance(model, Model):
        raise TypeError("run takes a Trainer, a Model, the data and an optimizer, in that order")
    splits = as_splits(data_reader)
    epochs = checked_count("epochs", model.epochs, least=0)
    if epochs and "train" not in splits:
        raise ValueError(f'the model asks for {epochs} epoch(s), but the data has no "train" part')
    if epochs and not ObjectiveFunction(model.objective_function).terms:
        warnings.warn("the model has no objective_function, so it learns nothing", stacklevel=2)
    _prepare(trainer, model, splits, optimizer, grid, dtype, backend)
    Run(trainer, model, splits).execute(epochs)
    return 0


def _prepare(
    trainer: Trainer,
    model: Model,
    splits: dict[Mode, Split],
    optimizer: Optimizer | None,
    grid: Grid | None,
    dtype: DTypeLike | None,
    backend: str | Backend | None,
) -> None:
    batch_size = min(trainer.mini_batch_size, max(map(len, splits.values())))
    dims = {field: d for split in reversed(splits.values()) for field, d in split.dims.items()}
    seed = trainer.random_seed
    if not model.is_set_up:
        seed = DEFAULT_SEED if seed is None else seed
        model.setup(batch_size, dims, optimizer, grid, as_dtype(dtype), seed, backend)
        return
    old = model.session
    model.carry_on(
        batch_size,
        grid or old.network.grid,
        as_dtype(dtype, old.network.dtype),
        old.seed if seed is None else seed,
        dnnlib.get_backend(backend or old.backend),
    )
    with failing_together(model.grid.comm):
        model.session.set_optimizer(optimizer or old.optimizer)


class Run:
    """One call of `run`, as callbacks see it (LBANN's execution context).

    During a pass, `mode` is "train", "validate" or "test", `batches_done` counts up to
    `num_batches`, and `latest` and `means` hold the objective and the metrics of the last
    mini-batch and of the pass so far.
    """

    def __init__(self, trainer: Trainer, model: Model, splits: dict[Mode, Split]) -> None:
        self.trainer, self.model, self.splits = trainer, model, splits
        self.callbacks = trainer.callbacks + model.callbacks
        self.mode: Mode = "train"
        self.batches_done = self.num_batches = 0
        self.latest: dict[str, float] = {}
        self.means: dict[str, float] = {}
        self.should_stop = False
        """A callback sets this on all ranks to end training after the current epoch."""

    @property
    def epoch(self) -> int:
        """The epochs completed, in earlier runs too."""
        return self.model.session.epochs_done

    @property
    def step(self) -> int:
        """The training steps completed."""
        return self.model.session.steps_done

    @property
    def is_root(self) -> bool:
        """Whether this is the one rank that prints and writes files."""
        return self.model.grid.rank == 0

    def execute(self, epochs: int) -> None:
        self.last_epoch = self.epoch + epochs
        self._check()
        self._notify("setup")
        self._notify("on_train_begin")
        while self.epoch < self.last_epoch and not self.should_stop:
            self._pass("train", "epoch")
            self._pass("validate", "validation")
        self.mode = "train"
        self._notify("on_train_end")
        self._pass("test", "test")

    def _check(self) -> None:
        """A fault in the test data must not wait until training is over."""
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"callbacks must be objects like CallbackPrint(), not {callback!r}")
            callback.check_arguments()
        for mode, split in self.splits.items():
            with blaming(f'the "{mode}" data'):
                self.model.session.count_samples(split.fields, "evaluate")

    def _pass(self, mode: Mode, hook: str) -> None:
        if mode not in self.splits:
            return
        split, session, training = self.splits[mode], self.model.session, mode == "train"
        size = min(self.trainer.mini_batch_size, len(split))
        self.mode, self.batches_done, self.num_batches = mode, 0, math.ceil(len(split) / size)
        self.latest, self.means = {}, {}
        totals: dict[str, float] = {}
        self._notify(f"on_{hook}_begin")
        for first in range(0, len(split), size):
            self._notify("on_batch_begin" if training else "on_batch_evaluate_begin")
            stop = min(first + size, len(split))
            batch = split.batch(first, stop, (session.seed, self.epoch) if training else None)
            self.latest, _ = self.model.step("train" if training else "evaluate", batch)
            for name, value in self.latest.items():
                totals[name] = totals.get(name, 0.0) + value * (stop - first)
                self.means[name] = totals[name] / stop
            self.batches_done += 1
            self._notify("on_batch_end" if training else "on_batch_evaluate_end")
        for name, mean in self.means.items():
            self.model.history.setdefault(mode, {}).setdefault(name, []).append(mean)
        session.epochs_done += training
        self._notify(f"on_{hook}_end")

    def _notify(self, hook: str) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self)
