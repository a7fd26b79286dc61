"""Writing files so that no reader ever sees half of one."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from distmat import Communicator
from distmat.comm.verdict import failing_together


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/null. It is written as it is, and never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft beside `path`, which takes its place once it is whole. Ranks may all do this."""
    if is_stream(path):
        yield path
        return
    path = path.resolve()  # a link stays, and its target is replaced
    draft = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_on_root(comm: Communicator, path: Path, write: Callable[[Path], object]) -> None:
    with failing_together(comm):
        if comm.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                write(draft)
