"""What a data file may ask of us, and how its faults are told. docs/data.md lists the limits."""

from __future__ import annotations

import contextlib
import os
import textwrap
from collections.abc import Iterator
from pathlib import Path

MOST_AXES = 16
MOST_COLUMNS = 100_000
MOST_LINE = 2**23  # characters
MOST_ARRAYS = 10_000  # in an .npz file; in an HDF5 file, groups count too
MOST_DEPTH = 16  # of HDF5 groups
MOST_NPY_HEADER = 10_000  # bytes
MOST_PARQUET_FOOTER = 2**26  # bytes
MOST_CLASSES = 2**20
MOST_EXPANSION = 2_000  # twice what gzip can reach
_HARMLESS = 2**26  # bytes, to which any file may expand


class DataError(ValueError):
    """A fault in a data file, told with its place and a remedy."""


@contextlib.contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Parsers raise all sorts of exceptions at a damaged file, and none names the file."""
    try:
        yield
    except (DataError, ImportError):
        raise
    except Exception as error:
        cause = textwrap.shorten(ascii(str(error))[1:-1], 160) or type(error).__name__
        raise DataError(f"{path} is not a whole {kind} file ({cause}); get it again") from None


def check_count(path: Path, count: int, most: int, what: str) -> None:
    if count > most:
        raise DataError(f"{path} has more than {most:,} {what}, which is the limit")


def check_expansion(path: Path, size: int) -> None:
    """Refuse a header that promises far more bytes than its file can hold."""
    if size > max(_HARMLESS, MOST_EXPANSION * path.stat().st_size):
        raise DataError(
            f"{path} claims to hold {size:,} bytes, over {MOST_EXPANSION:,} times its own size; "
            "if it is not damaged, save it without compression"
        )


def check_fits(path: Path, size: int) -> None:
    """Refuse to read more bytes at once than half of this machine's memory."""
    check_expansion(path, size)
    if 2 * size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise DataError(
            f"{path} needs {size:,} bytes at once, over half of the memory; save it as .npy, or "
            "as HDF5 or Parquet with small chunks or row groups, which are streamed"
        )
