"""Samples with their labels, as the command line has read them, and which rows are used."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deuteron.data.chunks import chosen_rows, chunks_of
from deuteron.data.fields import one_hot
from deuteron.data.formats import Dialect
from deuteron.data.formats.limits import DataError
from deuteron.data.formats.source import Source
from deuteron.data.images.decoding import ImageFormat
from deuteron.data.shuffle import permuted
from deuteron.data.tabular.columns import Columns
from deuteron.data.tabular.features import Categories
from deuteron.data.tabular.scaling import UNSCALED, Scaling
from distmat.comm.replicas import digest, digest_of_pieces

Missing: TypeAlias = Literal["drop", "fill"]


class Labelled(NamedTuple):
    samples: Any  # a NumPy or Dask array
    labels: NDArray[Any]  # class numbers from 0, or a regression's (n, k) responses

    def divided(self, held_out: NDArray[np.bool_]) -> tuple[Labelled, Labelled]:
        """Split into the rows that are kept, and those that are held out."""
        kept, held = (
            Labelled(chosen_rows(self.samples, rows), self.labels[rows])
            for rows in (~held_out, held_out)
        )
        return kept, held


def rows_with_gaps(array: Any) -> NDArray[np.bool_]:
    """Mark the rows with missing values, which the readers give as NaN or an empty class name."""
    found = np.zeros(len(array), bool)
    for rows, chunk in chunks_of(array) if array.dtype.kind in "fO" else ():
        is_gap = chunk == "" if chunk.dtype == object else np.isnan(chunk)
        found[rows] = is_gap.reshape(len(chunk), -1).any(axis=1)
    return found


def usable_rows(
    source: Source, samples: Any, targets: NDArray[Any], missing: Missing | None, notes: list[str]
) -> tuple[Any, NDArray[Any]]:
    """Drop rows with gaps, or only those without a label, and say so in `notes`."""
    if missing is None:
        return samples, targets
    unlabelled, incomplete = rows_with_gaps(targets), rows_with_gaps(samples)
    dropped = unlabelled | incomplete if missing == "drop" else unlabelled
    if dropped.all():
        remedy = "pass --missing fill, or --ignore the emptiest columns"
        remedy = "choose another --label" if unlabelled.all() else remedy
        raise DataError(f"each row of {source.path} has a gap; {remedy}")
    where = f"of the {len(dropped):,} rows of {source.path}"
    if dropped.any():
        lack = "have gaps" if missing == "drop" else "have no label"
        notes.append(f"Leaving out {dropped.sum():,} {where}, which {lack}")
    if filled := np.count_nonzero(incomplete & ~dropped):
        notes.append(f"Filling the gaps in {filled:,} {where} with the training rows' means")
    return chosen_rows(samples, ~dropped), targets[~dropped]


def refuse_empty_features(source: Source, samples: Any, names: list[str]) -> None:
    """Raise for a feature that no training row has. `names` are those of the first columns."""
    if samples.ndim == 2:
        is_empty = np.all([np.isnan(chunk).all(axis=0) for _, chunk in chunks_of(samples)], axis=0)
        if is_empty.any():
            what = source.called(names[min(int(is_empty.argmax()), len(names) - 1)])
            raise DataError(f"in {source.path}, no training row has {what}; pass it to --ignore")


def hold_out(classes: NDArray[Any], fraction: float) -> NDArray[np.bool_]:
    """Mark the rows to set aside: that share of each class, drawn at random but always alike."""
    size = len(classes)
    count = min(max(round(size * fraction), fraction > 0), size - 1)
    shuffled = permuted(np.arange(size), size, (0,))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    held_out = np.zeros(size, bool)
    held_out[by_class[((np.arange(count) + 0.5) * size / max(count, 1)).astype(int)]] = True
    return held_out


def with_hold_out(parts: dict[str, Labelled], mode: str, fraction: float) -> dict[str, Labelled]:
    """Move that share of the training rows into a new part, and return all parts."""
    labels = parts["train"].labels
    held_out = hold_out(labels if labels.ndim == 1 else np.zeros(len(labels)), fraction)
    if not held_out.any():
        return parts
    return parts | dict(zip(("train", mode), parts["train"].divided(held_out), strict=True))


@dataclass(frozen=True)
class DataInfo:
    """What a checkpoint keeps of the data, so that predictions are in the data's own terms."""

    columns: Columns
    scaling: Scaling = UNSCALED
    classes: list[str] | None = None  # None for a regression
    target_scaling: Scaling = UNSCALED
    numerals: tuple[str, bool] | None = None  # a text table's decimal mark, and if it was stated
    categories: Categories | None = None
    missing: Missing | None = None
    unpacks: bool = False  # whether HDF5's packed numbers were, as they were not for format 1
    images: ImageFormat | None = None  # which scales them, in place of `scaling`

    def dialect(self, given: Dialect) -> Dialect:
        """Return the dialect for any file that the model reads after its training."""
        words = itertools.chain(self.classes or (), *filter(None, self.categories or ()))
        widths = math.prod(self.columns.dims), self.columns.width or 0
        return replace(
            given.after(self.numerals), unpacks=self.unpacks, widths=widths, words=frozenset(words)
        )


@dataclass
class LabelledData:
    parts: dict[str, Labelled]  # "train", and perhaps "validate" and "test"
    info: DataInfo
    origin: str  # of the labels, in words
    notes: list[str] = field(default_factory=list)  # on what was encoded, left out or filled in

    def count(self, mode: str) -> int:
        return len(self.parts[mode].labels) if mode in self.parts else 0

    def splits(self) -> dict[str, dict[str, Any]]:
        """The data as `run` takes it: "samples", and one-hot "labels" or "responses"."""
        return {
            mode: {"samples": part.samples, **self._targets(part.labels)}
            for mode, part in self.parts.items()
        }

    def digests(self) -> dict[str, str]:
        """Digest each part's rows, in a way that does not depend on the file's format."""

        def of(array: Any) -> int:
            pieces = (chunk.astype(np.float32) for _, chunk in chunks_of(array))
            return digest_of_pieces(array.shape, pieces)

        return {
            mode: f"{len(labels)} rows (#{digest([of(samples), of(labels)]):016x})"
            for mode, (samples, labels) in self.parts.items()
        }

    def _targets(self, labels: NDArray[Any]) -> dict[str, Any]:
        if self.info.classes is None:
            return {"responses": labels}
        return {"labels": one_hot(labels, len(self.info.classes))}
