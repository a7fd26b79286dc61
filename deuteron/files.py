"""Writing files so that no reader ever sees half of one, and reading them within limits."""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from distmat import Communicator
from distmat.comm.verdict import failing_together

MOST_NESTING = 32


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/null. It is written as it is, and never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft beside `path`, which takes its place once it is whole. Ranks may all do this."""
    if is_stream(path):
        yield path
        return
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


def read_at_most(path: Path, limit: int) -> bytes:
    """A larger file is refused unread. A pipe or a device tells no size, so it is read that far."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        data = file.read((size or limit) + 1) if size <= limit else b""
    if max(size, len(data)) > limit:
        raise ValueError(f"{path.name} is above the limit of {limit:,} bytes")
    return data


def check_nesting(text: str, openers: str, closers: str, skipped: str) -> None:
    """Parsers recurse. `skipped` is the pattern of strings and comments."""
    depth = 0
    for match in re.finditer(f"{skipped}|([{re.escape(openers + closers)}])", text):
        if match[1]:
            depth = depth + 1 if match[1] in openers else max(depth - 1, 0)
        if depth > MOST_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {MOST_NESTING} levels")
