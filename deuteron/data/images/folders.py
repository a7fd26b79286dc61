"""Finding the images in a folder, with their classes and the parts that they are for."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deuteron.data.formats.limits import DataError
from deuteron.data.formats.source import listed
from deuteron.data.images.augmentation import Augmentation
from deuteron.data.images.decoding import SUFFIXES, ImageFormat, usual_dims
from deuteron.data.images.listing import entries, modes_of, walk
from operators.declared.arguments import Argument


class Part(NamedTuple):
    """The images for training, for validation or for testing."""

    files: list[str]
    labels: list[str] | None  # the class of each, unless they are not in subfolders


class ImageFolder:
    """A folder of images with a subfolder for each class, as data for `run`.

    It may hold such folders named train, val and test instead. Its fields are "samples" and
    "labels". `classes` has the names of the subfolders, sorted, and `files` all images.

    Each image is resized and cropped to `size`, a side or (height, width), and has 1 or 3
    `channels`. By default those are the model's, or else are chosen from the images. Pixels are
    brought to between 0 and 1, and then standardized by any `mean` and `std`.

    `augment` varies the training images. It lists any of "crop", "flip", "vflip", "shift", "rotate"
    and "color", perhaps with a strength as in "rotate=30", and functions of a Pillow image.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        size: int | Sequence[int] | None = None,
        channels: int | None = None,
        augment: Any = (),
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> None:
        self.path, self.augmentation = Path(path).expanduser().absolute(), Augmentation.of(augment)
        sides = Argument("size", int, repeated=True).convert(size)
        if sides is not None and (len(sides) not in (1, 2) or min(sides) < 1):
            raise ValueError(f"size must be a side, or a height and a width, not {size}")
        channels = Argument("channels", int, choices=(1, 3)).convert(channels)
        self._dims = [channels or 0, *((sides[0], sides[-1]) if sides else (0, 0))]  # 0: any
        self._mean = Argument("mean", float, repeated=True).convert(mean)
        self._std = Argument("std", float, repeated=True).convert(std)
        self.notes: list[str] = []  # on what is left out
        self._images = self._find_images()
        self.files, self._modes = [file for _, file in self._images], self._find_parts()

    @property
    def classes(self) -> list[str]:
        return sorted(set(self.part("train").labels or ()))

    @property
    def modes(self) -> list[str]:
        """The parts that it has. A folder without such subfolders is all for "train"."""
        return list(self._modes) or ["train"]

    def part(self, mode: str) -> Part:
        """Return the images of "train", "validate" or "test", or all if there are no parts."""
        if not self._modes:
            return self._part(self.path, self._images)
        if (top := self._modes.get(mode)) is None:
            raise DataError(
                f"{self.path} has {listed(list(self._modes.values()))}, but no images to {mode} "
                "on; name the folder that has the classes"
            )
        return self._part(self.path / top, [(f[1:], x) for f, x in self._images if f[:1] == (top,)])

    def files_of(self, mode: str) -> list[str]:
        """List all images in that part's subfolder, with or without a class."""
        return [x for folders, x in self._images if folders[:1] == (self._modes.get(mode),)]

    def parts(self) -> dict[str, Part]:
        """Return all parts, but for one that lacks the classes of "train", as a contest's may."""
        parts = {mode: self.part(mode) for mode in dict.fromkeys(["train", *self.modes])}
        for mode in [mode for mode in parts if parts["train"].labels and not parts[mode].labels]:
            self._leave_out(parts.pop(mode).files, f"in no subfolder of {self._modes[mode]}")
        return parts

    def format(self, trained: ImageFormat | None, dims: Sequence[int] | None = None) -> ImageFormat:
        """Complete the settings from a `trained` model's, its Input's `dims`, or the images."""
        fixed = trained.dims if trained else list(dims) if dims and len(dims) == 3 else None
        usual = fixed or (self._dims if all(self._dims) else usual_dims(self.files))
        own = [given or default for given, default in zip(self._dims, usual, strict=True)]
        if fixed and own != fixed:
            raise ValueError(
                f"the model takes images with the dims {fixed}, and not {own}; leave the size and "
                "the channels out"
            )
        mean, std = (trained.mean, trained.std) if trained else ([0.0], [1.0])
        form = ImageFormat(own, list(self._mean or mean), list(self._std or std))
        if trained and form != trained:
            raise ValueError(f"the model has the mean {mean} and the std {std}; leave those out")
        return form

    def _find_parts(self) -> dict[str, str]:
        """Return each part's subfolder. One named train may also be a class, beside bus and car."""
        tops = sorted({folders[0] for folders, _ in self._images if folders})
        modes = modes_of(tops)
        has_classes = any(f[1:] and modes.get(f[0]) == "train" for f, _ in self._images)
        if not modes or (len(modes) < len(tops) and not has_classes):
            return {}
        if len(set(modes.values())) < len(modes):
            raise DataError(f"{self.path} has {listed(list(modes))}; keep one for each part")
        self._note_empty(self.path, tops)
        self._leave_out([x for f, x in self._images if not f or f[0] not in modes], "in no part")
        return {mode: top for top, mode in modes.items()}

    def _find_images(self) -> list[tuple[tuple[str, ...], str]]:
        """List each image after the folders that lead to it."""
        if not self.path.is_dir():
            raise DataError(f"there is no folder {self.path}")
        images, others = [], Counter[str]()
        for folders, file in walk(self.path):
            if (suffix := os.path.splitext(file)[1].lower()) in SUFFIXES:
                images.append((folders, file))
            elif folders:
                others[suffix or "no suffix"] += 1
        if not images:
            raise DataError(f"{self.path} holds no images, such as .jpg or .png files")
        if others:
            kinds = listed([suffix for suffix, _ in others.most_common()])
            self._note(f"Leaving out {others.total():,} file(s) that are no images: {kinds}")
        return images

    def _part(self, folder: Path, images: list[tuple[tuple[str, ...], str]]) -> Part:
        loose = [file for folders, file in images if not folders]
        if len(loose) == len(images):
            return Part(loose, None)
        self._leave_out(loose, f"in no subfolder of {folder.name}")
        self._note_oddities(folder, {folders for folders, _ in images if folders})
        # macOS stores an accent apart from its letter.
        pairs = [(x, unicodedata.normalize("NFC", folders[0])) for folders, x in images if folders]
        return Part([file for file, _ in pairs], [label for _, label in pairs])

    def _note_oddities(self, folder: Path, places: set[tuple[str, ...]]) -> None:
        """Tell where the subfolders may not be the classes that the user has in mind."""
        classes = {place[0] for place in places}
        self._note_empty(folder, classes)
        inner = sorted({place[1] for place in places if place[1:]})
        if len(classes) == 1 and len(inner) > 1:
            self._note(
                f"All images are in {folder / min(classes)}; if its subfolders are the classes or "
                "the parts, name that folder"
            )
        elif len(set((parts := modes_of(inner)).values())) > 1:
            self._note(
                f"Taking {listed(list(parts))} within each class of {folder} together; to keep "
                "parts apart, put the classes within them"
            )

    def _note_empty(self, folder: Path, used: Collection[str]) -> None:
        if empty := [x.name for x in entries(folder) if x.is_dir() and x.name not in used]:
            self._note(f"Leaving out subfolders of {folder} that have no images: {listed(empty)}")

    def _leave_out(self, files: list[str], why: str) -> None:
        if files:
            self._note(f"Leaving out {len(files):,} image(s) that are {why}, such as {files[0]}")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
