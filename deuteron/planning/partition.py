"""Cutting a chain into stages of equal work."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def balanced(costs: Sequence[float], count: int) -> list[int]:
    """Give each link of a chain its stage, of `count`, so that the dearest stage is cheapest.

    With best[s][j] for the first j links in s stages, and cost(i, j) for those from i up to j::

        best[s][j] = min over i < j of max(best[s − 1][i], cost(i, j))

    >>> balanced([1, 1, 1, 1, 4], 2)
    [0, 0, 0, 0, 1]
    """
    sums = np.concatenate([[0.0], np.cumsum(costs)])
    places = np.arange(len(sums))
    spans = np.where(places[:, None] < places, sums - sums[:, None], np.inf)
    best, starts = spans[0], []
    for _ in range(count - 1):
        worst = np.maximum(best[:, None], spans)
        best = worst.min(axis=0)
        starts.append(worst.argmin(axis=0))
    stages, stop = [0] * len(costs), len(costs)
    for stage in range(count - 1, 0, -1):
        start = int(starts[stage - 1][stop])
        stages[start:stop], stop = [stage] * (stop - start), start
    return stages
