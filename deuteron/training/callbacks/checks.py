"""Callbacks that check a run's numbers. A failure is the same on every rank."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deuteron.data.split import MODE_NAMES, PassKey
from deuteron.engine.step import Hooks, StepKind
from deuteron.engine.sweep import Sweep
from deuteron.engine.tally import means_of
from deuteron.runtime.setup import new_session
from deuteron.training.trainer import Callback, ModalCallback, Run
from distmat import DistArray
from distmat.comm.alarm import require_none
from dnnlib import fn
from layers import Weights
from operators.declared.arguments import unknown

# A step relative to the weight, and how far to shift all weights first. A right derivative can
# fail at a kink, such as a ReLU's at 0, but then not a little way off.
_ATTEMPTS = ((1e-5, 0.0), (1e-6, 1e-3), (1e-6, 1e-2))


class Check(ModalCallback):
    """The base of checks. A failure is a warning, or with `error_on_failure` an error."""

    error_on_failure: bool = False

    def _fail(self, complaint: str) -> None:
        if self.error_on_failure:
            raise RuntimeError(complaint)
        warnings.warn(complaint, RuntimeWarning, stacklevel=2)


class CallbackCheckMetric(Check):
    """Checks that a metric's mean lies within the bounds, after each epoch, validation and test."""

    metric: str
    lower_bound: float = 0.0
    upper_bound: float = 0.0

    def setup(self, run: Run) -> None:
        if self.metric not in (names := [metric.name for metric in run.model.metrics]):
            raise ValueError(f"{self.label}: {unknown('metric', self.metric, names)}")

    def on_epoch_end(self, run: Run) -> None:
        if (value := run.means.get(self.metric)) is None:
            raise ValueError(f"{self.label}: evaluate computes no metrics; use run with test data")
        if self.acts_in(run) and not self.lower_bound <= value <= self.upper_bound:
            self._fail(
                f'in {MODE_NAMES[run.mode]}, the metric "{self.metric}" is {value!r}, outside '
                f"[{self.lower_bound!r}, {self.upper_bound!r}]"
            )

    on_validation_end = on_test_end = on_epoch_end


class CallbackCheckNaN(Callback):
    """Raises at the first NaN or infinity in weights, activations, error signals or gradients.

    That is before the step updates any weights. It keeps all those alive, so it takes more memory.
    """

    takes_shares = True

    def on_forward_prop_end(self, sweep: Sweep) -> None:
        weights = {w.label: [w.values] for w in sweep.network.weights}
        outputs = {f"the output of {layer.label}": ys for layer, ys in sweep.outputs.items()}
        self._check(sweep, weights | outputs)

    def on_backward_prop_end(self, sweep: Sweep) -> None:
        signals = {f"the error signal of {x.label}": dxs for x, dxs in sweep.error_signals.items()}
        gradients = {f"the gradient of {w.label}": [g] for w, g in sweep.gradients.items()}
        self._check(sweep, signals | gradients)

    def _check(self, sweep: Sweep, matrices: Mapping[str, Sequence[DistArray]]) -> None:
        faults = [
            (f"there is a NaN or an infinity in {what}", lambda x: ~fn.isfinite(x), matrix.local)
            for what, several in matrices.items()
            for matrix in several
        ]
        require_none(sweep.network.grid.comm, faults, FloatingPointError)


