"""The layers that normalize over the samples of a mini-batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

import dnnlib
from distmat import DistTensor
from distmat.comm.launcher import ranks_per_node
from distmat.layout.layout import as_slices
from dnnlib import fn
from dnnlib.core.placeholder import Array
from dnnlib.expression import Function
from layers.initializers import ConstantInitializer
from layers.layer import Dims, Layer, Matrices
from layers.tensors import as_tensors, writing_block
from layers.weights import WeightsProxy

_WORTH_A_SUM = 16  # entries of one channel in one sample


class _BatchNormalization(Layer):
    """y = a·(x − μ) + bias, where a = scale·t and t = 1/√(σ² + ε), for each channel.

    In training, μ and σ² are those of the channel's n values in the mini-batch. They take an
    all-reduce each, since Σx² − nμ² would cancel. With σ² = Σ(x − μ)² / m, backprop takes one::

        dx = a·(dy − Σdy / n − (x − μ)·t²·Σ dy·(x − μ) / m)

    m is n − 1, as in LBANN. Otherwise they are running averages, which each training step moves
    by 1 − `decay` of the way. A single value has σ² = 1, and leaves the averages alone.
    """

    keeps_averages = True

    decay: float = 0.9
    epsilon: float = 1e-5

    statistics = "by_mode"
    unbiased_running_variance = False

    def _setup(self, dims: Dims, affine: bool, bessel: bool, group_size: int) -> None:
        if not (0 <= self.decay <= 1 and 0 <= self.epsilon < math.inf):
            raise ValueError(
                f"it needs a decay from 0 to 1 and an epsilon ≥ 0, not {self.decay, self.epsilon}"
            )
        ones = ConstantInitializer(value=1)
        self.scale = self.declare_weights("scale", dims, initializer=ones) if affine else None
        self.bias = self.declare_weights("bias", dims) if affine else None
        averages = {"running_mean": None, "running_variance": ones}
        self.running = [
            self.declare_weights(name, dims, initializer=first, trainable=False)
            for name, first in averages.items()
            if self.statistics != "batch"
        ]
        self.keeps_averages = self.statistics == "by_mode"
        self.mixes_samples = self.statistics != "running"
        self.depends_on_ranks = self.mixes_samples and group_size > 0
        self.lost, self.group_size = int(bessel), group_size

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        tensor, output = as_tensors(self, *inputs, *outputs)
        self.own = as_slices(tensor.owned[1:2]) if self.mesh else ()  # of the weights' channels
        x, y = _block(tensor), _block(output)
        if self._uses_batch:
            self.group = _Group(tensor, self.group_size)
            mean, variance = self._statistics(x)
            if self.step.updates and self.keeps_averages and self.group.any_has_variance:
                self._track(tensor, mean, variance)
        else:
            mean, variance = map(self._per_channel, self.running)
        self.mean, self.t, self.a = (dnnlib.empty(mean.shape, self.dtype) for _ in range(3))

        def coefficients(mean: Any, variance: Any, scale: Any) -> Any:
            t = 1 / fn.sqrt(variance + self.epsilon)
            return mean, t, scale * t

        scale = self._per_channel(self.scale, absent=1.0)
        bias = self._per_channel(self.bias, absent=0.0)
        dnnlib.entrywise(coefficients, mean, variance, scale, out=(self.mean, self.t, self.a))
        dnnlib.entrywise(lambda x, mu, a, b: a * (x - mu) + b, x, self.mean, self.a, bias, out=y)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        x, dy, dx = map(_block, as_tensors(self, *inputs, *output_grads, *input_grads))
        sums = dnnlib.empty((2, *self.mean.shape), np.float64, "C")
        _sum(lambda dy: dy, dy, out=sums[0])
        _sum(lambda dy, x, mu: dy * (x - mu), dy, x, self.mean, out=sums[1])
        if self.scale is not None and self.bias is not None:
            for weights, total, factor in ((self.bias, sums[0], 1), (self.scale, sums[1], self.t)):
                with weights.gradient_term() as term, writing_block(term, self.own) as own:
                    dnnlib.entrywise(np.multiply, total, factor, out=own[None])
        if not self._uses_batch:
            dnnlib.entrywise(lambda a, dy: a * dy, self.a, dy, out=dx)
        elif self.wants_gradient[0]:
            self.group.comm.allreduce(sums)
            n, m = max(self.group.count, 1), max(self.group.count - self.lost, 1)
            shift, slope = (dnnlib.empty(self.mean.shape, self.dtype) for _ in range(2))
            dnnlib.entrywise(
                lambda s, c, t: (s / n, c * t * t / m), sums[0], sums[1], self.t, out=(shift, slope)
            )
            dnnlib.entrywise(
                lambda dy, x, mu, a, shift, slope: a * (dy - shift - (x - mu) * slope),
                *(dy, x, self.mean, self.a, shift, slope),
                out=dx,
            )

    @property
    def _uses_batch(self) -> bool:
        return self.step.training if self.keeps_averages else self.statistics == "batch"

    def _statistics(self, x: Array) -> tuple[Array, Array]:
        group, shape = self.group, (1, x.shape[1], 1)
        total, squares = (dnnlib.empty(shape, np.float64) for _ in range(2))
        mean, variance = (dnnlib.empty(shape, self.dtype) for _ in range(2))
        _sum(lambda x: x, x, out=total)
        group.comm.allreduce(total)
        dnnlib.entrywise(lambda total: total / max(group.count, 1), total, out=mean)
        _sum(lambda x, mu: (x - mu) ** 2, x, mean, out=squares)
        group.comm.allreduce(squares)
        m = group.count - self.lost
        dnnlib.entrywise(lambda s: s / m if group.count > 1 else 1.0, squares, out=variance)
        return mean, variance

    def _track(self, x: DistTensor, mean: Array, variance: Array) -> None:
        if self.unbiased_running_variance and not self.lost:
            n, biased, variance = self.group.count, variance, dnnlib.empty(mean.shape, self.dtype)
            dnnlib.entrywise(lambda v: v * (n / max(n - 1, 1)), biased, out=variance)
        for weights, statistic in zip(self.running, (mean, variance), strict=True):
            new = dnnlib.empty(weights.values.local_shape, self.dtype)
            with writing_block(new, self.own) as own:
                dnnlib.copy(self.group.averaged(statistic[0]), own)
            if self.mesh:  # every rank has the weights of all channels
                x.comm_over([1]).allreduce(new)
            weights.update(lambda old, new: self.decay * old + (1 - self.decay) * new, new)

    def _per_channel(self, weights: WeightsProxy | None, absent: float | None = None) -> Any:
        return absent if weights is None else weights.values.local[self.own][None]


class BatchNormalization(_BatchNormalization):
    """A layer that gives each channel mean 0 and variance 1 over the mini-batch, then rescales it.

    The weights are the scale, the bias, the running mean and the running variance. The variance
    is the unbiased one, unless `no_bessel_correction` is set. PyTorch's rule is that together
    with `unbiased_running_variance`. Without `affine` there is no scale and no bias.

    `statistics` of "running" freezes the averages and uses them in training too. "batch" keeps no
    averages, and uses the mini-batch's statistics outside training too.

    Statistics are global. A positive `statistics_group_size` takes them over that many ranks at a
    time, or as many more as hold whole samples, and so makes results depend on the rank count.
    `scale_init` and `bias_init` are ignored, as in LBANN.
    """

    can_split_samples = True

    statistics_group_size: int = 0
    no_bessel_correction: bool = False
    unbiased_running_variance: bool = False
    affine: bool = True
    statistics: Literal["by_mode", "running", "batch"] = "by_mode"
    scale_init: float = 0.0
    bias_init: float = 0.0
    stats_aggregation: Literal["", "local", "node_local", "global"] = ""

    def whole_axes(self) -> Sequence[int]:
        return range(len(self.input_dims[0]))

    def setup_data(self) -> None:
        sizes = {"local": 1, "node_local": ranks_per_node() or 0, "global": 0}
        size = sizes.get(self.stats_aggregation, self.statistics_group_size)
        self._setup(self.input_dims[0][:1], self.affine, not self.no_bessel_correction, size)


class EntrywiseBatchNormalization(_BatchNormalization):
    """A layer that gives each entry mean 0 and variance 1 over the mini-batch. It has no scale.

    The weights are the running mean and the running variance, spread like the features.
    """

    def setup_data(self) -> None:
        self._setup(self.input_dims[0], affine=False, bessel=True, group_size=0)


class _Group:
    """The ranks that pool their values of a channel with this one's, `count` of them in all."""

    def __init__(self, x: DistTensor, size: int) -> None:
        pooled = [0, *range(2, x.ndim)]
        self.comm = self._everyone = x.comm_over(pooled)
        self.count = self._counted = math.prod(x.shape[axis] for axis in pooled)
        size += -size % x.comm_over(pooled[1:]).size if size > 0 else 0  # never part of a sample
        if 0 < size < self.comm.size:
            ranks = x.layout.mesh.group(x.grid.rank, x.dims_over(pooled))
            boxes = [x.layout.owned(x.shape, rank) for rank in ranks]
            held = [math.prod(len(box[axis]) for axis in pooled) for box in boxes]
            counts = [sum(held[first : first + size]) for first in range(0, len(ranks), size)]
            own = self.comm.rank // size
            self.comm = self.comm.subset(range(len(ranks))[own * size : (own + 1) * size])
            self.count, self._counted = counts[own], sum(n for n in counts if n > 1)
        self.any_has_variance = self._counted > 1

    def averaged(self, statistic: Array) -> Array:
        """Average over all groups, so that the running averages are the same on every rank."""
        if self.comm is self._everyone:
            return statistic
        share = self.count / self._counted / self.comm.size if self.count > 1 else 0.0
        average = dnnlib.empty(statistic.shape, statistic.dtype)
        dnnlib.entrywise(lambda value: share * value, statistic, out=average)
        self._everyone.allreduce(average)
        return average


def _block(x: DistTensor) -> Array:
    """View the local block as (samples, channels, positions)."""
    local = x.local
    return local.reshape(*local.shape[:2], math.prod(local.shape[2:]))


def _sum(function: Function, x: Array, *others: Array, out: Array) -> None:
    """Sum over samples and positions, sample by sample first, which threads can divide."""
    if x.shape[2] >= _WORTH_A_SUM:
        by_sample = dnnlib.empty((*x.shape[:2], 1), x.dtype, "C")
        dnnlib.reduce(function, x, *others, out=by_sample)
        dnnlib.reduce(lambda term: term, by_sample, out=out)
    else:
        dnnlib.reduce(function, x, *others, out=out)
