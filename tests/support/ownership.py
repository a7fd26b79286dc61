"""Who holds which entries, by Elemental's formulas and with none of distmat's arithmetic."""

import math

import numpy as np

from distmat import PAIRS, DistMatrix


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


def placed(rng, array, grid, pair=None):
    """`array` as a matrix with random alignments and root, by default in a random pair."""
    pair = pair or PAIRS[rng.integers(len(PAIRS))]
    return DistMatrix.from_numpy(array, grid, pair, **random_placement(rng, pair, grid))


def placed_view(rng, array, grid, pair):
    """The same as a strided view, and the larger matrix around it, which is otherwise all -1."""
    (top, left), (m, n) = rng.integers(1, 4, size=2), array.shape
    padded = np.pad(array, [(top, 2), (left, 1)], constant_values=-1)
    parent = placed(rng, padded, grid, pair)
    return parent.view(slice(top, top + m), slice(left, left + n)), parent


def numbered(m, n, dtype=np.float64):
    return np.arange(1, m * n + 1).reshape(m, n).astype(dtype)
