"""Handing a model to ranks that are started for it, and taking it back when they are done.

The graph and the task travel by `pickling`. Weights and optimizer state go both ways as a
checkpoint.
"""

from __future__ import annotations

import codecs
import contextlib
import copy
import fcntl
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import dnnlib
from deuteron import compat, pickling, termination
from deuteron.checkpoint import state, store
from deuteron.files import replacing
from deuteron.launch import foreground_environment, job_command
from deuteron.model import Model
from deuteron.setting_up import InputDims
from deuteron.tasks import Task
from distmat import world
from distmat.comm.failure import abort
from distmat.comm.verdict import portable

_RANK = "import pathlib, sys, deuteron.spawn as s; s.serve(pathlib.Path(sys.argv[1]))"


def on_new_ranks(count: int, task: Task, model: Model) -> Any:
    """Returns rank 0's `task(model)`, or raises what a rank raised."""
    if task.grid is not None:
        raise ValueError("a grid cannot go to ranks that do not exist yet; leave grid out")
    task = replace(task, backend=task.backend and dnnlib.get_backend(task.backend).name)
    with tempfile.TemporaryDirectory(prefix="deuteron-") as name, open(f"{name}/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        folder, sent = Path(name), copy.copy(model)
        if model.is_set_up:
            origins = model.session.network.origins
            task.restore = partial(_Saved(model, folder / "before").restore, origins=origins)
            sent.session = None
        # A reader's module may draw its data, and must get what it would have got here.
        process = sys.path, compat.is_installed(), random.getstate(), np.random.get_state()
        pickling.dump(process, folder / "process")
        pickling.dump((task, sent), folder / "task")
        command = job_command(count, ["-P", "-c", _RANK, name])
        status = _relay(command, foreground_environment(count))
        if failures := sorted(folder.glob("error-*[0-9]")):
            raise pickling.load(failures[0])
        if status != 0:
            raise RuntimeError(f"the {count} ranks ended with status {status}; see their output")
        result, saved = pickling.load(folder / "result")
        saved.restore(model, {})
        return result


def serve(folder: Path) -> None:
    """The life of one rank."""
    threading.Thread(target=_end_with_caller, args=[folder], daemon=True).start()
    comm = world()
    try:
        sys.path[:], as_lbann, *generators = pickling.load(folder / "process")
        if as_lbann:
            compat.install()
        task, model = pickling.load(folder / "task")
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        result = task(model), _Saved(model, folder / "after")
        if comm.rank == 0:
            pickling.dump(result, folder / "result")
    except termination.Terminated:
        raise
    except (Exception, SystemExit) as error:
        report = "".join(traceback.format_exception(error)[:-1])
        sent = (
            portable(error)
            if isinstance(error, Exception)
            else RuntimeError(f"a rank called sys.exit({error.code!r})")
        )
        sent.add_note(f"Raised on rank {comm.rank} of {comm.size}:\n{report}")
        with replacing(folder / f"error-{comm.rank:06}") as draft:
            pickling.dump(sent, draft)
        abort("")


def _end_with_caller(folder: Path) -> None:
    """The caller holds the lock for as long as it lives, however it dies."""
    with contextlib.suppress(FileNotFoundError), open(folder / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
    shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGKILL)


class _Saved:
    """A model's session as a checkpoint, and the arguments of `setup` that make it again."""

    def __init__(self, model: Model, folder: Path) -> None:
        state.save(model, folder)
        session = model.session
        self._folder, self._loaded_from = folder, session.loaded_from
        self._settings = session.settings._replace(grid=None, backend=session.backend.name)

    def restore(
        self, model: Model, input_dims: InputDims, origins: list[Any] | None = None
    ) -> None:
        dims = {**input_dims, **self._settings.input_dims}
        model.setup(*self._settings._replace(input_dims=dims))
        folder, data_info = store.find(self._folder), model.data_info
        found = state.read_manifest(model.grid.comm, folder)
        state.restore(model, folder, found, origins or model.session.network.origins)
        model.data_info = model.data_info | data_info
        model.session.loaded_from = self._loaded_from


def _relay(command: list[str], environment: dict[str, str]) -> int:
    """Pass the job's output on to `sys.stdout`, which in a notebook is not the process's own."""
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    if sys.stderr is not sys.__stderr__:
        options["stderr"] = subprocess.STDOUT
    sys.stdout.flush()
    with (
        subprocess.Popen(command, env=environment, **options) as job,
        termination.deferred(job.terminate),
    ):
        assert job.stdout is not None
        try:
            for text in codecs.iterdecode(iter(job.stdout.read1, b""), "utf-8", "replace"):  # type: ignore[attr-defined]
                print(text, end="", flush=True)
        except BaseException:
            job.terminate()
            job.wait()
            raise
        if job.wait() == termination.STATUS:
            raise termination.Terminated
    return job.returncode