class CallbackCheckGradients(Check):
    """After training, validation and test, checks every entry of every gradient on one mini-batch.

    The estimate is (8·(f₊₁ − f₋₁) − (f₊₂ − f₋₂)) / 12h, for the objective fₖ at w + k·h. It and
    backprop run on a float64 copy of the model, since float32's rounding would hide most mistakes.
    """

    step_size: float = 0.0
    verbose: bool = False

    def on_train_end(self, run: Run) -> None:
        if not self.acts_in(run) or run.mode not in run.splits:
            return
        probe = _Probe(run)
        suspects = [(w, place) for w in probe.trained for place in np.ndindex(w.shape.matrix)]
        count, reports = len(suspects), dict[Any, str]()
        for step, shift in _ATTEMPTS:
            gradients = probe.move(shift)
            verdicts = {s: self._compare(probe, *s, gradients, step) for s in suspects}
            reports |= {suspect: report for suspect, (_, report) in verdicts.items()}
            suspects = [s for s in suspects if not verdicts[s][0]]
            if not suspects or not all(np.isfinite(g).all() for g in gradients.values()):
                break
        if run.is_root:
            shown = reports.values() if self.verbose else [reports[s] for s in suspects[:20]]
            print(*shown, f"Gradient check: {count - len(suspects)} of {count} agree", sep="\n")
        if suspects:
            self._fail(
                f"in {MODE_NAMES[run.mode]}, {len(suspects)} of {count} gradients are wrong, "
                f"such as that of {reports[suspects[0]]}"
            )

    on_validation_end = on_test_end = on_train_end

    def _compare(
        self,
        probe: _Probe,
        weights: Weights,
        place: tuple[int, ...],
        gradients: dict[Weights, NDArray[Any]],
        step: float,
    ) -> tuple[bool, str]:
        value, found = probe.values[weights][place], gradients[weights][place]
        h = self.step_size if self.step_size > 0 else step * max(abs(value), 1)
        f = {k: probe.objective_with(weights, place, value + k * h) for k in (-2, -1, 1, 2)}
        near, far = (f[1] - f[-1]) / (2 * h), (f[2] - f[-2]) / (4 * h)
        estimate, rounding = (4 * near - far) / 3, 1e-14 * (abs(f[1]) + 0.01 * probe.scale) / h
        truncation = abs(near - far) if self.step_size > 0 else 0
        agrees = abs(estimate - found) <= 1e-4 * abs(estimate) + rounding + truncation
        return agrees, f"{weights.label} at {place}: {found:.9g}; by differences {estimate:.9g}"


class _Probe:
    """A float64 copy of the model, with the first mini-batch of the run's mode."""

    def __init__(self, run: Run) -> None:
        old, split = run.model.current_session(), run.splits[run.mode]
        size = min(run.trainer.mini_batch_size, len(split))
        settings = old.settings._replace(batch_size=size, dtype="float64")
        self._session = new_session(run.model, settings, old.state.snapshot(), one_dtype=True)
        self._session.set_hooks(Hooks())
        self._session.machinery.guards_tests = False
        self._batch = split.batch(0, size, PassKey(old.seed, run.epoch, "test"))
        self._kind = StepKind("evaluate", size, training=run.mode == "train")
        self.scale = sum(abs(term.scale) for term in old.network.terms)  # even if they cancel
        self._aim = self._session.machinery.aims.whole
        own = self._session.network.weights
        self.trained = [w for w in own if w.trainable and w in self._aim.allowed]
        self._original = {weights: weights.values.gather() for weights in self.trained}

    def move(self, shift: float) -> dict[Weights, NDArray[Any]]:
        """Go to a point near the model's weights, and return the gradients there."""
        rng = np.random.default_rng(0)
        self.values = {
            w: v + rng.uniform(-shift, shift, v.shape) for w, v in self._original.items()
        }
        with self._session.changing_weights():
            for weights, values in self.values.items():
                weights.share.assign(values)
        results = self._session.run(self._kind._replace(purpose="gradients"), self._batch)
        return {weights: gradient.gather() for weights, gradient in results.gradients.items()}

    def objective_with(self, weights: Weights, place: tuple[int, ...], value: float) -> float:
        self._set(weights, place, value)
        totals = self._session.run(self._kind, self._batch).totals
        self._set(weights, place, self.values[weights][place])
        readings = self._aim.tally.readings(totals, self._kind.batch_size)
        return means_of(readings)["objective"]

    def _set(self, weights: Weights, place: tuple[int, ...], value: float) -> None:
        (i, j), (rows, cols) = place, weights.share.indices
        with self._session.changing_weights([weights]):
            if i in rows and j in cols:
                weights.share.local[rows.index(i), cols.index(j)] = value
