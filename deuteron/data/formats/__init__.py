"""Users' data files. Read `source` first, then one of `text`, `parquet`, `npy`, `idx` or `hdf5`.

A heavy parser is imported when a file first needs it.
"""

from __future__ import annotations

import gzip
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from deuteron.data.formats.arrays import check_header, source_of
from deuteron.data.formats.idx import read_idx, read_idx_folder
from deuteron.data.formats.limits import DataError, parsing
from deuteron.data.formats.npy import open_npy, open_npz
from deuteron.data.formats.source import LABEL_NAMES, Source

_SIGNATURES = {b"\x93NUMPY": "npy", b"PK\3\4": "npz", b"\x89HDF": "hdf5", b"PAR1\x15": "parquet"}
_SUFFIXES = {".npy": "npy", ".npz": "npz", ".h5": "hdf5", ".hdf5": "hdf5", ".parquet": "parquet"}
_OLDER = {
    (b"MATLAB 5",): "a MATLAB file from before version 7.3; write it with save -v7.3",
    (b"CDF\1", b"CDF\2", b"CDF\5"): "a classic netCDF file; write it as netCDF-4",
}


@dataclass(frozen=True)
class Dialect:
    """The settings of a file that the user or the model states. The rest is found from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    usual_decimal: str | None = None  # for a table whose own numbers do not show theirs
    unpacks: bool = True  # or else HDF5's packed numbers are refused
    widths: tuple[int, ...] = ()  # of a model's table: an empty column may then be one of gaps
    words: frozenset[str] = frozenset()  # a model's classes and categories

    def after(self, numerals: tuple[str, bool] | None) -> Dialect:
        """Adapt to a later file, given the training file's decimal mark and if it was stated."""
        if numerals is None or self.decimal:
            return self
        mark, is_stated = numerals
        return replace(self, decimal=mark) if is_stated else replace(self, usual_decimal=mark)


def open_source(path: Path, dialect: Dialect | None = None, names: Collection[str] = ()) -> Source:
    """Open a file, or a folder of Parquet or IDX files. `names` help to tell a header from data."""
    dialect = dialect or Dialect()
    match _format(path):
        case "idx folder":
            return source_of(path, {name: a.view for name, a in read_idx_folder(path).items()})
        case "npy":
            return open_npy(path)
        case "npz":
            return open_npz(path)
        case "idx":
            array = read_idx(path)
            check_header(path, path.name, array.shape, array.dtype)
            return source_of(path, {path.stem: array.view})
        case "hdf5":
            from deuteron.data.formats.hdf5 import open_hdf5

            return open_hdf5(path, dialect.unpacks)
        case "parquet":
            from deuteron.data.formats.parquet import ParquetTable

            return ParquetTable(path)
        case _:
            from deuteron.data.formats.text import TextTable

            return TextTable(path, dialect, [*LABEL_NAMES, *names])


def _format(path: Path) -> str:
    """Tell a file's format by its first bytes. The suffix only decides for a damaged one."""
    if path.is_dir():
        is_parquet = any(any(path.rglob(pattern)) for pattern in ("*.parq*", "*.pq", "part-*"))
        return "parquet" if is_parquet else "idx folder"
    if not path.is_file():  # a pipe would not do either, since every rank reads the data
        raise DataError(f"there is no file {path}")
    with path.open("rb") as file:
        start = file.read(8)
        for signature, name in _SIGNATURES.items():
            if start.startswith(signature):
                return name
        for power in range(9, path.stat().st_size.bit_length()):  # behind a user block
            if os.pread(file.fileno(), 8, 2**power) == b"\x89HDF\r\n\x1a\n":
                return "hdf5"
    for signatures, objection in _OLDER.items():
        if start.startswith(signatures):
            raise DataError(f"{path} is {objection}")
    if start.startswith(b"\x1f\x8b"):
        with parsing(path, "gzip"), gzip.open(path) as unpacked:
            start = unpacked.read(8)
    if start.startswith(b"\0\0") and not start.startswith(b"\0\0\xfe\xff"):  # which is UTF-32
        return "idx"
    return _SUFFIXES.get(path.suffix.lower(), "text")
