"""Optimizers. Each is one entry-wise formula, so an update is one pass over memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from distmat import STAR, DistArray, DistMatrix, entrywise_map, reduce
from dnnlib import fn
from layers.naming import as_list
from operators.declared.arguments import Declared, unknown

_TINY = 1e-37  # just above float32's subnormal numbers


class WeightsGroup(Declared):
    """Some `weights` with a rate or a decay of their own, among an optimizer's `groups`.

    They are given as Weights objects, as layers, by the names of either, or by patterns for the
    names of weights. What the group leaves out stays as the optimizer has it. Where groups overlap,
    each setting is that of the last group that has it.

    >>> import deuteron as lbann
    >>> x = lbann.Input(data_field="samples", dims=2)
    >>> y = lbann.FullyConnected(x, num_neurons=1, has_bias=True, name="y")
    >>> biases = lbann.WeightsGroup("*bias*", learn_rate=0.002, weight_decay=0)
    >>> (model := lbann.Model(objective_function=y)).setup(1, {}, lbann.AdamW(groups=[biases]))
    >>> dict(model.learn_rates)
    {'y_linearity_weights': 0.001, 'y_bias_weights': 0.002}
    """

    weights: tuple[Any, ...]
    learn_rate: float | None = None
    weight_decay: float | None = None

    def check_arguments(self) -> None:
        super().check_arguments()
        _require_sizes(self)


class Optimizer(Declared):
    """An optimizer: `update(w, g, *state, *scalars)` computes the new w and state with `fn`.

    Every optimizer takes `groups`, a list of `WeightsGroup`.
    """

    update: ClassVar[Callable[..., Any]]

    learn_rate: float = 0.0

    if TYPE_CHECKING:  # at run time, an annotation would make it a positional argument
        groups: Sequence[WeightsGroup]
    groups = ()

    def __init__(
        self, *values: Any, groups: WeightsGroup | Iterable[WeightsGroup] = (), **named: Any
    ) -> None:
        super().__init__(*values, **named)
        self.groups = as_list([groups] if isinstance(groups, dict) else groups)
        self._check_groups()

    @property
    def state_names(self) -> tuple[str, ...]:
        """The names of the moments that are kept for each weight. All start at 0."""
        return ()

    def scalars(self, step: int, rate: float) -> tuple[float, ...]:
        """Return `update`'s scalars for a step, counted from 1, at the schedules' `rate`."""
        return (rate,)

    def apply(self, values: DistArray, gradient: DistArray, *rest: Any) -> None:
        """Update the weights, given their moments and the scalars: by default in one `update`."""
        state = rest[: len(self.state_names)]
        entrywise_map(self.update, values, gradient, *rest, out=[values, *state])

    @property
    def decay_argument(self) -> str | None:
        """The name of the argument that sets its weight decay, if it has one."""
        return next((name for name in self.arguments if name.endswith("weight_decay")), None)

    def for_groups(self, groups: Sequence[WeightsGroup]) -> Self:
        """Return the optimizer as it acts on weights that are in these of its groups."""
        own = copy.copy(self) if groups else self
        for group in groups:
            if group.learn_rate is not None:
                own.learn_rate = group.learn_rate
            if group.weight_decay is not None and self.decay_argument:
                setattr(own, self.decay_argument, group.weight_decay)
        return own

    def check_arguments(self) -> None:
        super().check_arguments()
        _require_sizes(self)
        for name, value in self.argument_values().items():
            if (name in ("beta1", "beta2") and value >= 1) or (name == "decay_rate" and value > 1):
                raise ValueError(f"{self.label}: {name} must be below 1, not {value}")
        self._check_groups()

    def _check_groups(self) -> None:
        for group in self.groups if isinstance(self.groups, list | tuple) else [None]:
            if not isinstance(group, WeightsGroup):
                raise TypeError(
                    f"{self.label}: groups must be a list of objects such as "
                    f'WeightsGroup("*bias*", weight_decay=0), not {self.groups!r}'
                )
            group.check_arguments()
            if group.weight_decay is not None and not self.decay_argument:
                raise ValueError(f"{self.label} has no weight decay for a group; use AdamW or SGD")

    def _accepted_names(self) -> list[str]:
        return [*self.arguments, "groups"]

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse a slip such as `optimizer.lr = 0.1`, which would change nothing."""
        if type(self).__module__ == __name__ and not hasattr(self, name):
            raise AttributeError(f"{self.label}: {unknown('argument', name, self.arguments)}")
        super().__setattr__(name, value)


class NoOptimizer(Optimizer):
    """The optimizer of weights that stay fixed. They get no gradient."""


class SGD(Optimizer):
    """Gradient descent: v ← μ·v + g, then w ← w − η·v, or w − η·(μ·v + g) with `nesterov`.

    As in LBANN the rate defaults to 0, which computes gradients and moves nothing. As in PyTorch,
    a `weight_decay` λ adds λ·w to the gradient.

    >>> import deuteron as lbann
    >>> w = lbann.WeightsLayer(dims=1, weights=lbann.Weights(lbann.ConstantInitializer(value=4)))
    >>> model = lbann.Model(objective_function=lbann.Square(w))
    >>> model.setup(1, optimizer=lbann.SGD(learn_rate=0.25))  # which halves w in each step
    >>> [model.train_step({}) for _ in range(3)]
    [16.0, 4.0, 1.0]
    """

    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def update(self, w: Any, g: Any, *rest: Any) -> Any:
        *state, rate = rest
        g = g + self.weight_decay * w if self.weight_decay else g
        if not state:
            return w - rate * g
        v = _flushed(self.momentum * state[0] + g)
        return w - rate * (self.momentum * v + g if self.nesterov else v), v


