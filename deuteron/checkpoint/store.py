"""A folder of checkpoints, `checkpoint.000001` and so on. One that has such a name is whole.

A new one is written as a hidden draft, flushed to the disk, and then renamed. An old one is
renamed before it is removed. So a job may be killed at any moment.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from deuteron.checkpoint import manifest
from distmat import Communicator
from distmat.comm.verdict import failing_together

_WHOLE = re.compile(r"checkpoint\.(\d{6,})")
_LEFTOVERS = ".checkpoint.*"
_PERIODIC = "periodic"  # an empty file in those that a run has written by itself


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    named = (_WHOLE.fullmatch(path.name) for path in folder.glob("checkpoint.*"))
    return [folder / match[0] for match in sorted(filter(None, named), key=lambda m: int(m[1]))]


def latest(path: Path) -> Path | None:
    """The checkpoint that `path` is, or else the latest in it."""
    is_one = (path / manifest.FILE).is_file() or (_WHOLE.fullmatch(path.name) and path.is_dir())
    return next(reversed(checkpoints(path)), path if is_one else None)


def find(path: Path) -> Path:
    """`latest`, which also looks into the one trainer's folder of a `checkpoint_dir`."""
    inner = [found[-1] for folder in sorted(path.glob("[!.]*/")) if (found := checkpoints(folder))]
    if found_here := latest(path):
        of_a_trainer = [found for found in inner if (found / _PERIODIC).exists()]
        rivals = of_a_trainer if len(of_a_trainer) == 1 else []
        return max([found_here, *rivals], key=lambda found: found.stat().st_mtime_ns)
    if len(inner) > 1:
        names = ", ".join(str(found.parent) for found in inner)
        raise ValueError(f"{path} holds the checkpoints of several runs; name one of {names}")
    if not inner:
        raise FileNotFoundError(
            f"there is no checkpoint in {path}; name a folder that model.save, CallbackCheckpoint "
            "or --checkpoint has written"
        )
    return inner[0]


@contextlib.contextmanager
def adding(comm: Communicator, folder: Path, keep: int, is_periodic: bool) -> Iterator[Path]:
    """A draft for all ranks to fill. Then the last `keep` of its kind stay, or all for 0."""
    draft = None
    with writing(comm, folder):
        if comm.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            _remove_leftovers(folder)
            number = 1 + max((int(path.suffix[1:]) for path in checkpoints(folder)), default=0)
            (draft := folder / f".checkpoint.{number:06}.{os.getpid()}").mkdir()
    draft = comm.allgather_object(draft)[0]
    assert draft is not None
    try:
        yield draft
        with writing(comm, folder):
            if comm.rank == 0:
                if is_periodic:
                    (draft / _PERIODIC).touch()
                flush(draft)
                draft.rename(folder / draft.stem[1:])
                flush(folder)
                alike = [c for c in checkpoints(folder) if (c / _PERIODIC).exists() == is_periodic]
                for old in alike[:-keep]:
                    old.rename(folder / f".{old.name}.old")
    finally:
        if comm.rank == 0:
            _remove_leftovers(folder)


def check_writable(comm: Communicator, folder: Path) -> None:
    """Find out before the training, not after it."""
    with writing(comm, folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def writing(comm: Communicator, folder: Path) -> Iterator[None]:
    with failing_together(comm):
        try:
            yield
        except OSError as error:
            raise OSError(
                f"cannot save a checkpoint in {folder}: {error.strerror or error}. Earlier ones "
                "are unharmed. Choose a writable folder with room, which all ranks see"
            ) from None


def flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_leftovers(folder: Path) -> None:
    for path in folder.glob(_LEFTOVERS):
        shutil.rmtree(path, ignore_errors=True)
