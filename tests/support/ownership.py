"""Who holds which entries, by Elemental's formulas and with none of distmat's arithmetic."""

import math

import numpy as np


def stride(dist, r, c):
    sizes = {"MC": r, "MR": c, "VC": r * c, "VR": r * c, "MD": math.lcm(r, c)}
    return sizes.get(dist.name, 1)


def num_roots(pair, r, c):
    names = {dist.name for dist in pair}
    return math.gcd(r, c) if "MD" in names else r * c if "CIRC" in names else 1


def holds(dist, index, align, root, r, c, row, col):
    k = (index + align) % stride(dist, r, c)
    return {
        "MC": k == row,
        "MR": k == col,
        "VC": k == row + r * col,
        "VR": k == col + c * row,
        "MD": (k % r, (root + k) % c) == (row, col),
        "STAR": True,
        "CIRC": root == row + r * col,
    }[dist.name]


def shard(array, pair, align, root, grid):
    """The local matrix that this rank must have."""
    r, c = grid.height, grid.width
    column_major = grid.order == "column"
    row, col = (grid.rank % r, grid.rank // r) if column_major else divmod(grid.rank, c)
    place = root, r, c, row, col
    if not all(any(holds(d, i, 0, *place) for i in range(r * c)) for d in pair):
        return array[:0, :0]
    rows, cols = (
        [i for i in range(extent) if holds(dist, i, offset, *place)]
        for dist, offset, extent in zip(pair, align, array.shape, strict=True)
    )
    return array[np.ix_(rows, cols)]


def random_placement(rng, pair, grid):
    """Alignments and a root that are valid for `pair`."""
    r, c = grid.height, grid.width
    align = tuple(int(rng.integers(stride(dist, r, c))) for dist in pair)
    return {"align": align, "root": int(rng.integers(num_roots(pair, r, c)))}


def assert_holds(matrix, array):
    expected = shard(
        array, matrix.dist, (matrix.col_align, matrix.row_align), matrix.root, matrix.grid
    )
    assert matrix.shape == array.shape
    assert matrix.local.shape == expected.shape, matrix
    assert np.array_equal(matrix.local, expected), matrix
