"""Principal components of handwritten digits, whose rows are dealt out to the ranks.

deuteron run -n 2 examples/pca.py

The data never moves. Only matrices of 64 columns and as many rows pass between the ranks.
"""

import numpy as np

from deuteron.data.digits import all_digits
from distmat import STAR, VC, DistMatrix, Grid


def main():
    grid = Grid()
    say = print if grid.rank == 0 else lambda text: None
    x = DistMatrix.from_numpy(all_digits().samples.reshape(-1, 64) / 16, grid, (VC, STAR))
    x -= x.mean(axis=0)
    _, s, components = np.linalg.svd(x, full_matrices=False)
    for count in (2, 10, 30):
        scores = x @ components[:count].T
        error = np.linalg.norm(scores @ components[:count] - x) / np.linalg.norm(x)
        share = (s[:count] ** 2).sum() / (s**2).sum()
        say(f"{count} components explain {share:.1%} of the variance, with an error of {error:.3f}")


if __name__ == "__main__":
    main()
