"""The UCI handwritten digits, which ship with the package. See `digits-credit.txt`."""

from __future__ import annotations

import gzip
from importlib import resources

import numpy as np

from deuteron.data.labelled import Labelled, LabelledData


def read_digits() -> LabelledData:
    """1,797 images of 8×8 pixels between 0 and 1. Every fifth is held out for the test."""
    text = gzip.decompress(resources.files(__package__).joinpath("digits.csv.gz").read_bytes())
    table = np.loadtxt(text.decode().splitlines(), delimiter=",", dtype=np.uint8)
    images, digits = table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1]
    held_out = np.arange(len(table)) % 5 == 0
    train, test = (Labelled(images[rows], digits[rows]) for rows in (~held_out, held_out))
    return LabelledData(train, test, scale=1 / 16)
