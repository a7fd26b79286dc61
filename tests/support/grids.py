"""Running a function on every rank of a simulated grid."""

from distmat import Grid, simulate

SHAPES = [(1, 1), (1, 2), (2, 1), (1, 3), (2, 2), (2, 3)]


def shape_id(shape):
    return f"{shape[0]}x{shape[1]}"


def on_grid(shape, work, order="column"):
    """Each rank's `work(grid)`."""
    return simulate(shape[0] * shape[1], lambda comm: work(Grid(comm, shape[0], order)))
