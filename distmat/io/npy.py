"""NumPy's `.npy` files, written and read by all ranks at once.

Each rank handles one consecutive stretch of the file, and an all-to-all takes the entries from
or to their places. The file must be on a file system that all ranks see.
"""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from distmat.array import checked_dtype
from distmat.comm.verdict import failing_together
from distmat.elemental import ElementalMatrix, matrix_of
from distmat.io.files import check_suffix, replacing_together
from distmat.io.stacking import stacked_layout
from distmat.layout.layout import Blocks
from distmat.transfer.copy import from_block, to_block
from distmat.transfer.redistribution import Matrix

PathLike: TypeAlias = str | os.PathLike[str]


def save(array: Any, path: PathLike) -> None:
    """Write a matrix, or a vector as an array of one axis.

    The file takes its name only when it is whole, so a failure leaves an older one as it was.
    """
    a: ElementalMatrix = matrix_of(array)
    comm, path = a.grid.comm, Path(path)
    check_suffix(path, ".npy")
    # The longer axis is the slow one in the file, so that every rank has some of it to write.
    by_columns = a.width > a.height
    header = io.BytesIO()
    description = {"descr": a.dtype.str, "fortran_order": by_columns, "shape": array.shape}
    np.lib.format.write_array_header_1_0(header, description)
    a = a if by_columns else a.T
    bounds = Blocks.even((), a.width, comm.size).bounds
    block = to_block(a, stacked_layout(a.grid, 1, bounds))
    with replacing_together(comm, path) as draft, draft.open("r+b") as file:
        if comm.rank == 0:
            file.write(header.getvalue())
        file.seek(header.tell() + bounds[comm.rank] * a.height * a.dtype.itemsize)
        file.write(block.reshape(-1, order="F").view(np.uint8))
        file.flush()
        os.fsync(file.fileno())


def load(model: Matrix, path: PathLike) -> tuple[Matrix, int]:
    """A matrix distributed like `model`, and the file's number of axes. One axis is a column."""
    grid = model.grid
    with failing_together(grid.comm):
        ndim = (stored := _mapped(path)).ndim
        stored = stored if ndim == 2 else stored[:, None]
        axis = int(not stored.flags.c_contiguous)
        bounds = Blocks.even((), stored.shape[axis], grid.size).bounds
        own = slice(*bounds[grid.rank : grid.rank + 2])
        block = np.array(stored[:, own] if axis else stored[own], checked_dtype(stored.dtype))
    if len(set(grid.comm.allgather_object((stored.shape, stored.dtype, axis, ndim)))) > 1:
        raise ValueError(f"the ranks see different arrays in {path}; give them all the same file")
    matrix = model.like(shape=stored.shape, dtype=block.dtype)
    from_block(block, stacked_layout(grid, axis, bounds), matrix)
    return matrix, ndim


def _mapped(path: PathLike) -> Any:
    try:
        stored: Any = np.lib.format.open_memmap(path, mode="r")
        checked_dtype(stored.dtype)
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser fails in many ways
        raise ValueError(
            f"{path} is not a whole .npy file of numbers ({error}); write it with numpy.save"
        ) from None
    if stored.ndim not in (1, 2):
        raise ValueError(f"{path} holds an array of shape {stored.shape}; reshape it to 2 axes")
    return stored
