"""Bringing a mini-batch from one layer's form into another's: a redistribution, or a shuffle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

import dnnlib
from distmat import STAR, VC, DistMatrix, DistTensor, copy, read_proxy
from distmat.maps import Distributed, add_up
from distmat.tensor.tensor import as_tensor
from layers.layer import Form
from layers.strategy import Blocked


def delivered(x: Distributed, form: Form | None, dtype: np.dtype[Any]) -> Distributed:
    """Return x in that form, for reading: a view if it is so already. None is any matrix."""
    if isinstance(form, Blocked):
        count = as_tensor(x).shape[0]
        return _like(x, DistTensor(x.grid, (count, *form.dims), form.layout(count), dtype))
    if isinstance(x, DistTensor):
        x = x.to_matrix(form or (STAR, VC))
    x = read_proxy(x, form or x.dist)
    return x if x.dtype == dtype else x.astype(dtype)


def total_signal(signals: Sequence[Distributed], output: Distributed) -> Distributed:
    """The sum of the children's error signals, distributed as the output is."""
    alike = defaultdict(list)  # sums that are still to be taken share their message
    for place, signal in enumerate(signals):
        is_partial = isinstance(signal, DistTensor) and signal.layout.partial
        alike[(signal.layout, signal.shape, signal.dtype) if is_partial else place].append(signal)
    terms = [_like(_local_sum(group), output.like()) for group in alike.values()]
    if len(terms) == 1:
        return terms[0]
    add_up(terms, total := output.like())
    return total


def _local_sum(terms: Sequence[Any]) -> Distributed:
    total: Distributed = terms[0]
    for term in terms[1:]:
        earlier, total = total, term.like(term.layout)
        dnnlib.entrywise(lambda a, b: a + b, earlier.local, term.local, out=total.local)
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
