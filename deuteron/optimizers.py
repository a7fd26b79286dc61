"""Optimizers. Each is one entry-wise formula, so an update is one pass over memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from distmat import STAR, DistMatrix, entrywise_map, reduce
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

    def new_state(self, name: str, values: DistMatrix) -> DistMatrix:
        """An uninitialized matrix for one of `state_names`."""
        return values.like()

    def apply(self, values: DistMatrix, gradient: DistMatrix, *rest: Any) -> None:
        """The recorded step, given the state and the scalars. By default it is one `update`."""
        state = rest[: len(self.state_names)]
        entrywise_map(self.update, values, gradient, *rest, out=[values, *state])

    def check_arguments(self) -> None:
        super().check_arguments()
        for name, value in self.argument_values().items():
            if isinstance(value, float) and not 0 <= value < math.inf:
                raise ValueError(f"{self.label}: {name} must be finite and ≥ 0, not {value}")
            if (name in ("beta1", "beta2") and value >= 1) or (name == "decay_rate" and value > 1):
                raise ValueError(f"{self.label}: {name} must be below 1, not {value}")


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


class AdaGrad(Optimizer):
    """c ← c + g², then w ← w − η·g / (√c + ε)."""

    learn_rate: float = 1e-2
    eps: float = 1e-8

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("cache",)

    def update(self, w: Any, g: Any, cache: Any, rate: Any) -> Any:
        cache = self._accumulated(cache, g * g)
        return w - fn.where(g == 0, 0.0, rate * g / (fn.sqrt(cache) + self.eps)), cache

    def _accumulated(self, cache: Any, square: Any) -> Any:
        return cache + square


class RMSprop(AdaGrad):
    """AdaGrad that forgets: c ← ρ·c + (1 − ρ)·g², for ρ = `decay_rate`."""

    decay_rate: float = 0.99

    def __init__(
        self,
        learn_rate: float | None = None,
        decay_rate: float | None = None,
        eps: float | None = None,
    ) -> None:
        super().__init__(learn_rate=learn_rate, decay_rate=decay_rate, eps=eps)

    def _accumulated(self, cache: Any, square: Any) -> Any:
        return _flushed(self.decay_rate * cache + (1 - self.decay_rate) * square)


class HypergradientAdam(Optimizer):
    """Adam that also learns its rate, one for each weights object (Baydin et al., 2018).

    η ← η + `hyper_learning_rate`·⟨g, u⟩, with the u of the step before. Then m and v are Adam's
    moments of g + ε, u = κ·m / (√v + ε), and w ← w − η·u. The product ⟨g, u⟩ is an all-reduce.
    """

    learn_rate: ClassVar[Any] = property(  # type: ignore[misc]
        lambda self: self.init_learning_rate,
        lambda self, rate: setattr(self, "init_learning_rate", rate),
    )

    init_learning_rate: float = 1e-3
    hyper_learning_rate: float = 1e-7
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("moment1", "moment2", "direction", "rate_change")

    def new_state(self, name: str, values: DistMatrix) -> DistMatrix:
        if name == "rate_change":
            return DistMatrix(
                values.grid, (STAR, STAR), values.dtype, shape=(1, 1), backend=values.backend
            )
        return values.like()

    def scalars(self, step: int) -> tuple[float, ...]:
        return self.learn_rate, math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)

    def apply(self, values: DistMatrix, gradient: DistMatrix, *rest: Any) -> None:
        m, v, u, change, *scalars = rest
        along = reduce(lambda g, u: g * u, gradient, u, axis=None)
        entrywise_map(
            lambda c, d: c + self.hyper_learning_rate * d, change, along.local, out=change
        )
        operands = values, gradient, m, v, change.local, *scalars
        entrywise_map(self.update, *operands, out=[values, m, v, u])

    def update(self, w: Any, g: Any, m: Any, v: Any, change: Any, rate: Any, kappa: Any) -> Any:
        g = g + self.eps
        m, v = self.beta1 * m + (1 - self.beta1) * g, self.beta2 * v + (1 - self.beta2) * g * g
        u = kappa * m / (fn.sqrt(v) + self.eps)
        return w - (rate + change) * u, m, v, u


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
        self.first_rate = optimizer.learn_rate
        self.given, kept = optimizer.argument_values(), self.matrices
        self.matrices = {n: kept[n] if n in kept else self._zeros(n) for n in optimizer.state_names}
        self._scalars = [np.zeros(()) for _ in optimizer.scalars(1)]

    def set_rate(self, rate: float, learnt_share: float = 0.0) -> None:
        """For a schedule. Of what HypergradientAdam has added to its rate, this share stays."""
        self.optimizer.learn_rate = rate
        if (change := self.matrices.get("rate_change")) is not None:
            entrywise_map(lambda c: learnt_share * c, change, out=change)

    def prepare(self) -> None:
        """Put the next step's scalars where the recorded update reads them."""
        scalars = self.optimizer.scalars(self.steps + 1)
        for buffer, value in zip(self._scalars, scalars, strict=True):
            buffer[()] = value

    def update(self, gradient: DistMatrix) -> None:
        self.optimizer.apply(self.values, gradient, *self.matrices.values(), *self._scalars)

    def _zeros(self, name: str) -> DistMatrix:
        matrix = self.optimizer.new_state(name, self.values)
        entrywise_map(lambda: 0, out=matrix)
        return matrix
