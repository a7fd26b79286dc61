"""Listing the files in a folder, and telling from their names what they are."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from deuteron.data.images.decoding import SUFFIXES

_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "validate"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_OF_THE_SYSTEM = re.compile(r"\..*|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini|Icon\r", re.I)
_OTHER_DATA = re.compile(r"\.parq(uet)?$|\.pq$|^part-[^.]*$|(images|labels)[-_.]idx", re.IGNORECASE)


def holds_images(path: Path) -> bool:
    """Tell an image, or a folder of them, from other data. A table's folder may have some plots."""
    if not path.is_dir():
        return path.suffix.lower() in SUFFIXES
    names = [os.path.basename(file) for _, file in walk(path)]
    images = sum(os.path.splitext(name)[1].lower() in SUFFIXES for name in names)
    return images > 10 * sum(bool(_OTHER_DATA.search(name)) for name in names)


def modes_of(names: Sequence[str]) -> dict[str, str]:
    """Find the folders that are named for a part of the data, and tell for which.

    A longer name counts only in a pair, as training_set does beside test_set, since "test tube" or
    "bullet_train" may be a class.
    """
    plain = {name: _PARTS[name.lower()] for name in names if name.lower() in _PARTS}
    kin = defaultdict[tuple[str, ...], dict[str, str]](dict)  # by what surrounds the word
    for name in names:
        words = re.findall("[a-z]+|[0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
        for word in _PARTS.keys() & words:
            kin[tuple(x for x in words if x != word)][name] = _PARTS[word]
    pairs = (own for own in kin.values() if {*own.values()} > {"train"})
    return plain or next(pairs, {})


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """List what a folder holds, by name, without what is hidden or the system's."""
    found = (entry for entry in os.scandir(folder) if not _OF_THE_SYSTEM.fullmatch(entry.name))
    return sorted(found, key=lambda entry: entry.name)


def walk(
    folder: Path, within: tuple[str, ...] = (), above: tuple[Path, ...] = ()
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield all files in the order of their names. Links are followed, but not in a circle."""
    if (real := folder.resolve()) not in above:
        for entry in entries(folder):
            if entry.is_dir():
                yield from walk(Path(entry), (*within, entry.name), (*above, real))
            else:
                yield within, entry.path
