"""Minimizing a sum of tables, by dynamic programming over a graph (variable elimination).

Each table gives a cost for every combination of a few variables. To eliminate a variable, add up
the tables that have it, and keep its best value for each combination of the others. That leaves a
smaller problem of the same kind. On a chain it is Viterbi's algorithm. It is exact, and its work
grows only with the width of the graph, which is small for networks (Jia, Lin, Qi and Aiken, 2018).
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Table: TypeAlias = tuple[tuple[int, ...], NDArray[Any]]
"""Distinct variables, and an array with an axis for each."""

_LARGEST = 2**16  # entries of a table. Beyond that, a variable is fixed at what suits it best alone


def cheapest(sizes: Mapping[int, int], tables: Iterable[Table]) -> dict[int, int]:
    """Give each variable a value below its size, so that the sum of the tables is least.

    >>> agree = (0, 1), 5 * (1 - np.eye(2))
    >>> cheapest({0: 2, 1: 2}, [((0,), np.array([0, 1])), ((1,), np.array([3, 0])), agree])
    {0: 1, 1: 1}
    """
    holding: dict[int, dict[int, Table]] = {variable: {} for variable in sizes}

    def add(scope: Iterable[int], costs: NDArray[Any]) -> None:
        table = tuple(v for v in scope if sizes[v] > 1), costs.squeeze()
        for variable in table[0]:
            holding[variable][id(table)] = table

    def scope_with(variable: int) -> list[int]:
        return sorted({variable, *(v for scope, _ in holding[variable].values() for v in scope)})

    def size(variable: int) -> int:
        return math.prod(map(sizes.__getitem__, scope_with(variable)))

    for table in tables:
        add(*table)
    queue, eliminated = sorted((size(variable), variable) for variable in sizes), []
    while queue:
        known, variable = heapq.heappop(queue)
        if variable not in holding or known != size(variable):
            continue
        scope, own = scope_with(variable), holding.pop(variable)
        for other in (others := [v for v in scope if v != variable]):
            holding[other] = {key: t for key, t in holding[other].items() if key not in own}
        if known <= _LARGEST:
            total = sum(
                (spread(t, scope) for t in own.values()), np.zeros([sizes[v] for v in scope])
            )
            add(others, total.min(axis=scope.index(variable)))
            eliminated.append((variable, others, total.argmin(axis=scope.index(variable))))
        else:
            firsts = [np.moveaxis(costs, s.index(variable), 0) for s, costs in own.values()]
            best = np.argmin(sum(x.reshape(len(x), -1).mean(axis=1) for x in firsts))
            for (its, _), costs in zip(own.values(), firsts, strict=True):
                add((v for v in its if v != variable), costs[best])
            eliminated.append((variable, [], best))
        for other in others:
            heapq.heappush(queue, (size(other), other))
    values: dict[int, int] = {}
    for variable, others, best in reversed(eliminated):
        values[variable] = int(best[tuple(values[other] for other in others)])
    return dict(sorted(values.items()))


def spread(table: Table, scope: list[int]) -> NDArray[Any]:
    """View a table with an axis for each variable of a sorted scope, to broadcast along others."""
    variables, costs = table
    extents = dict(zip(variables, costs.shape, strict=True))
    return costs.transpose(np.argsort(variables)).reshape([extents.get(v, 1) for v in scope])
