"""Saving checkpoints as a run goes, and resuming from the latest."""

from __future__ import annotations

import dataclasses
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING

from deuteron.callbacks.callback import Callback
from distmat.comm.verdict import failing_together

if TYPE_CHECKING:
    from deuteron.trainer import Run


class CallbackCheckpoint(Callback):
    """Saves to `<checkpoint_dir>/<trainer>/step-<s>` at each multiple of a period that is not 0.

    At the start it resumes from the latest checkpoint there or in `restart_dir`, if that is ahead
    of the model, and `epochs` then counts those that were done before. Every checkpoint is written
    by all ranks and suits any grid, so the `ckpt_dist_*` periods are just more periods.
    """

    checkpoint_dir: str = ""
    restart_dir: str = ""
    checkpoint_epochs: int = 0
    checkpoint_steps: int = 0
    checkpoint_secs: float = 0.0
    per_rank_dir: str = ""
    ckpt_dist_epochs: int = 0
    ckpt_dist_steps: int = 0

    def setup(self, run: Run) -> None:
        from deuteron import checkpoint

        self._last_saved = time.monotonic()
        with failing_together(comm := run.model.grid.comm):
            folders = [
                self._folder(run),
                *[Path(self.restart_dir, run.trainer.name)] * bool(self.restart_dir),
            ]
            found = [
                (int(match[1]), str(path))
                for folder in folders
                for path in folder.glob("step-*")
                if (match := re.fullmatch(r"step-(\d+)", path.name))
            ]
        step, latest = comm.allgather_object(max(found, default=(0, "")))[0]
        if step > run.step:
            progress = checkpoint.restore(run.model, Path(latest))
            run.progress, run.is_resumed = dataclasses.replace(run.progress, **progress), True
            if run.is_root:
                print(f"Resuming from {latest}, after {run.epoch} epoch(s)", flush=True)

    def on_resumable(self, run: Run) -> None:
        from deuteron import checkpoint

        if self._is_due(run):
            folder = self._folder(run) / f"step-{run.step}"
            checkpoint.save(run.model, folder, dataclasses.asdict(run.progress))
            self._last_saved = time.monotonic()

    def _is_due(self, run: Run) -> bool:
        periods = [(run.step, self.checkpoint_steps), (run.step, self.ckpt_dist_steps)]
        if run.progress.samples_done == 0:
            periods += [(run.epoch, self.checkpoint_epochs), (run.epoch, self.ckpt_dist_epochs)]
        if any(period > 0 and count % period == 0 for count, period in periods):
            return True
        is_time = time.monotonic() - self._last_saved >= self.checkpoint_secs
        return self.checkpoint_secs > 0 and run.model.grid.comm.allgather_object(is_time)[0]

    def _folder(self, run: Run) -> Path:
        return Path(self.checkpoint_dir, run.trainer.name)
