"""Taking and adding entries at indices that are data. An index out of range takes no part.

`table` is (stacks, entries, width), `indices` is (stacks, count), and `picked` is (stacks, count,
width). Indices that are floats are rounded down.
"""

from __future__ import annotations

import math

import numpy as np

from dnnlib.placeholder import Array
from dnnlib.primitive import kernel


@kernel(writes="picked")
def gather(table: Array, indices: Array, picked: Array) -> None:
    """picked[s, i] = table[s, indices[s, i]], or 0."""
    stack, place, entry = _valid(indices, table.shape[1])
    picked[...] = 0
    picked[stack, place] = table[stack, entry]


@kernel(writes="table")
def scatter(picked: Array, indices: Array, table: Array) -> None:
    """The adjoint of `gather`: table[s, e] is the sum of the picked[s, i] with the index e."""
    stack, place, entry = _valid(indices, table.shape[1])
    table[...] = 0
    np.add.at(table, (stack, entry), picked[stack, place])


def as_column(x: Array) -> Array:
    """Each of x's samples as a table of width 1."""
    return x.reshape(x.shape[0], math.prod(x.shape[1:]), 1)


def _valid(indices: Array, count: int) -> tuple[Array, Array, Array]:
    stack, place = np.nonzero((indices >= 0) & (indices < count))
    return stack, place, indices[stack, place].astype(np.int64)
