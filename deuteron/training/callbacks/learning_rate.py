"""Learning-rate schedules. They act in `run` and in `train_step`, and keep no rate of their own."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal

from deuteron.runtime.rates import Moment, Schedule
from deuteron.training.trainer import Callback
from operators.declared.arguments import Ints


class _Checked(Schedule, Callback):
    def check_arguments(self) -> None:
        super().check_arguments()
        for name, value in self.argument_values().items():
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise ValueError(f"{self.label}: {name} must be finite and ≥ 0, not {value}")


class CallbackStepLearningRate(_Checked):
    """Multiplies the rate by `amt`, every `step` epochs."""

    step: int
    amt: float

    def after_epoch(self, epoch: int, rate: float, first_rate: float) -> float:
        return rate if epoch % max(self.step, 1) else self.amt * rate


class CallbackSetLearningRate(_Checked):
    """Sets the rate to `val`, after `step` epochs."""

    step: int
    val: float = 0.0

    def after_epoch(self, epoch: int, rate: float, first_rate: float) -> float:
        return self.val if epoch == self.step else rate


class CallbackDropFixedLearningRate(_Checked):
    """Multiplies the rate by `amt`, after each of the epoch counts in `drop_epoch`."""

    drop_epoch: Ints = ()
    amt: float

    def after_epoch(self, epoch: int, rate: float, first_rate: float) -> float:
        return self.amt * rate if epoch in self.drop_epoch else rate


class CallbackAdaptiveLearningRate(_Checked):
    """Multiplies the rate by `amt`, after `patience` + 1 epochs without a lower training loss."""

    patience: int = 0
    amt: float

    def end_epoch(self, memory: dict[str, float], objective: float) -> None:
        is_lowest = objective < memory.get("lowest", math.inf)
        memory["waited"] = 0 if is_lowest else memory.get("waited", 0) + 1
        if has_stalled := memory["waited"] > self.patience:
            memory["factor"] = self.amt * memory.get("factor", 1.0)
        if is_lowest or has_stalled:
            memory.update(lowest=objective, waited=0)


class CallbackLinearGrowthLearningRate(_Checked):
    """After `delay` epochs, takes the optimizer's rate in a line to `target` in `num_epochs`."""

    target: float
    num_epochs: int
    delay: int = 0

    def after_epoch(self, epoch: int, rate: float, first_rate: float) -> float:
        if not 0 < epoch - self.delay <= self.num_epochs:
            return rate
        left = 1 - (epoch - self.delay) / self.num_epochs
        return self.target + left * (first_rate - self.target)


class CallbackPolyLearningRate(_Checked):
    """Decays the optimizer's rate η₀ as `end_lr` + (η₀ − `end_lr`)·(1 − t)^`power`.

    t goes from 0 to 1 in `max_iter` steps, or else in `num_epochs`, or else over the whole run.
    """

    acts_within_epochs = True

    power: float
    num_epochs: int = 0
    max_iter: int = 0
    end_lr: float = 0.0

    @property
    def counts_epochs(self) -> bool:
        return not self.max_iter

    @property
    def spans_the_run(self) -> bool:
        return not (self.max_iter or self.num_epochs)

    def at(self, moment: Moment, first_rate: float) -> float:
        if self.max_iter:
            done = _share(moment.steps, self.max_iter)
        else:
            done = _share(moment.epochs + moment.fraction, self.num_epochs or moment.last_epoch)
        return float(self.end_lr + (1 - done) ** self.power * (first_rate - self.end_lr))


class CallbackCosineDecayLearningRate(_Checked):
    """Raises the rate in a line to `lr_max` over `warmup_steps`, then lowers it to `lr_min`.

    The fall is half a cosine, over `decay_steps` or else the rest of the run. By default `lr_max`
    is the optimizer's rate.
    """

    acts_within_epochs = True

    lr_max: float | None = None
    lr_min: float = 0.0
    decay_steps: int = 0
    initial_warmup_learning_rate: float = 0.0
    warmup_steps: int = 0

    @property
    def spans_the_run(self) -> bool:
        return not self.decay_steps

    counts_epochs = spans_the_run

    def at(self, moment: Moment, first_rate: float) -> float:
        peak = first_rate if self.lr_max is None else self.lr_max
        if moment.steps < self.warmup_steps:
            start = self.initial_warmup_learning_rate
            return start + (peak - start) * moment.steps / self.warmup_steps
        if self.decay_steps:
            done = _share(moment.steps - self.warmup_steps, self.decay_steps)
        else:  # in epochs, which a new mini-batch size leaves as they are
            now = moment.epochs + moment.fraction
            warm = now * self.warmup_steps / max(moment.steps, 1)
            done = _share(now - warm, moment.last_epoch - warm)
        return self.lr_min + (peak - self.lr_min) * (1 + math.cos(math.pi * done)) / 2


class CallbackLambdaLearningRate(_Checked):
    """Multiplies the optimizer's rate by `function(t)`, as PyTorch's LambdaLR does.

    `by` says what t is: the number of steps done, the number of epochs done, or the "progress" of
    the run, from 0 towards 1. The factor must depend on t alone. A file cannot hold a function, so
    a model that is loaded needs it again before it trains.

    >>> import deuteron as lbann
    >>> w = lbann.WeightsLayer(dims=1, weights=lbann.Weights(name="w"))
    >>> warm_up = lbann.CallbackLambdaLearningRate(lambda step: min(1, (step + 1) / 4))
    >>> (model := lbann.Model(objective_function=w, callbacks=warm_up)).setup(1, {}, lbann.SGD(1.0))
    >>> model.learn_rates["w"]
    0.25
    """

    acts_within_epochs = True

    by: Literal["step", "epoch", "progress"] = "step"

    def __init__(
        self, function: Callable[[Any], float] | None = None, by: str | None = None, **named: Any
    ) -> None:
        super().__init__(by=by, **named)
        if function is not None and not callable(function):
            raise TypeError(f"{self.label} takes a function that gives a factor, not {function!r}")
        self.function = function

    @property
    def counts_epochs(self) -> bool:
        return self.by != "step"

    @property
    def spans_the_run(self) -> bool:
        return self.by == "progress"

    def at(self, moment: Moment, first_rate: float) -> float:
        if self.function is None:
            raise ValueError(
                f"{self.label} has no function, since a file cannot hold one; set that callback's "
                "`function` in model.callbacks, or remove it from there"
            )
        progress = _share(moment.epochs + moment.fraction, moment.last_epoch)
        t = {"step": moment.steps, "epoch": moment.epochs, "progress": progress}[self.by]
        factor: Any = self.function(t)
        factor = factor.item() if getattr(factor, "ndim", None) == 0 else factor
        if not isinstance(factor, Real) or not 0 <= float(factor) < math.inf:
            raise ValueError(
                f"{self.label}: the function must give a finite factor ≥ 0, but gives {factor!r} "
                f"for the {self.by} {t}"
            )
        return first_rate * float(factor)

    def _accepted_names(self) -> list[str]:
        return ["function", *self.arguments]


def _share(done: float, whole: float) -> float:
    return done / whole if done < whole else 1.0
