"""Learning-rate schedules. Each weights object has a rate of its own, and keeps it apart."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from deuteron.callbacks.callback import Callback
from deuteron.callbacks.steering import has_stalled
from deuteron.optimizers import OptimizerState
from operators.arguments import Ints, Names, checked_count

if TYPE_CHECKING:
    from deuteron.trainer import Run


class _Schedule(Callback):
    """Acts on the optimizers of the named `weights`, or of all."""

    steers_training = True

    weights: Names = ()

    def setup(self, run: Run) -> None:
        self._states(run)

    def on_epoch_end(self, run: Run) -> None:
        before = [state.optimizer.learn_rate for state in self._states(run)]
        self._adjust(run)
        for state, rate in zip(self._states(run), before, strict=True):
            if state.optimizer.learn_rate != rate and run.is_root:
                new = state.optimizer.learn_rate
                print(f"Model 0: changing global learning rate to {new:g} at epoch {run.epoch}")
                break

    def _adjust(self, run: Run) -> None:
        raise NotImplementedError

    def _states(self, run: Run) -> list[OptimizerState]:
        states = map(run.session.optimizers.get, run.network.find_weights(self.weights))
        return [state for state in states if state is not None]

    def _multiply(self, run: Run, factor: float) -> None:
        for state in self._states(run):
            state.set_rate(factor * state.optimizer.learn_rate, factor)

    def _blend(self, run: Run, share_of_first: float, target: float) -> None:
        for state in self._states(run):
            state.set_rate(target + share_of_first * (state.first_rate - target))


class CallbackStepLearningRate(_Schedule):
    """η ← `amt`·η, every `step` epochs."""

    step: int
    amt: float

    def _adjust(self, run: Run) -> None:
        if run.epoch % max(self.step, 1) == 0:
            self._multiply(run, self.amt)


class CallbackSetLearningRate(_Schedule):
    """η ← `val`, after `step` epochs."""

    step: int
    val: float = 0.0

    def _adjust(self, run: Run) -> None:
        if run.epoch == self.step:
            self._blend(run, 0, self.val)


class CallbackDropFixedLearningRate(_Schedule):
    """η ← `amt`·η, after each of the epoch counts in `drop_epoch`."""

    drop_epoch: Ints = ()
    amt: float

    def _adjust(self, run: Run) -> None:
        if run.epoch in self.drop_epoch:
            self._multiply(run, self.amt)


class CallbackAdaptiveLearningRate(_Schedule):
    """η ← `amt`·η, after `patience` + 1 epochs without a lower training objective."""

    patience: int = 0
    amt: float

    def _adjust(self, run: Run) -> None:
        if has_stalled(run.memory(self), run.means["objective"], self.patience):
            self._multiply(run, self.amt)


class CallbackLinearGrowthLearningRate(_Schedule):
    """After `delay` epochs, η goes in a line from its first value to `target` in `num_epochs`."""

    target: float
    num_epochs: int
    delay: int = 0

    def _adjust(self, run: Run) -> None:
        if 0 < run.epoch - self.delay <= self.num_epochs:
            self._blend(run, 1 - (run.epoch - self.delay) / self.num_epochs, self.target)


class _EveryStep(_Schedule):
    def on_batch_begin(self, run: Run) -> None:
        self._adjust(run)


class CallbackPolyLearningRate(_EveryStep):
    """η = `end_lr` + (η₀ − `end_lr`)·(1 − s/M)^`power` after s steps, and `end_lr` beyond M.

    M is `max_iter`, or else the steps of `num_epochs`.
    """

    power: float
    num_epochs: int = 0
    max_iter: int = 0
    end_lr: float = 0.0

    def check_arguments(self) -> None:
        super().check_arguments()
        checked_count(f"{self.label}: max_iter or num_epochs", self.max_iter or self.num_epochs, 1)

    def _adjust(self, run: Run) -> None:
        done = min(run.step / (self.max_iter or self.num_epochs * run.num_batches), 1)
        self._blend(run, (1 - done) ** self.power, self.end_lr)


class CallbackCosineDecayLearningRate(_EveryStep):
    """η rises in a line to `lr_max` over `warmup_steps`, then falls as a cosine to `lr_min`."""

    lr_max: float
    lr_min: float = 0.0
    decay_steps: int = 0
    initial_warmup_learning_rate: float = 0.0
    warmup_steps: int = 0

    def _adjust(self, run: Run) -> None:
        start, since = self.initial_warmup_learning_rate, run.step - self.warmup_steps
        if since < 0:
            rate = start + (self.lr_max - start) * run.step / self.warmup_steps
        else:
            turn = math.pi * (since / self.decay_steps if since < self.decay_steps else 1)
            rate = self.lr_min + (self.lr_max - self.lr_min) * (1 + math.cos(turn)) / 2
        self._blend(run, 0, rate)
