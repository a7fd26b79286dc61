"""Layers that work on whole samples, seen as N-D arrays."""

from __future__ import annotations

from collections.abc import Sequence

from distmat import DistMatrix
from dnnlib.placeholder import Array
from layers.layer import Dims
from layers.tensors import TensorLayer


class WholeSampleLayer(TensorLayer):
    """Runs data-parallel, whatever its `data_layout`, and so sends nothing itself.

    `forward(*xs, y)` and `backward(*xs, dy, *dxs)` get this rank's samples as (samples, *dims)
    arrays. There may be no samples at all.
    """

    can_split_samples = False

    def _view(self, x: DistMatrix, dims: Dims) -> Array:
        return samples(x, dims)


def samples(matrix: DistMatrix, dims: Dims) -> Array:
    """A view of the local matrix, which must hold whole samples, with the samples first."""
    return matrix.local.T.reshape(matrix.local_width, *dims)


def checked_axis(name: str, axis: int, dims: Sequence[int]) -> int:
    """An axis of a sample, counted from 0 even if it was given from the end."""
    if not -len(dims) <= axis < len(dims):
        raise ValueError(
            f"{name} must lie between {-len(dims)} and {len(dims) - 1} for the dims "
            f"{list(dims)}, not {axis}"
        )
    return axis % len(dims)


def require_dims(what: str, found: Dims, fits: bool, expected: str) -> None:
    if not fits:
        raise ValueError(f"{what} must have the dims {expected}, not {list(found)}; use a Reshape")
