"""IDX files, the format of MNIST and Fashion-MNIST.

A file is two zero bytes, a type code, the number of axes, each extent as a big-endian 32-bit
integer, and then the entries, big-endian and in C order.
"""

from __future__ import annotations

import gzip
import math
import re
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from deuteron.data.formats.limits import MOST_AXES, MOST_CLASSES, check_fits, parsing

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PIECE = 2**24  # reading in pieces keeps a wrong header from causing a huge allocation
_PARTS = {"train": "train", "test": "t10k|test"}


def read_idx(path: Path) -> NDArray[Any]:
    """The array in an IDX file, gzipped or not, whatever its name says."""
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        with parsing(path, "IDX"):
            zeros, code, num_axes = _read(file, 2), *_read(file, 2)
            if any(zeros) or code not in _TYPES or not 1 <= num_axes <= MOST_AXES:
                raise ValueError("it does not start like one")
            shape = np.frombuffer(_read(file, 4 * num_axes), ">u4").tolist()
            dtype = np.dtype(_TYPES[code])
            check_fits(path, size := math.prod(shape) * dtype.itemsize)
            entries = np.frombuffer(_read(file, size), dtype)
            if file.read(1):
                raise ValueError(f"it is longer than its shape {tuple(shape)}")
            return entries.astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def _read(file: IO[bytes], count: int) -> bytearray:
    found = bytearray()
    while len(found) < count:
        if not (piece := file.read(min(count - len(found), _PIECE))):
            raise ValueError(f"it ends {count - len(found):,} bytes early")
        found += piece
    return found


def read_idx_folder(folder: Path) -> dict[str, NDArray[Any]]:
    """The four files of a set like MNIST, as train_images, train_labels, test_images and so on."""
    arrays = {}
    for part in _PARTS:
        files = _find(folder, part, "images"), _find(folder, part, "labels")
        arrays[f"{part}_images"], arrays[f"{part}_labels"] = read_labelled(*files)
    return arrays


def read_labelled(image_file: Path, label_file: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    images, labels = read_idx(image_file), read_idx(label_file)
    if labels.shape != images.shape[:1] or not images.size:
        raise ValueError(
            f"{label_file} must have one label for each image of {image_file.name}, and at least "
            f"one; their shapes are {labels.shape} and {images.shape}"
        )
    if labels.dtype.kind == "f" or not 0 <= labels.min() <= int(labels.max()) < MOST_CLASSES:
        raise ValueError(
            f"the labels in {label_file} must be integers from 0 to {MOST_CLASSES - 1}"
        )
    return images[:, None] if images.ndim == 3 else images, labels


def _find(folder: Path, part: str, what: str) -> Path:
    pattern = re.compile(rf"(?:[^.].*[-_.])?(?:{_PARTS[part]})[-_.]{what}[-_.]idx", re.IGNORECASE)
    found = sorted(path for path in folder.iterdir() if pattern.match(path.name) and path.is_file())
    distinct = {re.sub(r"\.gz$|[-_.]", "", path.name.lower()) for path in found}
    if len(distinct) != 1:
        example = f"{_PARTS[part].split('|')[0]}-{what}-idx{3 if what == 'images' else 1}-ubyte"
        names = ", ".join(path.name for path in found) or "none"
        raise ValueError(f"{folder} must hold one file named like {example}[.gz]; it has {names}")
    return found[0]
