"""Checking the arrays, numbers and indices that every rank hands to a call, and must hand alike."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator, Mapping
from types import EllipsisType
from typing import Any

import numpy as np

from distmat.comm.grid import Grid
from distmat.comm.replicas import UNSEEDED, digest, require_same
from distmat.elemental import ElementalMatrix, ElementalVector
from distmat.io.task_graph import is_dask_array
from dnnlib.core.memory import as_array, require_unmasked, to_host
from dnnlib.core.placeholder import is_array
from dnnlib.recording.tape import active_recording, current_label

_REMEDY = (
    f"All must pass the same. {UNSEEDED}. For values that are each rank's own, use from_local, "
    "or write to .local"
)
_PLAIN = int, float, complex, np.generic, str, slice, EllipsisType, type(None)
_PROBE = 16  # entries, at each of three places


def require_agreed(grid: Grid, values: Mapping[str, Any]) -> None:
    """Raise on all ranks unless they pass the same `values`, with no entry masked."""
    with agreed(grid, values):
        pass


@contextlib.contextmanager
def agreed(grid: Grid, values: Mapping[str, Any]) -> Iterator[None]:
    """Do `require_agreed` after a block that sends nothing, and share that block's failure too.

    A step's calls are recorded or labelled, and send only what their layers ask for.
    """
    is_alone = not isinstance(grid, Grid) or grid.size == 1  # the block refuses what is no grid
    if is_alone or not grid.in_grid or active_recording() is not None or current_label():
        require_unmasked(list(values.values()))
        yield
        return
    summaries, failure = {}, None
    try:
        yield
        summaries = {name: _summary(value) for name, value in values.items()}
    except Exception as error:
        failure = error
    require_same(grid.comm, summaries, failure, _REMEDY)


def _summary(value: Any) -> Any:
    """Return a small stand-in for a value, whose `repr` is the same wherever the value is."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, ElementalMatrix | ElementalVector):
        return value.shape
    if is_dask_array(value) and value.ndim:  # `from_dask` compares the rest, as it computes it
        return "Dask", value.shape
    if type(value) is tuple:
        return tuple(map(_summary, value))
    if _is_read_on_demand(value):
        return value.shape, [_digest(value[place]) for place in _probes(value.shape)]
    return _digest(value)


def _digest(value: Any) -> Any:
    array = to_host(as_array(value))
    return digest(array) if array.dtype.kind in "biufc" else array.dtype.kind


def _is_read_on_demand(value: Any) -> bool:
    """Whether it is a memory map, or a lazy array of which a rank may need only a part."""
    if not is_array(value):
        return isinstance(getattr(value, "dtype", None), np.dtype) and len(value.shape) > 1
    while isinstance(value, np.ndarray):
        value = value.base
    return isinstance(value, mmap.mmap)


def _probes(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """A few entries from the start, the middle and the end."""
    for half in range(3 if shape and all(shape) else 0):
        *outer, last = ((n - 1) * half // 2 for n in shape)
        last = max(min(last, shape[-1] - _PROBE), 0)
        yield *(slice(i, i + 1) for i in outer), slice(last, min(last + _PROBE, shape[-1]))
