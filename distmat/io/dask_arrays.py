"""Dask arrays to and from distributed matrices and tensors.

Under a cyclic distribution nearly every rank needs a little of every chunk. So each chunk is
computed once, by one of the ranks that need it, which then deals it out.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distmat.arguments import agreed, require_agreed
from distmat.comm.replicas import digest
from distmat.comm.verdict import failing_together
from distmat.io.npy import PathLike, save
from distmat.io.task_graph import TaskGraph
from distmat.layout.layout import WHOLE, Box, Layout, as_slices, box_size, intersect
from distmat.transfer.copy import from_block
from distmat.transfer.redistribution import Matrix
from dnnlib.core.memory import to_host
from dnnlib.core.placeholder import Array


def from_dask(model: Matrix, array: Any, name: str) -> Matrix:
    """A matrix distributed like `model`. Errors call the array by that `name`."""
    with agreed(model.grid, {name: str(array.shape)}):
        if array.ndim != 2:
            raise ValueError(f"a matrix has 2 axes, not shape {array.shape}; reshape the array")
        require_known_size(array)
        matrix = model.like(shape=array.shape, dtype=array.dtype)
    deal_chunks(array, matrix, lambda box: matrix.view(*as_slices(box)), name)  # type: ignore[arg-type]
    return matrix


def require_known_size(array: Any) -> None:
    if np.isnan(array.shape).any():
        raise ValueError("the Dask array's size is not known; call its compute_chunk_sizes() first")


def deal_chunks(array: Any, target: Any, window: Callable[[Box], Any], name: str) -> None:
    """Fill a matrix or a tensor, in rounds of a chunk per rank. `window` gives views of it."""
    grid = target.grid
    with agreed(grid, {name: (array.shape, str(array.dtype)), "its chunks": str(array.chunks)}):
        graph = TaskGraph(array)
    chunks = [chunk for chunk, box in enumerate(graph.boxes) if box_size(box)]
    probes: dict[int, Array] = {}
    # Dask names an array by a hash of what it is made from, but at random where it cannot.
    if chunks and not grid.comm.agree(digest(array.name)):
        with failing_together(grid.comm):
            for chunk in {chunks[0], chunks[len(chunks) // 2], chunks[-1]}:
                probes[chunk] = _compute(graph, chunk, target.dtype)
        require_agreed(grid, {name: tuple(probes[chunk] for chunk in sorted(probes))})
    # Graphs that give the same entries may still differ, so all ranks follow the first one's plan.
    plan = _queues(graph, chunks, target) if grid.rank == 0 else []
    for turn in itertools.zip_longest(*grid.comm.allgather_object(plan)[0]):
        entries = nothing = np.empty((0,) * array.ndim, target.dtype)
        with failing_together(grid.comm):
            if (own := turn[grid.rank]) is not None:
                entries = probes.pop(own) if own in probes else _compute(graph, own, target.dtype)
        for rank, dealt in enumerate(turn):
            if dealt is not None:
                _scatter(
                    entries if rank == grid.rank else nothing, rank, window(graph.boxes[dealt])
                )


def _compute(graph: TaskGraph, chunk: int, dtype: np.dtype[Any]) -> Any:
    entries = to_host(graph.compute(chunk))
    if entries.dtype == dtype:
        return entries
    if np.can_cast(entries.dtype, dtype, "same_kind"):
        with np.errstate(over="ignore"):
            converted = entries.astype(dtype)
        overflows = np.isinf(converted) & ~np.isinf(entries)
        if not np.any(overflows if dtype.kind in "fc" else converted != entries):
            return converted
    raise TypeError(
        f"chunk {chunk} of the Dask array came out as {entries.dtype}, not {dtype}; correct the "
        "array's `dtype`"
    )


def _queues(graph: TaskGraph, chunks: Sequence[int], target: Any) -> list[list[int]]:
    """The chunks that each rank computes. A group goes to the least busy holder of its first."""
    ranks = range(target.grid.size)
    shards = [target.layout.owned(target.shape, rank) for rank in ranks]
    queues: list[list[int]] = [[] for _ in ranks]
    owners: dict[int, int] = {}
    for chunk in chunks:
        if (group := graph.groups[chunk]) not in owners:
            by_load = sorted(ranks, key=lambda rank: len(queues[rank]))
            box = graph.boxes[chunk]
            owners[group] = next(rank for rank in by_load if box_size(intersect(box, shards[rank])))
        queues[owners[group]].append(chunk)
    return queues


def _scatter(entries: Array, root: int, view: Any) -> None:
    mesh = view.layout.mesh
    place = tuple((dim, mesh.index(root, (dim,))) for dim in mesh.dims)
    from_block(entries, Layout(mesh, (WHOLE,) * view.ndim, root=place), view)


def to_dask(a: Any, chunks: Any, path: PathLike | None) -> Any:
    """Make a Dask array of `a`. Dask runs tasks where it likes, so they must not communicate."""
    import dask.array
    from dask.base import tokenize

    chunks = dask.array.core.normalize_chunks(chunks, a.shape, dtype=a.dtype)
    if path is None:
        entries = a.to_numpy()
        source: Any = _InMemory(entries)
        identity: Any = digest(entries)
    else:
        save(a, path)
        with failing_together(a.grid.comm):
            path = Path(path).resolve()
            source = _InFile(identity := _Version.of(path), a.shape, a.dtype)
    name = f"distmat-{tokenize(identity, chunks)}"  # the same on all ranks
    return dask.array.from_array(source, chunks, name, meta=np.empty((0,) * a.ndim, a.dtype))


class _InMemory:
    """An array that Dask only slices. Given a NumPy array, it would first copy it whole."""

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim

    def __getitem__(self, key: Any) -> Any:
        return np.array(self._array[key])


class _Version(NamedTuple):
    """What tells a file from a later one of the same name."""

    path: str
    inode: int
    modified: int

    @classmethod
    def of(cls, path: str | Path) -> _Version:
        status = os.stat(path)
        return cls(str(path), status.st_ino, status.st_mtime_ns)


class _InFile:
    """A `.npy` file that is opened for each read. A memory map would be pickled whole."""

    def __init__(self, version: _Version, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._version, self.shape, self.dtype, self.ndim = version, shape, dtype, len(shape)

    def __getitem__(self, key: Any) -> Any:
        entries = np.load(path := self._version.path, mmap_mode="r")
        if _Version.of(path) != self._version:
            raise RuntimeError(
                f"{path} has changed since to_dask wrote it; give each Dask array a file of its own"
            )
        return np.array(entries[key])
