"""The distributed vector: what NumPy would give with one axis."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from distmat.elemental import ElementalVector
from distmat.matrix.numpy_api.methods import NumpyMethods
from distmat.pictures import Drawable
from distmat.pictures.figure import Figure, figure_of


class DistVector(ElementalVector, NumpyMethods, Drawable):
    """A row or a column of a DistMatrix with one axis, as `a[i]`, `a @ x` or `a.sum(axis=0)` give.

    It broadcasts, multiplies and takes norms as a 1-D array does. Elemental has no such type, so
    its functions and members, such as `axpy` and `local`, see the 1×n or m×1 `matrix` behind it.

    >>> from distmat import DistMatrix, Grid
    >>> a = DistMatrix.from_numpy(np.eye(2), Grid())
    >>> float(np.linalg.norm(a @ np.array([4, 5]) - np.ones(2)))
    5.0
    """

    @property
    def T(self) -> Self:
        """The same vector, as in NumPy. The `matrix` behind it is transposed."""
        return type(self)(self.matrix.T, 1 - self.axis)

    def redistribute(self, *arguments: Any, **options: Any) -> Self:
        """A copy whose `matrix` lies in another distribution."""
        return type(self)(self.matrix.redistribute(*arguments, **options), self.axis)

    def to_numpy(self) -> NDArray[Any]:
        """The whole vector, as a new array on every rank."""
        whole: NDArray[Any] = self.matrix.to_numpy()
        return whole.reshape(-1)

    def __getattr__(self, name: str) -> Any:
        # A name that NumPy has too, such as `resize`, would mean something else on the matrix.
        if name.startswith("_") or hasattr(np.ndarray, name) or not hasattr(self.matrix, name):
            raise AttributeError(f"a DistVector has no {name!r}; use its to_numpy() or its .matrix")
        return getattr(self.matrix, name)

    def _figure(self) -> Figure:
        return figure_of(self.matrix)

    def __repr__(self) -> str:
        return f"DistVector({len(self)}, the {('column', 'row')[self.axis]} of {self.matrix})"
