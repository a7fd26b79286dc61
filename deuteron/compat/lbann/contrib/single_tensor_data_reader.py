"""A module for the `python` reader, whose samples are the rows of `data.npy` in the `work_dir`."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np


@cache
def _rows() -> Any:
    return np.load("data.npy", mmap_mode="r")


def get_sample(index: int) -> Any:
    return _rows()[index]


def num_samples() -> int:
    return len(_rows())


def sample_dims() -> tuple[int]:
    return (_rows()[0].size,)
