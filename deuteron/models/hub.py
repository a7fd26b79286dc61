"""A pretrained model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from deuteron.reading import read_at_most
from layers.pretrained import open_tensors

WEIGHTS = "model.safetensors"
_MOST_JSON_BYTES = 2**24


class Repository:
    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(name_or_folder)
        self._is_local = Path(self.name).exists() or isinstance(name_or_folder, os.PathLike)

    def file(self, name: str) -> Path:
        """Its local path. Ranks may all ask at once: one downloads, and the others wait for it."""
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
        """The file that each tensor is in. Pickled weights are never read."""
        try:
            files = [self.file(WEIGHTS)]
        except FileNotFoundError:
            if self.optional_file(index := f"{WEIGHTS}.index.json") is None:
                raise
            listed = self.json(index).get("weight_map")
            names = (
                {Path(str(name)).name for name in listed.values()}
                if isinstance(listed, dict)
                else ()
            )
            files = list(map(self.file, sorted(names)))
        found: dict[str, Path] = {}
        for file in files:
            with open_tensors(str(file)) as tensors:
                found |= dict.fromkeys(tensors.keys(), file)
        return found
