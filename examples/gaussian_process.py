"""Gaussian-process regression that completes the lower half of a handwritten digit.

deuteron run -n 2 examples/gaussian_process.py

The kernel matrix has a row and a column for each training image, and no rank holds all of it.
"""

import numpy as np

from deuteron.data.digits import all_digits
from distmat import DistMatrix, Grid, linalg

VARIANCE, NOISE = 0.08, 0.03


def kernel(grid, x, y, length):
    """K[i, j] = VARIANCE · exp(−‖xᵢ − yⱼ‖² / 2·length²), for the rows of two NumPy arrays."""

    def entries(i, j):
        own_x, own_y = x[i.ravel()], y[j.ravel()]
        squares = (own_x**2).sum(1)[:, None] + (own_y**2).sum(1) - 2 * own_x @ own_y.T
        return VARIANCE * np.exp(-squares / (2 * length**2))

    linalg.index_dependent_fill(k := DistMatrix(grid, shape=(len(x), len(y))), entries)
    return k


def fit(grid, x, y, length):
    """Return the log marginal likelihood, the Cholesky factor L of K + NOISE·I, and L⁻¹·y."""
    linalg.shift_diagonal(factor := kernel(grid, x, x, length), NOISE)
    linalg.cholesky("lower", factor)
    whitened = DistMatrix.from_numpy(y, grid)
    linalg.trsm("left", "lower", "normal", "non_unit", 1, factor, whitened)
    volume = y.shape[1] * np.log(np.diag(factor)).sum() + y.size * np.log(2 * np.pi) / 2
    return -(np.linalg.norm(whitened) ** 2) / 2 - volume, factor, whitened


def main():
    grid, pixels = Grid(), all_digits().samples.reshape(-1, 64) / 16
    say = print if grid.rank == 0 else lambda text: None
    is_test = np.arange(len(pixels)) % 5 == 0
    pixels -= pixels[~is_test].mean(axis=0)
    (x, y), (new_x, new_y) = (np.hsplit(pixels[rows], 2) for rows in (~is_test, is_test))

    likelihoods = {length: fit(grid, x, y, length)[0] for length in (0.75, 1.5, 3.0)}
    for length, likelihood in likelihoods.items():
        say(f"Length {length}: log marginal likelihood {likelihood:.0f}")
    _, factor, whitened = fit(grid, x, y, length := max(likelihoods, key=likelihoods.get))

    v = kernel(grid, x, new_x, length)
    linalg.trsm("left", "lower", "normal", "non_unit", 1, factor, v)
    errors = v.T @ whitened - new_y
    deviations = np.sqrt(VARIANCE + NOISE - (v * v).sum(axis=0))
    say(f"Test error {np.sqrt((errors**2).mean()):.3f}, against {new_y.std():.3f} for the mean")
    say(f"{(abs(errors) < 2 * deviations[:, None]).mean():.0%} of the pixels are within 2σ")


if __name__ == "__main__":
    main()
