"""Layer normalization in four phases, as in LBANN's `distconv_layer_norm.hpp`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import dnnlib
from distmat import DistMatrix, DistTensor
from distmat.elemental import require_writable
from distmat.layout.layout import WHOLE
from distmat.maps import Distributed
from dnnlib import Backend, fn
from dnnlib.core import shortcut
from dnnlib.core.backend import current_backend
from dnnlib.core.memory import overlap
from dnnlib.core.placeholder import Array
from dnnlib.core.primitive import Kernel
from dnnlib.expression import Function
from dnnlib.kernels.layer_norm import layer_norm_backward_kernel, layer_norm_forward_kernel
from layers.regularizers.norm_shards import Shards


class LayerNormalization:
    """y = x̂·scale + bias, where x̂ = (x − μ)·t and t = 1/√(σ² + ε), over each sample's N entries.

    Each pass has two phases. The first does local work and then one collective, among the ranks
    that share a sample; the second is local. With h = dy·scale::

        calculate_forward_stats     μ and σ² (biased)
        apply_normalization         y
        calculate_backward_stats    dμ = −t·Σh,  dσ² = −(t³/2)·Σh·(x − μ)
        apply_grad                  dx = h·t + dμ/N + 2·dσ²·(x − μ)/N

    `statistics` has the means above the variances, with its columns spread like the input's:
    [STAR,MR] beside [MC,MR]. It is aligned and resized here. Give it 2G rows beforehand to
    normalize G groups in each sample, which must then be whole. In float64 it keeps a large mean
    of float32 data exact. `scale` and `bias` are N×1, with their rows spread like the input's.

    For a DistTensor, `new_statistics` makes them. `scale` and `bias` then have a group's shape, and
    are split as those axes of the input are.

    `forward` and `backward` run both phases, as one kernel if the rank holds whole samples.

    Unless it is `centered`, μ and dμ are 0 and σ² is the mean of x². That is RMS normalization.
    """

    def __init__(
        self, backend: str | Backend | None = None, epsilon: float = 1e-5, centered: bool = True
    ) -> None:
        self.backend, self.epsilon = current_backend(backend), checked_epsilon(epsilon)
        self.centered = centered

    @staticmethod
    def new_statistics(input: DistTensor, start_dim: int = 0) -> DistTensor:
        """Allocate statistics. A tensor's groups are the indices of the dims before `start_dim`.

        They are (samples, 2, *dims[:start_dim]) in float64, split as those axes of the input are.
        """
        axes, shape = input.layout.axes[: 1 + start_dim], input.shape[: 1 + start_dim]
        layout = replace(input.layout, axes=(axes[0], WHOLE, *axes[1:]))
        return input.like(layout, (shape[0], 2, *shape[1:]), np.float64)

    def calculate_forward_stats(self, input: Distributed, statistics: Distributed) -> None:
        """Gathers each rank's count n, mean m and M₂ = Σ(x − m)², and merges them in rank order:

            μ = Σ n·m / N,   N·σ² = Σ (M₂ + n·(m − μ)²)

        LBANN's Σx²/N − μ² would cancel when the mean is large.
        """
        shards = Shards.of(input, statistics, resize=True)
        x, comm, size = shards.x, shards.comm, shards.size
        own = self._empty((3, *shards.mean.shape), np.float64)
        everyones = self._empty((comm.size, *own.shape), np.float64)
        mean = self._empty((1, *shards.mean.shape), np.float64)
        variance = self._empty(mean.shape, np.float64)
        with dnnlib.using(self.backend):
            dnnlib.fill(own[0], count := x.shape[-1])
            self._sum_for_mean(lambda x: x, x, out=own[1])
            dnnlib.entrywise(lambda total: total / max(count, 1), own[1], out=own[1])
            dnnlib.reduce(lambda x, m: (x - m) ** 2, x, own[1], out=own[2])

            comm.allgather(own, everyones, [own.size] * comm.size)

            n, m, m2 = (everyones[:, k] for k in range(3))
            dnnlib.reduce(lambda n, m: n * m, n, m, out=mean)
            dnnlib.entrywise(lambda total: total / size, mean, out=mean)
            dnnlib.reduce(lambda n, m, m2, mu: m2 + n * (m - mu) ** 2, n, m, m2, mean, out=variance)
            dnnlib.entrywise(
                lambda mu, total: (mu, 1.0 if self._is_lone(size) else total / size),
                *(mean[0], variance[0]),
                out=(shards.mean, shards.variance),
            )

    def apply_normalization(
        self,
        input: Distributed,
        statistics: Distributed,
        output: Distributed,
        scale: Distributed | None = None,
        bias: Distributed | None = None,
    ) -> None:
        shards = Shards.of(input, statistics)
        affine = shards.per_entry(scale, absent=1), shards.per_entry(bias, absent=0)
        with dnnlib.using(self.backend):
            dnnlib.entrywise(
                lambda scale, bias, *x: _normalized(*x) * scale + bias,
                *(*affine, *self._normalizing(shards)),
                out=shards.like_input(output),
            )

    def calculate_backward_stats(
        self,
        input: Distributed,
        output_grad: Distributed,
        statistics: Distributed,
        statistics_grad: Distributed,
        scale: Distributed | None = None,
    ) -> None:
        """Compute the statistics' gradients, with one all-reduce over their replicas."""
        shards = Shards.of(input, statistics)
        dy, weight = shards.like_input(output_grad), shards.per_entry(scale, absent=1)
        dmean, dvariance = shards.halves(statistics_grad, resize=True)
        sums = self._empty((2, *dmean.shape), input.dtype)
        with dnnlib.using(self.backend):
            self._sum_for_mean(lambda dy, w: dy * w, dy, weight, out=sums[0])
            operands = dy, weight, *self._normalizing(shards)
            dnnlib.reduce(lambda dy, w, *x: dy * w * _normalized(*x), *operands, out=sums[1])
            dnnlib.entrywise(
                lambda v, total, along: (-total * self._t(v), -0.5 * along * self._t(v) ** 2),
                *(shards.variance, sums[0], sums[1]),
                out=(dmean, dvariance),
            )
            shards.add_up(statistics_grad)

    def apply_grad(
        self,
        input: Distributed,
        output_grad: Distributed,
        statistics: Distributed,
        statistics_grad: Distributed,
        input_grad: Distributed,
        scale: Distributed | None = None,
    ) -> None:
        shards = Shards.of(input, statistics)
        dy, dx, size = shards.like_input(output_grad), shards.like_input(input_grad), shards.size
        weight = shards.per_entry(scale, absent=1)
        dmean, dvariance = shards.halves(statistics_grad)
        shift, slope = (self._empty(dmean.shape, input.dtype) for _ in range(2))

        def gradient(
            dy: Any, w: Any, shift: Any, slope: Any, x: Any, high: Any, t: Any, low: Any
        ) -> Any:
            dx = dy * w * t + shift + slope * _normalized(x, high, t, low)
            return 0.0 if self._is_lone(size) else dx

        with dnnlib.using(self.backend):
            dnnlib.entrywise(
                lambda v, dm, dv: (dm / size, 2 * dv / (size * self._t(v))),
                *(shards.variance, dmean, dvariance),
                out=(shift, slope),
            )
            dnnlib.entrywise(gradient, dy, weight, shift, slope, *self._normalizing(shards), out=dx)

    def forward(
        self,
        input: Distributed,
        statistics: Distributed,
        output: Distributed,
        scale: Distributed | None = None,
        bias: Distributed | None = None,
    ) -> None:
        shards = Shards.of(input, statistics, resize=True)
        _require_writable(output)
        y, affine = shards.like_input(output), (shards.per_entry(scale), shards.per_entry(bias))
        if shards.can_fuse(y, *affine):
            arrays = shards.x, *affine, y, self._mean(shards), shards.variance
            self._run(layer_norm_forward_kernel, arrays)
        else:
            self.calculate_forward_stats(input, statistics)
            self.apply_normalization(input, statistics, output, scale, bias)

    def backward(
        self,
        input: Distributed,
        output_grad: Distributed,
        statistics: Distributed,
        input_grad: Distributed,
        scale: Distributed | None = None,
        scale_grad: Distributed | None = None,
        bias_grad: Distributed | None = None,
    ) -> None:
        """The last two get this rank's own terms of Σ dy·x̂ and Σ dy, over its samples."""
        shards = Shards.of(input, statistics)
        dy, dx = shards.like_input(output_grad), shards.like_input(input_grad)
        _require_writable(input_grad, scale_grad, bias_grad)
        weight, dscale, dbias = map(shards.per_entry, (scale, scale_grad, bias_grad))
        has_both = dscale is not None and dbias is not None
        if has_both and (scale_grad is bias_grad or overlap(dscale, dbias)):
            raise ValueError("scale_grad and bias_grad overlap; give each its own matrix")
        if shards.can_fuse(dx, dy, weight, dscale, dbias):
            arrays = shards.x, dy, weight, self._mean(shards), shards.variance, dx, dscale, dbias
            self._run(layer_norm_backward_kernel, arrays)
            return
        with dnnlib.using(self.backend):
            if dscale is not None:
                operands = dy, *self._normalizing(shards)
                dnnlib.reduce(lambda dy, *x: dy * _normalized(*x), *operands, out=dscale)
            if dbias is not None:
                dnnlib.reduce(lambda dy: dy, dy, out=dbias)
        statistics_grad = statistics.like()
        self.calculate_backward_stats(input, output_grad, statistics, statistics_grad, scale)
        self.apply_grad(input, output_grad, statistics, statistics_grad, input_grad, scale)

    def _sum_for_mean(self, function: Function, *operands: Any, out: Array) -> None:
        if self.centered:
            dnnlib.reduce(function, *operands, out=out)
        else:
            dnnlib.fill(out, 0)

    def _mean(self, shards: Shards) -> Array | None:
        return shards.mean if self.centered else None

    def _is_lone(self, size: int) -> bool:
        """Whether a group is one entry, which is its own mean. LBANN then takes σ² = 1."""
        return self.centered and size <= 1

    def _run(self, kernel: Kernel, arrays: Sequence[Array]) -> None:
        work = partial(kernel, self.epsilon, backend=self.backend)
        shortcut.call((kernel, self.epsilon, self.backend), work, arrays)

    def _empty(self, shape: Sequence[int], dtype: Any) -> Array:
        return dnnlib.empty(shape, dtype, "C", self.backend.device)

    def _t(self, variance: Any) -> Any:
        return 1 / fn.sqrt(variance + self.epsilon)

    def _normalizing(self, shards: Shards) -> list[Array]:
        """The operands of `_normalized`, all in the input's precision."""
        mean, variance = shards.mean if self.centered else 0.0, shards.variance
        high, t, low = (self._empty(variance.shape, shards.x.dtype) for _ in range(3))
        dnnlib.copy(mean, high)
        dnnlib.entrywise(
            lambda mu, v, high: (self._t(v), (high - mu) * self._t(v)),
            *(mean, variance, high),
            out=(t, low),
        )
        return [shards.x, high, t, low]


def checked_epsilon(epsilon: float) -> float:
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and at least 0, not {epsilon}")
    return float(epsilon)


def _require_writable(*outputs: Distributed | None) -> None:
    for output in outputs:
        if isinstance(output, DistMatrix):
            require_writable(output, "write to")


def _normalized(x: Any, high: Any, t: Any, low: Any) -> Any:
    """Compute x̂. `high` is the mean as x's precision rounds it, and `low` makes up for that."""
    return (x - high) * t + low
