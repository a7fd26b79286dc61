"""A pretrained model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import itertools
import json
import os
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deuteron.storage.limits import read_at_most
from layers.pretrained import open_tensors

WEIGHTS = "model.safetensors"
WEIGHTS_KEY = "transformers_weights"  # with which config.json may name another file
_INDEX = ".index.json"
_MOST_JSON_BYTES = 2**24
_ROWS = 2**11


class Stored(NamedTuple):
    """A tensor's name in a safetensors file, and that file."""

    name: str
    file: Path


class Repository:
    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(name_or_folder)
        self._is_local = Path(self.name).exists() or isinstance(name_or_folder, os.PathLike)

    def file(self, name: str) -> Path:
        """Return a file's local path. If several ranks ask, one downloads and the others wait."""
        if self._is_local:
            if not (path := Path(self.name, name)).is_file():
                raise FileNotFoundError(
                    f"there is no {path}; name a folder that transformers saved"
                )
            return path.absolute()
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise ImportError(
                f"{self.name} is no folder, and the hub needs huggingface_hub; install Deuteron "
                "with its extra `hub`"
            ) from None
        try:
            return Path(hf_hub_download(self.name, name))
        except (OSError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self.name} is no folder, and its {name} cannot be had from the Hugging Face hub "
                f"({str(error).strip().splitlines()[0]}); check the name and the connection"
            ) from None

    def optional_file(self, name: str) -> Path | None:
        try:
            return self.file(name)
        except FileNotFoundError:
            return None

    def files_like(self, patterns: Sequence[str]) -> dict[str, Path]:
        """Map each file name that fits a pattern, such as "vocab*", to its local path."""
        folder = self.file("config.json").parent
        names = [
            str(p.relative_to(folder))
            for p in [*folder.glob("*"), *folder.glob("*/*")]
            if p.is_file()
        ]
        if not self._is_local:
            from huggingface_hub import list_repo_files

            try:
                names = list_repo_files(self.name)
            except Exception as error:  # its kind depends on the hub's HTTP library
                warnings.warn(
                    f"the hub cannot be reached ({type(error).__name__}), so only the files of "
                    f"{self.name} that have been downloaded before are used",
                    stacklevel=3,
                )
        return {
            name: self.file(name)
            for name in sorted(names)
            if any(name.count("/") == p.count("/") and fnmatchcase(name, p) for p in patterns)
        }

    def json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        try:
            content = json.loads(read_at_most(path, _MOST_JSON_BYTES))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON ({error}); get it again") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object; get it again")
        return content

    def tensor_files(self) -> dict[str, Path]:
        """Map each tensor's name to its file. Pickled weights are never read."""
        name = str(self.json("config.json").get(WEIGHTS_KEY) or WEIGHTS)
        if Path(name).name != name:
            raise ValueError(f"{self.name}: {WEIGHTS_KEY} must name a file beside config.json")
        if self.optional_file(name) is None and self.optional_file(f"{name}{_INDEX}"):
            name += _INDEX
        files = [self.file(name)]
        if name.endswith(_INDEX):
            listed = self.json(name).get("weight_map")
            shards = listed.values() if isinstance(listed, dict) else ()
            files = list(map(self.file, sorted({Path(str(shard)).name for shard in shards})))
        found: dict[str, Path] = {}
        for file in files:
            with open_tensors(str(file)) as tensors:
                found |= dict.fromkeys(tensors.keys(), file)
        return found


def head_sources(stored: dict[str, Stored], table: str, head: str, ties: bool) -> dict[str, Stored]:
    """Return the stored tensors, with `head` among them only if it is not `table` itself.

    As in transformers, a tied table may be stored under either name or under both. If the two
    differ, they are not tied after all.
    """
    if not ties or head not in stored or (table in stored and _differ(stored[table], stored[head])):
        return stored
    return {table: stored[head]} | {name: found for name, found in stored.items() if name != head}


def _differ(first: Stored, second: Stored) -> bool:
    """Compare two tables a few rows at a time, since neither need fit in a rank's memory."""

    def rows(stored: Stored, start: int) -> Any:
        with open_tensors(str(stored.file)) as tensors:
            table = tensors.get_slice(stored.name)
            height = table.get_shape()[0]
            return table[start : min(start + _ROWS, height)] if start < height else ()

    for start in itertools.count(0, _ROWS):
        if not np.array_equal(own := rows(first, start), rows(second, start)):
            return True
        if not len(own):
            break
    return False
