"""Bringing a mini-batch from one layer's form into another's: a redistribution, or a shuffle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from distmat import STAR, VC, DistMatrix, DistTensor, copy, read_proxy
from distmat.generic import Distributed, add_up
from layers.layer import Form
from layers.strategy import Blocked


def delivered(x: Distributed, form: Form | None, dtype: np.dtype[Any]) -> Distributed:
    """For reading only. It is a view if nothing has to change. None stands for any matrix."""
    if isinstance(form, Blocked):
        count = x.shape[0] if isinstance(x, DistTensor) else x.width
        return _like(x, DistTensor(x.grid, (count, *form.dims), form.layout(count), dtype))
    if isinstance(x, DistTensor):
        x = x.to_matrix(form or (STAR, VC))
    x = read_proxy(x, form or x.dist)
    return x if x.dtype == dtype else x.astype(dtype)


def total_signal(signals: Sequence[Distributed], output: Distributed) -> Distributed:
    """The sum of the children's error signals, distributed as the output is."""
    terms = [_like(signal, output.like()) for signal in signals]
    if len(terms) == 1:
        return terms[0]
    add_up(terms, total := output.like())
    return total


def _like(x: Distributed, target: Distributed) -> Distributed:
    """A view of x that is distributed as `target`, or else `target` with x copied into it."""
    if (x.shape, x.dtype) == (target.shape, target.dtype):
        if isinstance(x, DistTensor) and isinstance(target, DistTensor):
            return x.read_proxy(target.layout)
        if isinstance(x, DistMatrix) and isinstance(target, DistMatrix):
            return read_proxy(x, target.dist, aligned_with=target)
    copy(x, target)
    return target
