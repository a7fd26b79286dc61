"""Saving checkpoints as a run goes, and resuming from the latest."""

from __future__ import annotations

import contextlib
import secrets
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np

from deuteron.launch import termination
from deuteron.storage import checkpoint, store
from deuteron.training.trainer import Callback, Run
from distmat.comm.verdict import failing_together
from distmat.io.files import OutputError
from operators.declared.arguments import checked_count


class CallbackCheckpoint(Callback):
    """Saves into `<checkpoint_dir>/<trainer>`, and keeps the last `keep` there, or all for 0.

    It saves at each multiple of a period that is not 0 (without any, after each epoch), and when
    training ends, so the last one is the model that `run` leaves. After a SIGTERM it saves at the
    next step, and exits with the status 143. No other job can save there while it runs.

    At the start it resumes from the latest checkpoint there or in `restart_dir`, if that is ahead
    of the model, and `epochs` then counts those that were done before. Every checkpoint is written
    by all ranks and suits any grid, so the `ckpt_dist_*` periods are just more periods.
    """

    needs_a_run = True

    checkpoint_dir: str = ""
    restart_dir: str = ""
    checkpoint_epochs: int = 0
    checkpoint_steps: int = 0
    checkpoint_secs: float = 0.0
    per_rank_dir: str = ""
    ckpt_dist_epochs: int = 0
    ckpt_dist_steps: int = 0
    keep: int = 2

    def setup(self, run: Run) -> None:
        checked_count(f"{self.label}: keep", self.keep, least=0)
        self._folder = Path(self.checkpoint_dir, run.trainer.name).absolute()
        if not store.checkpoints(self._folder) and store.checkpoints(self._folder.parent):
            self._folder = self._folder.parent  # that of `model.save`, or a trainer's own
        self._named = self.checkpoint_dir, self.restart_dir
        has_period = any(self._periods("steps") + self._periods("epochs")) or self.checkpoint_secs
        self._saves = bool(has_period or self.checkpoint_dir) and "train" in run.splits
        self._is_terminated = False
        if self._saves:
            run.resources.enter_context(termination.deferred(self._note_termination))
            run.resources.enter_context(store.reserved(run.model.grid.comm, self._folder))
        self._resume(run)
        self._note_saved(run)

    def on_resumable(self, run: Run) -> None:
        by_steps, by_epochs = self._periods("steps"), self._periods("epochs")
        is_due = any(run.step % period == 0 for period in by_steps)
        if run.progress.epoch.samples_done == 0:
            is_due |= any(run.epoch % period == 0 for period in by_epochs)
            is_due |= not (by_steps or by_epochs or self.checkpoint_secs)
        self._consider(run, is_due)

    def on_batch_evaluate_end(self, run: Run) -> None:
        self._consider(run, is_due=False)

    def on_final_weights(self, run: Run) -> None:
        if self._saves:
            has_changed = run.model.current_session().state.digest() != self._weights
            self._consider(run, is_due=True, has_changed=has_changed, is_final=True)

    def _periods(self, unit: str) -> list[int]:
        periods = getattr(self, f"checkpoint_{unit}"), getattr(self, f"ckpt_dist_{unit}")
        return list(filter(None, periods))

    def _consider(
        self, run: Run, is_due: bool, has_changed: bool = False, is_final: bool = False
    ) -> None:
        """Save if any rank finds it due. Clocks, signals and shards differ, so the ranks vote."""
        if self._named != (self.checkpoint_dir, self.restart_dir):
            raise ValueError(
                f"{self.label}: its folders cannot change during a run; add another one"
            )
        if not self._saves:
            return
        is_time = 0 < self.checkpoint_secs <= time.monotonic() - self._saved_at
        votes = np.array([is_time, self._is_terminated, has_changed], np.int64)
        run.model.grid.comm.allreduce(votes)
        is_new = votes[2] or self._moment(run) != self._saved
        if (is_due or votes.any()) and is_new and not run.is_past:
            try:
                self._save(run)
            except OutputError as error:
                if votes[1] or not (is_final or run.epoch >= run.last_epoch or run.should_stop):
                    raise
                if is_final:  # or else training has just ended, and the final save tries again
                    with run.writing():
                        self._rescue(run, error)
        if votes[1]:
            if run.is_root:
                notice = f"Stopped by SIGTERM after step {run.step}; start it again to resume"
                print(notice, file=sys.stderr, flush=True)
            raise termination.Terminated

    def _save(self, run: Run) -> None:
        run.model.current_session()
        checkpoint.save(run.model, self._folder, self.keep, is_periodic=True)
        run.session.loaded_from.add(str(self._folder))
        self._note_saved(run)

    def _rescue(self, run: Run, error: OutputError) -> NoReturn:
        """Save a finished training wherever there is room, and raise an error that says where."""
        self._note_saved(run)
        name, comm = f"deuteron-rescued-{secrets.token_hex(4)}", run.model.grid.comm
        places = [Path.cwd() / name, Path(tempfile.gettempdir(), name)]
        for folder in comm.allgather_object(places)[0]:
            try:
                checkpoint.save(run.model, folder)
            except OutputError:
                with contextlib.suppress(OSError):
                    folder.rmdir()
            else:
                raise OutputError(f"{error}. The trained model is saved in {folder} instead")
        raise error

    def _resume(self, run: Run) -> None:
        model, comm = run.model, run.model.grid.comm
        with failing_together(comm):
            folders = self._candidates(run) if run.is_root else []
        folders = comm.allgather_object(folders)[0]
        manifests = {folder: checkpoint.read_manifest(comm, folder) for folder in folders}
        if not manifests:
            return
        folder, found = max(manifests.items(), key=lambda item: item[1].progress.steps)
        is_pending = run.step == 0 or run.progress.run.next_start is not None
        if (steps := found.progress.steps) > run.step or (steps == run.step and is_pending):
            checkpoint.restore(model, folder, found)
            run.is_resumed = True
            run.restore_optimizers = partial(checkpoint.restore_optimizers, model, folder, found)
            if run.is_root:
                print(f"Resuming from {folder}, after {run.step} step(s)", flush=True)
        elif str(folder.parent) not in run.session.loaded_from:  # do not save over another model's
            checkpoint.require_same_training(model, folder, found)
        run.session.loaded_from.add(str(folder.parent))

    def _candidates(self, run: Run) -> list[Path]:
        found = [store.latest(self._folder)] if self._saves or self.checkpoint_dir else []
        if self.restart_dir:
            restart = Path(self.restart_dir).absolute()
            found.append(store.latest(restart / run.trainer.name) or store.latest(restart))
            if not any(found) and restart != self._folder.parent:
                warnings.warn(f"there is no checkpoint in {restart} to restart from", stacklevel=2)
        return list(filter(None, found))

    def _note_termination(self) -> None:
        self._is_terminated = True

    def _note_saved(self, run: Run) -> None:
        self._saved, self._saved_at = self._moment(run), time.monotonic()
        self._weights = run.model.state.digest() if self._saves else 0

    @staticmethod
    def _moment(run: Run) -> tuple[int, bool, int]:
        return run.step, run.progress.run.validation_is_due, run.session.revision