class Adam(Optimizer):
    """LBANN's Adam, with decoupled weight decay λ.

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

    def scalars(self, step: int, rate: float) -> tuple[float, ...]:
        correction = math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)
        return rate * correction, rate * self.adamw_weight_decay

    def update(self, w: Any, g: Any, m: Any, v: Any, rate: Any, decay: Any) -> Any:
        change, m, v = _adam_step(self, g, m, v, rate, self.eps)
        return w - (change + decay * w if self.adamw_weight_decay else change), m, v


class AdamW(Optimizer):
    """PyTorch's AdamW, with its defaults: Adam, and a `weight_decay` λ apart from the gradient.

    m and v are Adam's moments. With m̂ = m / (1 − β₁ᵗ) and v̂ = v / (1 − β₂ᵗ), a step is

    w ← w − η·m̂ / (√v̂ + ε) − η·λ·w
    """

    learn_rate: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 1e-2

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("moment1", "moment2")

    def scalars(self, step: int, rate: float) -> tuple[float, ...]:
        """Fold the corrections into η and ε, so that the loop is as short as Adam's."""
        root = math.sqrt(1 - self.beta2**step)
        return rate * root / (1 - self.beta1**step), rate * self.weight_decay, root * self.eps

    def update(self, w: Any, g: Any, m: Any, v: Any, rate: Any, decay: Any, eps: Any) -> Any:
        change, m, v = _adam_step(self, g, m, v, rate, eps)
        return w - (change + decay * w), m, v


class AdaGrad(Optimizer):
    """Gradient descent with a rate for each entry: c ← c + g², then w ← w − η·g / (√c + ε)."""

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
        *,
        groups: WeightsGroup | Iterable[WeightsGroup] = (),
    ) -> None:
        super().__init__(learn_rate=learn_rate, decay_rate=decay_rate, eps=eps, groups=groups)

    def _accumulated(self, cache: Any, square: Any) -> Any:
        return _flushed(self.decay_rate * cache + (1 - self.decay_rate) * square)


class HypergradientAdam(Optimizer):
    """Adam that also learns its rate, one for each weights object (Baydin et al., 2018).

    η ← η + `hyper_learning_rate`·⟨g, u⟩, with the u of the step before. Then m and v are Adam's
    moments of g + ε, u = κ·m / (√v + ε), and w ← w − η·u. The product ⟨g, u⟩ is an all-reduce.
    A schedule's factor applies to all of η.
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

    def scalars(self, step: int, rate: float) -> tuple[float, ...]:
        factor = rate / self.learn_rate if self.learn_rate else 1.0
        return rate, factor, math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)

    def apply(self, values: DistArray, gradient: DistArray, *rest: Any) -> None:
        m, v, u, change, *scalars = rest
        along = reduce(lambda g, u: g * u, gradient, u, axis=None)
        entrywise_map(
            lambda c, d: c + self.hyper_learning_rate * d, change, along.local, out=change
        )
        operands = values, gradient, m, v, change.local, *scalars
        entrywise_map(self.update, *operands, out=[values, m, v, u])

    def update(self, w: Any, g: Any, m: Any, v: Any, change: Any, *scalars: Any) -> Any:
        rate, factor, kappa = scalars
        g = g + self.eps
        m, v = self.beta1 * m + (1 - self.beta1) * g, self.beta2 * v + (1 - self.beta2) * g * g
        u = kappa * m / (fn.sqrt(v) + self.eps)
        return w - (rate + factor * change) * u, m, v, u


def new_moment(name: str, values: DistArray) -> DistArray:
    """Make zeros for one of an optimizer's `state_names`: like the weights, but for a rate."""
    one: dict[str, Any] = {"shape": (1, 1), "backend": values.backend}
    is_rate = name == "rate_change"
    moment = (
        DistMatrix(values.grid, (STAR, STAR), values.dtype, **one) if is_rate else values.like()
    )
    entrywise_map(lambda: 0, out=moment)
    return moment


def _require_sizes(part: Declared) -> None:
    for name, value in part.argument_values().items():
        if isinstance(value, float) and not 0 <= value < math.inf:
            raise ValueError(f"{part.label}: {name} must be finite and ≥ 0, not {value}")


def _adam_step(adam: Adam | AdamW, g: Any, m: Any, v: Any, rate: Any, eps: Any) -> Any:
    """Return rate·m / (√v + eps) for the new moments, and then those."""
    m = _flushed(adam.beta1 * m + (1 - adam.beta1) * g)
    v = adam.beta2 * v + (1 - adam.beta2) * g * g
    change = rate * m / (fn.sqrt(v) + eps)
    # The loop is bound by the length of this chain, so it has no step that would do nothing.
    return change if adam.eps >= _TINY else fn.where(m == 0, 0.0, change), m, _flushed(v)


def _flushed(average: Any) -> Any:
    """Round tiny averages to 0, since many processors crawl through subnormal numbers."""
    return fn.where(fn.abs(average) < _TINY, 0.0, average)
