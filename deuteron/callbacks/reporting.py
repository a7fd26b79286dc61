"""Callbacks that tell how a run is going. Only rank 0 prints."""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from deuteron.callbacks.callback import Callback

if TYPE_CHECKING:
    from deuteron.trainer import Run

TERMINAL_VARIABLE = "DEUTERON_TERMINAL_COLUMNS"
"""A rank's output is a pipe even if the launcher's is a terminal, so the launcher sets this."""


class CallbackPrint(Callback):
    """Prints the objective and metrics after each pass, in LBANN's format."""

    interval: int = 1
    print_global_stat_only: bool = False

    def on_epoch_end(self, run: Run) -> None:
        if run.epoch % max(self.interval, 1) == 0:
            self._report(run, f"training epoch {run.epoch - 1}")

    def on_validation_end(self, run: Run) -> None:
        self._report(run, "validation")

    def on_test_end(self, run: Run) -> None:
        self._report(run, "test")

    def _report(self, run: Run, phase: str) -> None:
        for name, value in _readings(run).items() if run.is_root else ():
            what = "objective function" if name == "objective" else name
            print(f"{run.model.name} (instance 0) {phase} {what} : {value}", flush=True)


class CallbackProgressBar(Callback):
    """One line for each pass. On a terminal, a bar shows the pass that is under way."""

    def on_epoch_begin(self, run: Run) -> None:
        self._open(run, f"epoch {run.epoch + 1}/{run.last_epoch}")

    def on_validation_begin(self, run: Run) -> None:
        self._open(run, "validation")

    def on_test_begin(self, run: Run) -> None:
        self._open(run, "test")

    def on_batch_end(self, run: Run) -> None:
        if self._bar is not None and self._bar.update():
            self._bar.set_postfix_str(_summary(run), refresh=False)

    def on_epoch_end(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.close()
        if run.is_root:
            seconds = time.perf_counter() - self._began
            print(f"{self._title}: {_summary(run)} ({seconds:.2f} s)", flush=True)

    on_batch_evaluate_end = on_batch_end
    on_validation_end = on_test_end = on_epoch_end

    def _open(self, run: Run, title: str) -> None:
        self._title, self._began = title, time.perf_counter()
        self._bar: Any = None
        if run.is_root and (columns := terminal_columns()):
            from tqdm import tqdm

            tqdm.set_lock(threading.RLock())  # its default lock would be a file in /dev/shm
            style = {"ncols": columns - 1, "leave": False, "unit": "step", "file": sys.stdout}
            self._bar = tqdm(desc=title, total=run.num_batches, **style)


def terminal_columns() -> int:
    """The width of the terminal that this process's output reaches, or 0 if there is none."""
    if sys.stdout.isatty():
        return shutil.get_terminal_size().columns or 80
    announced = os.environ.get(TERMINAL_VARIABLE, "")
    return int(announced) if announced.isdigit() else 0


def _readings(run: Run, digits: int = 6) -> dict[str, str]:
    units = {metric.name: metric.unit for metric in run.model.metrics}
    return {name: f"{mean:.{digits}g}{units.get(name, '')}" for name, mean in run.means.items()}


def _summary(run: Run) -> str:
    return ", ".join(f"{name} {value}" for name, value in _readings(run, digits=4).items())
