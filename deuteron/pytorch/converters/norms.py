"""Normalizations, whether they are one operation or written out."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from deuteron import api as lbann
from deuteron.pytorch.converters.entrywise import divide
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.converters.windows import image_by_image
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.sizes import Unsupported
from deuteron.pytorch.tensors import Origin, Tensor, entrywise
from layers import Weights
from layers.arrays.arithmetic import combined


def _own_weights(shape: Sequence[int], scale: Any, bias: Any) -> list[Weights]:
    """Return the weights of those that are given, or none unless all are plain parameters."""
    found = [x.weights(shape) for x in (scale, bias) if x is not None]
    return found if all(found) else []


def _rescaled(y: Tensor, scale: Any, bias: Any, later_axes: int = 0) -> Tensor:
    for x, function in ((scale, lambda y, x: y * x), (bias, lambda y, x: y + x)):
        if x is not None:
            y = entrywise(function, y, x.reshaped((*x.shape, *[1] * later_axes)))
    return y


@converts("layer_norm native_layer_norm")
def _layer_norm(
    call: Operation, x: Tensor, shape: Any, scale: Any, bias: Any, eps: float, *rest: Any
) -> Tensor:
    return _normalized(lbann.LayerNorm, x, shape, eps, scale=scale, bias=bias)


@converts("rms_norm")
def _rms_norm(call: Operation, x: Tensor, shape: Any, scale: Any, eps: float | None) -> Tensor:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _normalized(lbann.RMSNorm, x, shape, eps, scale=scale)


def _normalized(
    kind: Any, x: Tensor, shape: Sequence[int], epsilon: float, **affine: Any
) -> Tensor:
    x.within_sample(*range(-len(shape), 0))
    weights = _own_weights(shape, affine["scale"], affine.get("bias"))
    ahead = [rows] if (rows := x.size // math.prod(shape)) > 1 else []
    flags = {name: bool(weights) and given is not None for name, given in affine.items()}
    layer = kind(
        x.layer(*ahead, *shape), weights=weights, epsilon=epsilon, start_dim=len(ahead), **flags
    )
    y = Tensor.of(layer, x.shape)
    return y if weights else _rescaled(y, affine["scale"], affine.get("bias"))


@converts("group_norm")
def _group_norm(
    call: Operation, x: Tensor, groups: int, scale: Any, bias: Any, eps: float, *rest: Any
) -> Tensor:
    weights = _own_weights(x.shape[1:2], scale, bias)
    flags = {"scale": bool(weights and scale), "bias": bool(weights and bias)}
    options: Any = {"num_groups": groups, "epsilon": eps, "weights": weights, **flags}
    y = image_by_image(lambda image: lbann.GroupNorm(image, **options), x, x.ndim - 2)
    return y if weights else _rescaled(y, scale, bias, x.ndim - 2)


@converts("instance_norm")
def _instance_norm(call: Operation, x: Tensor, scale: Any, bias: Any, *rest: Any) -> Tensor:
    mean, _, _, _, eps, _ = rest
    if mean is not None:
        raise Unsupported("an instance norm with track_running_stats is not supported")
    return _group_norm(call, x, x.shape[1], scale, bias, eps)


@converts("batch_norm native_batch_norm")
def _batch_norm(call: Operation, x: Tensor, scale: Any, bias: Any, *rest: Any) -> Tensor:
    mean, variance, training, momentum, eps, *_ = rest
    x.within_sample(1)
    channels, running = x.shape[1:2], _own_weights(x.shape[1:2], mean, variance)
    if mean is not None and not running:
        raise Unsupported("its running statistics must be buffers of the state_dict")
    if training and running and (x.batch is None or call.in_evaluation_too):
        raise Unsupported("it may update its statistics only in training, and only from a batch")
    by_channel = x.swapped(0, 1)
    if training and x.batch is None:  # which is how kernels are standardized
        each = lbann.InstanceNorm(by_channel.layer(*by_channel.shape), epsilon=eps)
        return _rescaled(Tensor.of(each, by_channel.shape).swapped(0, 1), scale, bias, x.ndim - 2)
    weights = _own_weights(channels, scale, bias) if scale and bias else []
    layer = lbann.BatchNormalization(
        by_channel.layer(*by_channel.shape) if x.shape[0] > 1 else x.layer(*x.shape[1:]),
        weights=[*weights, *running],
        affine=bool(weights),
        statistics="running" if not training else "by_mode" if running else "batch",
        decay=1 - momentum,
        epsilon=eps,
        no_bessel_correction=True,
        unbiased_running_variance=True,
    )
    y = Tensor.of(layer, by_channel.shape).swapped(0, 1)
    return y if weights else _rescaled(y, scale, bias, x.ndim - 2)


def _made_by(x: Any, *names: str) -> tuple[Any, ...]:
    """Return the arguments that made x, if it was one of these operations."""
    is_so = isinstance(x, Tensor) and x.origin.name in names and not x.origin.kwargs
    return x.origin.args if is_so else ()


def _epsilon_under(root: Any, x: Tensor, name: str) -> float | None:
    """Return ε if `root` is that function of mean(x²) + ε, over the last axis."""
    total = _made_by(next(iter(_made_by(root, name)), None), "add")
    mean = _made_by(total[0], "mean") if total else ()
    if not mean or list(mean[1:]) not in ([[-1], True], [[x.ndim - 1], True]):
        return None
    base, *other = _made_by(mean[0], "pow", "mul", "square") or [None]
    is_square = other == {"pow": [2], "square": []}.get(mean[0].origin.name, [base])
    epsilon = getattr(total[1], "number", total[1])
    return epsilon if is_square and x.is_same(base) else None


def _recognised(a: Any, b: Any, root: str) -> Tensor | None:
    """Fuse a·b, or a/b, if it ends an RMS norm, scales one, or is SiLU or a gate."""
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return None
    if (epsilon := _epsilon_under(b, a, root)) is not None:
        y = _normalized(lbann.RMSNorm, a, a.shape[-1:], epsilon, scale=None)
        y.origin = Origin("written rms norm", (a, epsilon))
        return y
    if root == "sqrt":
        return None
    if (given := _made_by(a, "written rms norm")) and b.shape == a.shape[-1:]:
        return _normalized(lbann.RMSNorm, given[0], b.shape, given[1], scale=b)
    if (gate := _made_by(a, "silu")) and a.shape == b.shape:
        return entrywise(partial(combined, "Swiglu"), *gate, b)
    return entrywise(lbann.Silu, a) if any(map(a.is_same, _made_by(b, "sigmoid"))) else None


@converts("mul multiply")
def _product(call: Operation, a: Any, b: Any) -> Any:
    return _recognised(a, b, "rsqrt") or _recognised(b, a, "rsqrt") or entrywise(operator.mul, a, b)


@converts("div divide true_divide")
def _quotient(call: Operation, a: Any, b: Any, **options: Any) -> Any:
    return (not options and _recognised(a, b, "sqrt")) or entrywise(
        partial(divide, **options), a, b
    )
