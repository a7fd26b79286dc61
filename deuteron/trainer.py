"""The training loop: epochs of mini-batches, validation after each, and a test at the end."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from deuteron.callbacks.callback import Callback, recorded_hooks
from deuteron.data.mini_batch import MiniBatch
from deuteron.data.split import Mode, Split
from deuteron.engine.progress import Progress
from deuteron.engine.signature import require_same_run
from deuteron.engine.step import Purpose, Results, StepKind
from deuteron.model import Model
from distmat.comm.verdict import failing_together
from layers import Layer
from layers.naming import as_list, blaming
from operators.arguments import checked_count

_PASS_NAMES = {"train": "epoch", "validate": "validation", "test": "test"}  # as in the hooks


class Trainer:
    """How to train (`lbann::trainer`). `mini_batch_size` counts the samples of all ranks."""

    def __init__(
        self,
        mini_batch_size: int,
        name: str | None = None,
        random_seed: int | None = None,
        serialize_io: bool | None = None,
        training_algo: None = None,
        callbacks: Callback | Iterable[Callback] = (),
    ) -> None:
        if training_algo is not None:
            raise NotImplementedError("only plain training is supported; leave training_algo out")
        self.mini_batch_size = checked_count("mini_batch_size", mini_batch_size, least=1)
        self.name, self.random_seed = name or "trainer0", random_seed
        self.serialize_io, self.training_algo = serialize_io, training_algo
        self.callbacks = callbacks if isinstance(callbacks, list) else as_list(callbacks)


class Run:
    """One call of `run`, as callbacks see it (LBANN's execution context).

    During a pass, `mode` is "train", "validate" or "test", `batches_done` counts up to
    `num_batches`, and `latest` and `means` hold the objective and the metrics of the last
    mini-batch and of the pass so far. `results` has what `keep` asked for.
    """

    results: Results

    def __init__(
        self,
        trainer: Trainer,
        model: Model,
        splits: dict[Mode, Split],
        python_metrics: Mapping[str, Callable[[str, int], float]] | None = None,
    ) -> None:
        self.trainer, self.model, self.splits = trainer, model, splits
        self.session, self.network = model.session, model.session.network
        self.callbacks = as_list(trainer.callbacks) + as_list(model.callbacks)
        self.mode: Mode = "train"
        self.batches_done = self.num_batches = 0
        self.latest: dict[str, float] = {}
        self.means: dict[str, float] = {}
        self.last_epoch, self.is_resumed = self.epoch, False
        self.resources = contextlib.ExitStack()  # for what a callback must undo at the end
        self._python_metrics = python_metrics or {}
        self._kept: dict[Layer, None] = {}
        self._keeps_gradients = False

    @property
    def progress(self) -> Progress:
        return self.session.progress

    @property
    def epoch(self) -> int:
        """The epochs completed, in earlier runs too."""
        return self.session.epochs_done

    @property
    def step(self) -> int:
        """The training steps completed."""
        return self.session.steps_done

    @property
    def is_root(self) -> bool:
        """Whether this is the one rank that prints and writes files."""
        return self.model.grid.rank == 0

    @property
    def should_stop(self) -> bool:
        """A callback sets this on all ranks to end training after the current epoch."""
        return self.progress.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.progress.should_stop = value

    def memory(self, callback: Callback) -> dict[str, Any]:
        """A place for the callback's own numbers, which checkpoints keep."""
        alike = [other for other in self.callbacks if type(other) is type(callback)]
        return self.progress.memories.setdefault(f"{callback.label} {alike.index(callback)}", {})

    def keep(self, layers: Iterable[Layer] = (), gradients: bool = False) -> None:
        """Have the next step leave these layers' outputs, or the gradients, in `results`."""
        self._kept |= dict.fromkeys(layers)
        self._keeps_gradients |= gradients

    def execute(self, epochs: int) -> None:
        """A checkpoint may be of a script's later run. This one then only tests."""
        start = self.progress.next_start
        self.last_epoch = (self.epoch if start is None else start) + epochs
        # A fault in the test data must not wait until training is over.
        for mode, split in self.splits.items():
            with blaming(f'the "{mode}" data'):
                self.session.count_samples(split.fields, "train" if mode == "train" else "evaluate")
        sizes = {f"{mode} samples": len(split) for mode, split in self.splits.items()}
        plan = {"epochs": epochs, "mini_batch_size": self.trainer.mini_batch_size, **sizes}
        require_same_run(self.model.grid.comm, plan | {"optimizer": self.session.optimizer})
        with self._with_callbacks():
            self._notify("on_train_begin")
            epochs_begun = self.epoch + bool(self.progress.samples_done)
            is_past = self.is_resumed and epochs_begun > self.last_epoch
            self.progress.next_start = self.last_epoch if is_past else None
            if self.progress.validation_is_due and not is_past:
                self._close_epoch()
            while self.epoch < self.last_epoch and not self.should_stop:
                self._pass("train", "train")
                self._close_epoch()
            self._notify("on_train_end")
            self._pass("test", "evaluate")
        if not is_past:
            self.session.progress = Progress()

    def _close_epoch(self) -> None:
        self._pass("validate", "evaluate")
        self.mode, self.progress.validation_is_due = "train", False
        self._notify("on_resumable")

    def predict(self, training: bool) -> None:
        """A test that computes only what the callbacks keep."""
        with self._with_callbacks():
            self._pass("test", "predict", training)

    @contextlib.contextmanager
    def _with_callbacks(self) -> Iterator[None]:
        with self.resources:
            self.resources.callback(self.session.set_hooks, self.session.hooks)
            self.session.set_hooks(recorded_hooks(self.callbacks))
            self._notify("setup")
            yield

    def _pass(self, mode: Mode, purpose: Purpose, training: bool | None = None) -> None:
        if mode not in self.splits:
            return
        split, trains = self.splits[mode], purpose == "train"
        size, progress = self.trainer.mini_batch_size, self.progress if trains else Progress()
        progress.begin_epoch(len(split))
        self.mode, self.batches_done = mode, math.ceil(progress.samples_done / size)
        self.num_batches = self.batches_done + len(range(progress.samples_done, len(split), size))
        self.latest, self.means = {}, {}
        self._notify(f"on_{_PASS_NAMES[mode]}_begin")
        shuffle_key = (self.session.seed, self.epoch) if trains else None
        with contextlib.closing(split.batches(progress.samples_done, size, shuffle_key)) as batches:
            for batch in batches:
                self._notify("on_batch_begin" if trains else "on_batch_evaluate_begin")
                self._step(batch, purpose, training)
                self._count(progress, batch.size)
                self._notify("on_batch_end" if trains else "on_batch_evaluate_end")
                if trains and progress.samples_done < len(split):
                    self._notify("on_resumable")
        for name, mean in self.means.items():
            self.model.history.setdefault(mode, {}).setdefault(name, []).append(mean)
        self.session.epochs_done += trains
        progress.samples_done, progress.totals, progress.validation_is_due = 0, {}, trains
        self._notify(f"on_{_PASS_NAMES[mode]}_end")

    def _count(self, progress: Progress, size: int) -> None:
        self.batches_done += 1
        progress.samples_done += size
        for name, value in self.latest.items():
            progress.totals[name] = progress.totals.get(name, 0.0) + value * size
            self.means[name] = progress.totals[name] / progress.samples_done

    def _step(self, batch: MiniBatch, purpose: Purpose, training: bool | None) -> None:
        keeps_gradients = self._keeps_gradients and purpose == "train"
        kind = StepKind(purpose, batch.size, tuple(self._kept), training, keeps_gradients)
        self._kept, self._keeps_gradients = {}, False
        if kind.outputs:
            self.session.count_samples(batch, purpose, kind.outputs)
        if purpose == "train":
            self.results = self.session.train(kind, batch)
        else:
            self.results = self.session.run(kind, batch, turn=self.batches_done)
        if self.results.totals is not None:
            self.latest = self.session.statistics(self.results.totals, batch.size)
        comm, path = self.model.grid.comm, f"{self.trainer.name}/{self.model.name}"
        for name, function in self._python_metrics.items():
            with failing_together(comm):
                value = float(function(path, comm.rank))
            self.latest[name] = comm.allgather_object(value)[0]

    def _notify(self, hook: str) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self)
