"""Handing a model to ranks that are started for it, and taking it back when they are done.

The graph and the job travel by cloudpickle, which sends the classes of a script or a notebook by
value. Weights and optimizer state travel both ways as a checkpoint.
"""

from __future__ import annotations

import codecs
import contextlib
import copy
import fcntl
import itertools
import mmap
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from deuteron import checkpoint, compat, termination
from deuteron.callbacks.reporting import TERMINAL_VARIABLE, terminal_columns
from deuteron.checkpoint import state, store
from deuteron.files import replacing
from deuteron.launch import job_command, job_environment
from deuteron.model import Model
from distmat import world
from distmat.comm.failure import abort
from distmat.comm.verdict import portable
from layers import Layer

_RANK = "import pathlib, sys, deuteron.spawn as s; s.serve(pathlib.Path(sys.argv[1]))"
_LARGE = 2**20  # bytes; such arrays go into files that all ranks map, instead of a copy each


def on_new_ranks(count: int, job: Callable[[Model], Any], model: Model) -> Any:
    """Returns rank 0's `job(model)`, or raises what a rank raised."""
    with tempfile.TemporaryDirectory(prefix="deuteron-") as name, open(f"{name}/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        folder, sent = Path(name), copy.copy(model)
        if model.is_set_up:
            origins = model.session.network.origins
            sent.put_away(partial(_Saved(model, folder / "before").revive, origins=origins))
        # A reader's module may draw its data, and must get what it would have got here.
        process = sys.path, compat.is_installed(), random.getstate(), np.random.get_state()
        _dump(process, folder / "process")
        _dump((job, sent), folder / "job")
        status = _relay(job_command(count, ["-P", "-c", _RANK, name]))
        for failure in sorted(folder.glob("error-*[0-9]"))[:1]:
            raise _load(failure)
        if status != 0:
            raise RuntimeError(f"the {count} ranks ended with status {status}; see their output")
        result, saved = _load(folder / "result")
        saved.revive(model, {})
        return result


def serve(folder: Path) -> None:
    """The life of one rank."""
    threading.Thread(target=_end_with_caller, args=[folder], daemon=True).start()
    comm = world()
    try:
        sys.path[:], as_lbann, *generators = _load(folder / "process")
        if as_lbann:
            compat.install()
        job, model = _load(folder / "job")
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        result = job(model), _Saved(model, folder / "after")
        if comm.rank == 0:
            _dump(result, folder / "result")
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
            _dump(sent, draft)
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
        checkpoint.save(model, folder)
        session, self._folder, self._loaded_from = model.session, folder, model.loaded_from
        self._input_dims = session.network.input_dims
        self._settings: dict[str, Any] = {
            "batch_size": session.batch_size,
            "optimizer": session.optimizer,
            "dtype": session.network.dtype,
            "seed": session.seed,
            "backend": session.backend.name,
        }

    def revive(
        self, model: Model, input_dims: Mapping[str, Any], origins: list[Any] | None = None
    ) -> None:
        model.setup(input_dims={**input_dims, **self._input_dims}, **self._settings)
        folder = store.find(self._folder)
        found = state.read_manifest(model.grid.comm, folder)
        data_info = model.data_info
        state.restore(model, folder, found, origins or model.session.network.origins)
        model.data_info = model.data_info | data_info
        model.loaded_from = self._loaded_from


def _relay(command: list[str]) -> int:
    """Pass the job's output on to `sys.stdout`, which in a notebook is not the process's own."""
    environment = job_environment() | {TERMINAL_VARIABLE: str(terminal_columns())}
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


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves each layer empty, to be filled later. Following its links would recurse too deep."""

    pending: list[Layer]

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Layer):
            return super().reducer_override(value)
        self.pending.append(value)
        return object.__new__, (type(value),)


def _dump(value: Any, path: Path) -> None:
    buffers: list[pickle.PickleBuffer] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        return buffer.raw().nbytes < _LARGE or bool(buffers.append(buffer))  # type: ignore[func-returns-value]

    with path.open("wb") as file:
        pickler = _Pickler(file, 5, stays_inside)
        pickler.pending = []
        try:
            pickler.dump(value)
            while pickler.pending:
                layer = pickler.pending.pop()
                pickler.dump((layer, vars(layer)))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"the model or its data cannot be sent to new ranks ({error}); start the script "
                "with `deuteron run -n RANKS` instead"
            ) from error
        pickler.dump(None)
    for number, buffer in enumerate(buffers):
        path.with_suffix(f".{number}.raw").write_bytes(buffer.raw())


def _load(path: Path) -> Any:
    def mapped(number: int) -> mmap.mmap:
        with path.with_suffix(f".{number}.raw").open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    with path.open("rb") as file:
        unpickler = pickle.Unpickler(file, buffers=map(mapped, itertools.count()))
        value = unpickler.load()
        for layer, attributes in iter(unpickler.load, None):
            vars(layer).update(attributes)
    return value
