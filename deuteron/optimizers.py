"""Optimizers. Each is one entry-wise formula, so an update is one pass over memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from distmat import DistMatrix, entrywise_map
from dnnlib import fn
from operators.arguments import Declared


class Optimizer(Declared):
    """A rule `update(w, g, *state, *scalars)`, written with `fn`, for the new w and state."""

    update: ClassVar[Callable[..., Any]]

    learn_rate: float = 0.0

    @property
    def state_names(self) -> tuple[str, ...]:
        """What is kept for each weight. All of it starts at 0."""
        return ()

    def scalars(self, step: int) -> tuple[float, ...]:
        """The numbers that may change from one step to the next. Steps count from 1."""
        return (self.learn_rate,)

    def check_arguments(self) -> None:
        super().check_arguments()
        for name, value in self.argument_values().items():
            if isinstance(value, float) and not 0 <= value < math.inf:
                raise ValueError(f"{self.label}: {name} must be finite and ≥ 0, not {value}")


class NoOptimizer(Optimizer):
    """Keeps weights fixed. They get no gradient."""


class SGD(Optimizer):
    """v ← μ·v + g, then w ← w − η·v, or w − η·(μ·v + g) with `nesterov`.

    As in LBANN the rate defaults to 0, which computes gradients and moves nothing.
    """

    momentum: float = 0.0
    nesterov: bool = False

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def update(self, w: Any, g: Any, *rest: Any) -> Any:
        *state, rate = rest
        if not state:
            return w - rate * g
        v = _flushed(self.momentum * state[0] + g)
        return w - rate * (self.momentum * v + g if self.nesterov else v), v


class Adam(Optimizer):
    """LBANN's Adam, with decoupled weight decay λ. Entries whose gradient is not finite stay put.

    m ← β₁·m + (1 − β₁)·g;  v ← β₂·v + (1 − β₂)·g²;  w ← w − η·κ·m / (√v + ε) − η·λ·w

    κ = √(1 − β₂ᵗ) / (1 − β₁ᵗ) corrects the bias. Unlike in PyTorch, ε joins the uncorrected √v.
    """

    learn_rate: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    adamw_weight_decay: float = 0.0

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("moment1", "moment2")

    def scalars(self, step: int) -> tuple[float, ...]:
        correction = math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)
        return self.learn_rate * correction, self.learn_rate * self.adamw_weight_decay

    def update(self, w: Any, g: Any, m: Any, v: Any, rate: Any, decay: Any) -> Any:
        new_m = _flushed(self.beta1 * m + (1 - self.beta1) * g)
        new_v = _flushed(self.beta2 * v + (1 - self.beta2) * g * g)
        new_w = w - (rate * new_m / (fn.sqrt(new_v) + self.eps) + decay * w)
        finite = fn.isfinite(g)
        return fn.where(finite, new_w, w), fn.where(finite, new_m, m), fn.where(finite, new_v, v)

    def check_arguments(self) -> None:
        super().check_arguments()
        if max(self.beta1, self.beta2) >= 1:
            raise ValueError(f"Adam: beta1 and beta2 must be below 1, not {self.beta1, self.beta2}")


def _flushed(average: Any) -> Any:
    """An average of zeros decays into subnormal numbers, which many processors crawl through."""
    return fn.where(fn.abs(average) < 1e-37, 0.0, average)


class OptimizerState:
    """An optimizer at work on one weights matrix. Its state is distributed as that is."""

    def __init__(self, optimizer: Optimizer, values: DistMatrix) -> None:
        self.values, self.steps = values, 0
        self.matrices: dict[str, DistMatrix] = {}
        self.adopt(optimizer)

    def adopt(self, optimizer: Optimizer) -> None:
        """Go on with new hyperparameters, and with whatever state they have in common."""
        self.optimizer = copy.copy(optimizer)  # a schedule changes this copy's rate
        self.given, kept = optimizer.argument_values(), self.matrices
        self.matrices = {n: kept[n] if n in kept else self._zeros() for n in optimizer.state_names}
        self._scalars = [np.zeros(()) for _ in optimizer.scalars(1)]

    def advance(self) -> None:
        """Count a step, and put its scalars where the recorded update reads them."""
        self.steps += 1
        for buffer, value in zip(self._scalars, self.optimizer.scalars(self.steps), strict=True):
            buffer[()] = value

    def update(self, gradient: DistMatrix) -> None:
        state = self.matrices.values()
        operands = self.values, gradient, *state, *self._scalars
        entrywise_map(self.optimizer.update, *operands, out=[self.values, *state])

    def _zeros(self) -> DistMatrix:
        matrix = self.values.like()
        entrywise_map(lambda: 0, out=matrix)
        return matrix
