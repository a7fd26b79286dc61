"""The sums of a step that go between ranks in its one all-reduce, and what is read from them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import dnnlib
import layers
import operators
from deuteron.engine.network import Objective
from deuteron.engine.state import Readings
from deuteron.objective import TOTAL, LayerTerm, Metric, reported_layers
from distmat import DistMatrix
from dnnlib.core.placeholder import Array
from dnnlib.kernels.maps import add_sum
from layers import Layer, OperatorLayer, SoftmaxCrossEntropy

_ADDING = layers.Identity, layers.Reshape, layers.Sum, operators.Add, operators.AddConstant


class Tally:
    """The places of a step's sums in a float64 vector. The first `guarded` must be finite.

    It has the alarm, the sums of the objective's terms, Σw² of each penalized weights, the sums of
    the metrics, and the sum and the number of tokens of each loss per token within those.
    """

    def __init__(self, objectives: Mapping[str, Objective], metrics: Sequence[Metric]) -> None:
        self._names = list(objectives)
        terms = [(name, term) for name, own in objectives.items() for term in own.terms]
        scales = [(n, *pair) for n, own in objectives.items() for pair in own.l2_scales.items()]
        self._terms = dict(enumerate(terms, 1))
        self._penalties = dict(enumerate(scales, 1 + len(terms)))
        reported = reported_layers((term for _, term in terms), metrics)
        slopes = {layer: _losses_per_token(layer) for layer in reported}
        self._per_token = list(dict.fromkeys(x for found in slopes.values() for x in found))
        self.guarded = 1 + len(terms) + len(scales)
        others = [metric.layer for metric in metrics] + self._per_token
        self._summed = {k: term.layer for k, (_, term) in self._terms.items()}
        self._summed |= dict(enumerate(others, self.guarded))
        self._counts = self.guarded + len(others)
        units = {metric.name: 100 if metric.unit == "%" else 1 for metric in metrics}
        self._metrics = [(*pair, k) for k, pair in enumerate(units.items(), self.guarded)]
        reports: list[tuple[str, LayerTerm | None, float, Layer]] = [
            *((name, term, 1.0, term.layer) for name, term in terms),
            *((metric.name, None, units[metric.name], metric.layer) for metric in metrics),
        ]
        places = {loss: k for k, loss in enumerate(self._per_token, -len(self._per_token))}
        self._token_parts = [
            (name, term, unit * slope, places[loss], str(loss.position))
            for name, term, unit, layer in reports
            for loss, slope in slopes[layer].items()
        ]

    def zeros(self) -> Array:
        totals = dnnlib.empty((self._counts + len(self._per_token),), np.float64)
        dnnlib.fill(totals, 0)
        return totals

    def add(self, outputs: Mapping[Layer, Sequence[DistMatrix]], totals: Array) -> None:
        """Add this rank's sums over one micro-batch."""
        for k, layer in self._summed.items():
            add_sum(lambda y: y, outputs[layer][0].local, out=totals[k : k + 1])

    def complete(self, totals: Array, surveys: Mapping[Layer, Array]) -> None:
        """Add this rank's share of what several ranks hold alike."""
        for k, (_, weights, _) in self._penalties.items():
            share, values = 1 / weights.share.redundant_comm.size, weights.share.local
            add_sum(lambda w, s: s * w * w, values, share, out=totals[k : k + 1])
        for k, layer in enumerate(self._per_token, self._counts):
            if layer.grid.in_grid:
                ranks = float(layer.grid.size)
                dnnlib.entrywise(np.divide, surveys[layer], ranks, out=totals[k : k + 1])

    def readings(self, sums: list[float], size: int) -> Readings:
        """Read the totals. A loss per token stands apart, since a pass weights it by its tokens."""
        found: Readings = {n: {"": (self.objective(sums, size, n), size)} for n in self._names}
        for name, unit, k in self._metrics:
            found[name] = {"": (unit * sums[k] / size, size)}
        for name, term, slope, k, key in self._token_parts:
            scale = slope if term is None else slope * term.scale
            parts, own = found[name], scale * sums[self._counts + k] / size
            parts[key] = parts.get(key, (0.0,))[0] + own, round(sums[k])
            parts[""] = parts[""][0] - own, size
        if TOTAL in found:
            return found
        parts = {f"{name} {k}": part for name in self._names for k, part in found[name].items()}
        return {TOTAL: parts} | found

    def objective(self, sums: list[float], size: int, name: str | None = None) -> float:
        """Return the objective of that name, or the sum of all."""
        total = 0.0
        for k, (owner, term) in self._terms.items():
            total += term.scale * sums[k] / size if name in (None, owner) else 0.0
        for k, (owner, _, scale) in self._penalties.items():
            total += scale / 2 * sums[k] if name in (None, owner) else 0.0
        return total


def means_of(readings: Readings) -> dict[str, float]:
    return {name: sum([mean for mean, _ in parts.values()]) for name, parts in readings.items()}


def _losses_per_token(reported: Layer) -> dict[SoftmaxCrossEntropy, float]:
    """Find the losses per token that the layer is a weighted sum of, with their weights."""
    found: dict[SoftmaxCrossEntropy, float] = defaultdict(float)
    pending = [(reported, 1.0)]
    for layer, slope in pending:  # grows as it goes
        if isinstance(layer, SoftmaxCrossEntropy):
            found[layer] += slope
        elif math.prod(layer.output_dims[0]) == 1:
            pending += zip(layer.parents, [slope * c for c in _slopes(layer)], strict=False)
    return found


def _slopes(layer: Layer) -> Sequence[float]:
    """Return a linear layer's slope for each parent. Any other layer has none."""
    part: Any = layer.operator if isinstance(layer, OperatorLayer) else layer
    if isinstance(part, layers.WeightedSum):
        return part.scaling_factors
    if isinstance(part, operators.Scale):
        return [part.constant]
    if isinstance(part, operators.Subtract | operators.Negative):
        return [1.0, -1.0][-len(layer.parents) :]
    adds = isinstance(part, _ADDING) and not isinstance(part, layers.IdentityZero)
    return [1.0] * len(layer.parents) if adds else []
