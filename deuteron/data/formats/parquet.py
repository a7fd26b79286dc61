"""Parquet files and folders of them, a few row groups at a time."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from deuteron.data.chunks import rows_per_chunk, stored
from deuteron.data.formats.limits import (
    MOST_PARQUET_FOOTER,
    DataError,
    check_count,
    check_expansion,
    check_fits,
    parsing,
)
from deuteron.data.formats.numerals import as_floats
from deuteron.data.formats.source import NO_NUMBER, Source, Task, listed, quoted

_NUMBERS = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
_TEXTS = pa.types.is_string, pa.types.is_large_string, pa.types.is_binary, pa.types.is_string_view
_NO_KEY = "__HIVE_DEFAULT_PARTITION__"
_PART = re.compile(r"(?i)(?<![a-z])(?:(train)(?:ing)?|(test)|(dev|val|valid|validation))(?![a-z])")
_OTHER_FILE = re.compile(r"(?i)(\.(md|txt|json|ya?ml|csv|tsv)(\.gz)?|readme|license)$")
_NOT_PLAIN = {
    "_delta_log": "is a Delta table, whose files hold deleted rows too; export it as plain Parquet",
    "_temporary": "has a _temporary folder, so its writer has not finished; write it again",
}


class _File(NamedTuple):
    path: Path
    metadata: Any
    schema: Any
    keys: dict[str, str | None]  # of its partition, from folders named like year=2024


class ParquetTable(Source):
    def __init__(self, path: Path) -> None:
        files = [_open(file, path) for file in _files_in(path)] if path.is_dir() else [_open(path)]
        first, keys = files[0], list(files[0].keys)
        for file in files:
            if differing := {*file.schema.names, *file.keys} ^ {*first.schema.names, *keys}:
                raise DataError(
                    f"{file.path} and {first.path} differ in the columns "
                    f"{listed(sorted(differing))}; keep one table in a folder"
                )
        with parsing(path, "Parquet"):
            schema = pa.unify_schemas([file.schema for file in files], promote_options="permissive")
            levels = (first.schema.pandas_metadata or {}).get("index_columns", [])
            self._types = {field.name: field.type for field in schema}
            for key in keys:
                self._types[key] = _key_type({file.keys[key] for file in files})
            self._groups = [(f, k) for f in files for k in range(f.metadata.num_row_groups)]
            sizes = [file.metadata.row_group(k).num_rows for file, k in self._groups]
            if min(sizes, default=0) < 0 or sum(sizes) != sum(f.metadata.num_rows for f in files):
                raise ValueError("its row counts do not add up")
            # pandas keeps an index that counts as a mere range, which holds for one whole file.
            self._ranges = {
                str(level["name"] or "index"): range(level["start"], level["stop"], level["step"])
                for level in levels
                if isinstance(level, dict) and len(files) == 1
            }
            for name, counted in list(self._ranges.items()):
                if name in self._types or len(counted) != sum(sizes):
                    del self._ranges[name]
        unnamed = [n for n in schema.names if re.match("__(index_level_|null_dask_index)", n)]
        index = [name for name in self._types if name in levels or name in unnamed]
        names = [name for name in schema.names + keys if name not in unnamed]
        # One without a name goes by that which a text table's has.
        self._stored = {"index": unnamed[0]} if len(unnamed) == 1 and "index" not in names else {}
        super().__init__(path, names, [*self._stored, *index, *self._ranges])
        if not sum(sizes):
            raise DataError(f"{path} has no rows of data")
        self._bounds, self._largest = list(itertools.accumulate(sizes, initial=0)), max(sizes)
        self._types |= dict.fromkeys(self._ranges, pa.int64())
        self.is_in_order = not keys

    def features(self, names: Sequence[str]) -> Any:
        for name in names:
            self._check_numeric(name, NO_NUMBER)
        count = self._bounds[-1]
        check_expansion(self.path, count * len(names))
        check_fits(self.path, 8 * self._largest * len(names))
        starts, as_stored = [0], [self._stored.get(name, name) for name in names]
        for bound in self._bounds:
            if starts[-1] + rows_per_chunk([len(names)]) // 2 <= bound < count:
                starts += [bound] * (bound > starts[-1])

        def read(start: int, stop: int) -> NDArray[Any]:
            columns = list(map(as_floats, self._read(as_stored, start, stop)))
            return np.ascontiguousarray(np.array(columns).T)

        return self.finite(stored(read, (count, len(names)), np.float64, starts), names)

    def target(self, name: str, task: Task | None) -> NDArray[Any]:
        if self.may_hold_text(name):
            return self.class_names(self.texts(name), name)
        self._check_numeric(name, "choose another with --label")
        column = self.column(name)
        if pa.types.is_boolean(column.type) and column.null_count and task != "regression":
            return self.class_names(map(str.title, self.texts(name)), name)
        is_plain = not column.null_count and not pa.types.is_decimal(column.type)
        return np.asarray(
            self.finite(np.asarray(column) if is_plain else as_floats(column), [name])
        )

    def column(self, name: str) -> Any:
        check_fits(self.path, 8 * self._bounds[-1])
        return self._read([self._stored.get(name, name)], 0, self._bounds[-1])[0]

    def may_hold_text(self, name: str) -> bool:
        return any(test(self._type(name)) for test in _TEXTS)

    def _type(self, name: str) -> Any:
        kind = self._types[self._stored.get(name, name)]
        return kind.value_type if pa.types.is_dictionary(kind) else kind

    def _check_numeric(self, name: str, remedy: str) -> None:
        if not any(test(self._type(name)) for test in (*_NUMBERS, pa.types.is_null)):
            kind = quoted(str(self._type(name)))
            raise self.fault(0, name, f"its type {kind} is not a number; convert it, or {remedy}")

    def _read(self, names: Sequence[str], start: int, stop: int) -> list[Any]:
        """Read these columns of the row groups that begin from `start` to before `stop`."""
        groups = self._groups[slice(*(bisect.bisect_left(self._bounds, r) for r in (start, stop)))]
        pieces: dict[str, list[Any]] = {name: [] for name in names}
        for _, own in itertools.groupby(groups, key=lambda group: group[0].path):
            (file, *_), numbers = zip(*own, strict=True)
            with parsing(file.path, "Parquet"), file.path.open("rb") as stream:
                table = pq.ParquetFile(
                    stream, metadata=file.metadata, page_checksum_verification=True
                ).read_row_groups(numbers, [n for n in names if n in file.schema.names], False)
                table.validate(full=True)
                count = sum(file.metadata.row_group(k).num_rows for k in numbers)
                for name in names:
                    if name in self._ranges:
                        cells = pa.chunked_array([self._ranges[name][start:stop]])
                    elif name in file.keys:
                        cells = pa.chunked_array(
                            [pa.repeat(pa.scalar(file.keys[name], pa.string()), count)]
                        )
                    elif len(cells := table[name]) != count:
                        raise ValueError("its row counts do not add up")
                    pieces[name] += cells.cast(self._type(name)).chunks
        return [pa.chunked_array(pieces[name], self._type(name)) for name in names]


def _key_type(texts: set[str | None]) -> Any:
    """Choose a partition key's type: a number, as in Spark, unless two folders would then tie."""
    for kind in pa.int64(), pa.float64():
        with contextlib.suppress(pa.ArrowInvalid):
            if len(pa.array(texts, pa.string()).cast(kind).unique()) == len(texts):
                return kind
    return pa.string()


