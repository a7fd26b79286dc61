"""The options for a folder of images, and how `train` and `predict` read one."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from deuteron.cli.job import UserError, positive
from deuteron.data.images.augmentation import STRENGTHS, Augmentation
from deuteron.data.images.decoding import ImageFormat
from deuteron.data.images.field import Images
from deuteron.data.images.folders import ImageFolder, Part
from deuteron.data.tabular.columns import Columns
from deuteron.data.tabular.labelled import DataInfo, Labelled, LabelledData, with_hold_out
from deuteron.data.tabular.loading import TEST_FRACTION
from deuteron.data.tabular.scaling import UNSCALED, Scaling
from distmat.comm.replicas import digest
from operators.declared.arguments import unknown

FOR_IMAGES = "image_size", "channels", "augment"


def add_image_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a folder of images").add_argument
    add(
        "--image-size",
        type=positive,
        nargs="+",
        metavar="PIXELS",
        help="a side, or the height and the width (default: their own if small, or else up to 64)",
    )
    add("--channels", type=int, choices=[1, 3], help="default: 1 if the images are grey")
    add(
        "--augment",
        nargs="+",
        action="extend",
        metavar="NAME[=STRENGTH]",
        help=f"vary the training images by any of {', '.join(STRENGTHS)}",
    )


@dataclass
class LabelledImages(LabelledData):
    """Data whose parts list files in place of samples."""

    augmentation: Augmentation = field(default_factory=Augmentation)

    def splits(self) -> dict[str, dict[str, Any]]:
        splits = super().splits()
        for mode, fields in splits.items():
            augmentation = self.augmentation if mode == "train" else None
            fields["samples"] = Images(fields["samples"], self.info.columns.dims, augmentation)
        return splits

    def digests(self) -> dict[str, str]:
        """Digest the files' names, sizes and classes, which stay if the folder is moved."""

        def of(part: Labelled) -> int:
            files = [(os.path.basename(file), os.path.getsize(file)) for file in part.samples]
            return digest([files, part.labels.tolist()])

        return {mode: f"{len(x.labels)} rows (#{of(x):016x})" for mode, x in self.parts.items()}


def training_images(
    options: argparse.Namespace,
    validation_fraction: float,
    trained: DataInfo | None,
    dims: Sequence[int] | None,
) -> LabelledImages:
    """Read the folder's lists. Without a test part, its val part serves, or else a hold-out."""
    if not Path(options.data).is_dir():
        raise UserError("--data must be a folder of images, with a subfolder for each class")
    folder = ImageFolder(options.data, options.image_size, options.channels, options.augment)
    found, notes = folder.parts(), list[str]()
    if options.test_data:
        other = ImageFolder(options.test_data)
        found["test"], notes = other.part("test"), other.notes
    if "test" not in found and "validate" in found and options.test_fraction is None:
        found["test"] = found.pop("validate")
        notes.append("Testing on the validation images, since there is no other test part")
    elif options.test_fraction is not None and ("test" in found or trained):
        raise UserError("--test-fraction is for a new model without test images; leave it out")
    if "validate" in found and options.validation_fraction is not None:
        raise UserError(f"{options.data} has validation images; leave --validation-fraction out")
    if trained is not None:
        info = taking_images(trained)
        folder.format(info.images)
    else:
        form = folder.format(None, dims)
        info = DataInfo(Columns(form.dims), classes=folder.classes, images=form)
    if len(classes := info.classes or []) < 2:
        raise UserError(
            f"{options.data} has the classes {classes}, and a classifier needs two or more; name "
            "the folder that has a subfolder of images for each class"
        )
    parts = {mode: _numbered(part, classes, mode) for mode, part in found.items()}
    if "test" not in parts and trained is None:
        fraction = TEST_FRACTION if options.test_fraction is None else options.test_fraction
        parts = with_hold_out(parts, "test", fraction)
    if "validate" not in parts:
        parts = with_hold_out(parts, "validate", validation_fraction)
    return LabelledImages(parts, info, "the subfolder", folder.notes + notes, folder.augmentation)


def taking_images(info: DataInfo) -> DataInfo:
    """Return the info of a model that can take image files, since it knows their scaling."""
    if info.images is not None:
        return info
    if info.scaling != Scaling([0.0], [255.0]) or len(info.columns.dims) != 3:
        raise UserError(
            "the model was not trained on pixels from 0 to 255, so it cannot take image files; "
            "pass data like its own"
        )
    return replace(info, scaling=UNSCALED, images=ImageFormat(info.columns.dims, [0.0], [1.0]))


def images_to_predict(path: Path) -> tuple[Any, dict[str, Any], list[str]]:
    """List one image, a folder's test part, or all its images.

    Returns the files, the column of their names, and notes on what is left out.
    """
    import pyarrow as pa

    files, root, notes = [str(path)], path.parent, []
    if path.is_dir():
        folder = ImageFolder(path)
        files, root = folder.files_of("test") or folder.files, folder.path
        if rest := len(folder.files) - len(files):
            notes.append(f"Predicting only the test part, and not the {rest:,} other image(s)")
    names = (os.fsencode(os.path.relpath(file, root)).decode(errors="replace") for file in files)
    return np.array(files, object), {"file": pa.array(list(names))}, notes


def _numbered(part: Part, classes: list[str], mode: str) -> Labelled:
    if part.labels is None:
        raise UserError(f"the {mode} images have no classes; put each in the subfolder of its own")
    numbers = {name: number for number, name in enumerate(classes)}
    for name in sorted(set(part.labels) - numbers.keys()):
        raise UserError(f"the {mode} images have an {unknown('class', name, classes)}")
    return Labelled(np.array(part.files, object), np.array([numbers[x] for x in part.labels]))
