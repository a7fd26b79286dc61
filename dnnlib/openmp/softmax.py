"""The softmax of one slice, and its gradient. `dnnlib.softmax` has the formulas."""

from __future__ import annotations

import math
from typing import Any

from numba import float32

from dnnlib.core.backend import Task
from dnnlib.core.memory import same_view
from dnnlib.core.placeholder import Array
from dnnlib.openmp import slices, vecmath
from dnnlib.openmp.scalar import (
    SHORT_SUM,
    accumulate,
    inline,
    is_single,
    larger,
    like,
    pasted,
    select,
)

_SAFE_SUMS = 1e-2, 1e36  # between these, exp has lost nothing that matters, even in float32


def prepare_forward(alpha: float, x: Array, beta: float, y: Array, alg: str) -> Task | None:
    unshifted = alg == "fast" and not same_view(x, y)  # a second try must still find x
    flags = unshifted, alg == "log", beta != 0
    return slices.task("softmax.forward", [x, y], [alpha, beta, *flags])


def prepare_backward(
    alpha: float, y: Array, dy: Array, beta: float, dx: Array, alg: str
) -> Task | None:
    return slices.task("softmax.backward", [y, dy, dx], [alpha, beta, alg == "log", beta != 0])


@inline
def _exp(x: Any, below_one: bool) -> Any:
    if not is_single(x):
        return math.exp(x)
    return vecmath.exp_below_one(float32(x)) if below_one else vecmath.exp(float32(x))


@pasted
def _sum_of_exps(n: int, x: Any, m: Any, below_one: bool, y: Any, keep: bool) -> Any:
    total = 0.0
    for start in range(0, n, SHORT_SUM):
        part = like(m, 0)
        for k in range(start, min(n, start + SHORT_SUM)):
            e = _exp(x[k] - m, below_one)
            part = accumulate(part, e)
            if keep:
                y[k] = e
        total += part
    return like(m, total)


@inline
def weighted_sum(n: int, weights: Any, x: Any, unweighted: bool) -> Any:
    total = 0.0
    for start in range(0, n, SHORT_SUM):
        part = like(x[0], 0)
        for k in range(start, min(n, start + SHORT_SUM)):
            part = accumulate(part, x[k] if unweighted else weights[k] * x[k])
        total += part
    return like(x[0], total)


@pasted
def forward(
    n: int, x: Any, y: Any, alpha: float, beta: float, unshifted: bool, log: bool, adds: bool
) -> None:
    keeps = not (log or adds)  # then y can hold the exponentials between the passes
    m = s = like(x[0], 0)
    if unshifted:
        s = _sum_of_exps(n, x, m, False, y, keeps)
    if not _SAFE_SUMS[0] < s < _SAFE_SUMS[1]:
        m = x[0]
        for k in range(n):
            m = larger(m, x[k])  # a NaN spoils the sum anyway
        m = select(m == -math.inf, like(m, 0), m)
        s = _sum_of_exps(n, x, m, True, y, keeps)
    s = select(s == 0, like(s, 1), s)
    a, b, log_s = like(s, alpha if log else alpha / s), like(s, beta), math.log(s) if log else s
    for k in range(n):
        new = a * (y[k] if keeps else (x[k] - m) - log_s if log else _exp(x[k] - m, not unshifted))
        y[k] = new + b * y[k] if adds else new


@pasted
def backward(
    n: int, y: Any, dy: Any, dx: Any, alpha: float, beta: float, log: bool, adds: bool
) -> None:
    total, a, b = weighted_sum(n, y, dy, log), like(y[0], alpha), like(y[0], beta)
    for k in range(n):
        new = a * (dy[k] - _exp(y[k], False) * total if log else y[k] * (dy[k] - total))
        dx[k] = new + b * dx[k] if adds else new