def _open(path: Path, folder: Path | None = None) -> _File:
    with parsing(path, "Parquet"), path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        length, magic = int.from_bytes(file.read(4), "little"), file.read(4)
        if magic == b"PAR1":
            check_count(path, length, MOST_PARQUET_FOOTER, "bytes in its footer")
        with pq.ParquetFile(file) as parquet:
            metadata, schema = parquet.metadata, parquet.schema_arrow
        names = set(schema.names)
    pairs = (part.partition("=") for part in path.relative_to(folder or path).parent.parts)
    keys = {unquote(k): None if v == _NO_KEY else unquote(v) for k, equals, v in pairs if equals}
    return _File(path, metadata, schema, {k: v for k, v in keys.items() if k not in names})


def _files_in(folder: Path) -> list[Path]:
    """List the data files by name, with part.2 before part.10. Writers' own notes are left out."""
    table = folder.resolve()
    while "=" in table.name:  # one partition of it
        table = table.parent
    for name, objection in _NOT_PLAIN.items():
        if (table / name).exists():
            raise DataError(f"{table} {objection}")
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    found = sorted(str(n) for n in names if all(p[0] not in "._" or "=" in p for p in n.parts))
    found = [name for name in found if not _OTHER_FILE.search(name)]
    if not found:
        raise DataError(f"{folder} holds no Parquet files; name one file, or write them as Parquet")
    if len({match.lastindex for name in found for match in _PART.finditer(name)}) > 1:
        raise DataError(
            f"{folder} holds Parquet files for training and for testing or validation; name those "
            "of each part, with --data and --test-data"
        )

    def place(name: str) -> list[int | str]:
        return [int(x) if k % 2 else x for k, x in enumerate(re.split("([0-9]+)", name))]

    return [folder / name for name in sorted(found, key=place)]
