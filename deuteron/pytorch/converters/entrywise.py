"""Entry-wise operations, each as a function of layers and numbers. Those fuse into one loop.

Products and quotients are in `norms`, since one may end a norm that is written out.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from deuteron import api as lbann
from deuteron.pytorch.converters.registry import CONVERTERS, converts
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.sizes import Unsupported
from deuteron.pytorch.tensors import Tensor, entrywise
from layers import Layer
from layers.arrays.arithmetic import broadcast, combined


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select between layers or numbers."""
    if not isinstance(condition, Layer):
        chosen, other = (if_true, if_false) if condition else (if_false, if_true)
        return where(lbann.Constant(value=1, num_neurons=1), chosen, other)
    sides = {"if_true": if_true, "if_false": if_false}
    numbers: Any = {side: float(x) for side, x in sides.items() if not isinstance(x, Layer)}
    parents = broadcast(condition, *(x for x in sides.values() if isinstance(x, Layer)))
    return lbann.Select(*parents, value=1, epsilon=0.5, **numbers)


def sigmoid(x: Layer) -> Any:
    """The logistic function. LBANN's Sigmoid is clipped, which its logarithm would show."""
    return lbann.Exp(lbann.LogSigmoid(x))


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    """Unlike LBANN's Clamp, PyTorch's passes the gradient on at the bounds."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def _truncated(x: Layer) -> Any:
    return lbann.Sign(x) * lbann.Floor(abs(x))


def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return a // b
    return _truncated(a / b) if rounding_mode else a / b


def _logaddexp(a: Any, b: Any) -> Any:
    return combined("Max", a, b) + lbann.Softplus(where(a == b, 0, -abs(a - b)))  # also of ±inf


def _round(x: Any, decimals: int = 0) -> Any:
    """Round halves to the even neighbour."""
    x = x * 10.0**decimals if decimals else x
    y = where(x - lbann.Floor(x) == 0.5, 2 * lbann.Round(x / 2), lbann.Round(x))
    return y / 10.0**decimals if decimals else y


def _nan_to_num(call: Operation, x: Tensor, nan: Any, high: Any, low: Any) -> Tensor:
    most = torch.finfo(x.dtype).max

    def finite(x: Any) -> Any:
        x = where(x == math.inf, most if high is None else high, x)
        return where(x != x, nan or 0, where(x == -math.inf, -most if low is None else low, x))

    return entrywise(finite, x)


def _elu(x: Layer, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if input_scale == 1:
        return _scaled(lbann.Elu(x, alpha=alpha), scale)
    return _scaled(lbann.Elu(x * input_scale, alpha=alpha * input_scale), scale / input_scale)


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _logical(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(call: Operation, *operands: Any) -> Tensor:
        if call.fake.dtype != torch.bool:
            raise Unsupported("bit operations are supported on truth values only")
        return entrywise(function, *operands)

    return convert


_SAME_NAMES = "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log1p "
_SAME_NAMES += "reciprocal relu rsqrt selu sign silu sin sinh sqrt square tan tanh"

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lbann, name.capitalize()) for name in _SAME_NAMES.split()},
    **{name: getattr(operator, name) for name in ["eq", "ge", "gt", "le", "lt", "ne", "neg"]},
    "pow": operator.pow,
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub subtract": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "fmod": partial(combined, "Mod"),
    "maximum": partial(combined, "Max"),
    "minimum": partial(combined, "Min"),
    "addcmul": lambda x, a, b, value=1: x + _scaled(a * b, value),
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a / b, value),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "logaddexp": _logaddexp,
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "round": _round,
    "trunc fix": _truncated,
    "sgn": lbann.Sign,
    "erfc": lambda x: 1 - lbann.Erf(x),
    "erfinv": lbann.ErfInv,
    "exp2": lambda x: 2**x,
    "log2": lambda x: lbann.Log(x) / math.log(2),
    "log10": lambda x: lbann.Log(x) / math.log(10),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "sigmoid": sigmoid,
    "log_sigmoid": lbann.LogSigmoid,
    "gelu": lambda x, approximate="none": (lbann.GeluErf, lbann.Gelu)[approximate == "tanh"](x),
    "leaky_relu": lambda x, slope: lbann.LeakyRelu(x, negative_slope=slope),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "hardtanh": lambda x, low, high: lbann.Clamp(x, min=low, max=high),
    "relu6": lambda x: lbann.Clamp(x, min=0, max=6),
    "hardsigmoid": lambda x: lbann.Clamp(x + 3, min=0, max=6) / 6,
    "hardswish": lambda x: x * lbann.Clamp(x + 3, min=0, max=6) / 6,
    "mish": lambda x: x * lbann.Tanh(lbann.Softplus(x)),
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, lbann.Softplus(x * beta) / beta),
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
}


def _apply(function: Callable[..., Any], call: Operation, *operands: Any, **options: Any) -> Tensor:
    result = entrywise(partial(function, **options), *operands)
    is_or = call.name == "add" and call.fake.dtype == torch.bool
    return entrywise(lambda x: x != 0, result) if is_or else result


for names, function in FUNCTIONS.items():
    converts(names)(partial(_apply, function))
for name in ["and", "or", "xor", "not"]:
    function = operator.invert if name == "not" else getattr(operator, f"__{name}__")
    converts(f"{name} logical_{name} bitwise_{name}")(_logical(function))
CONVERTERS["nan_to_num"] = _nan_to_num


@converts("atan2 arctan2")
def _atan2(call: Operation, y: Tensor, x: Tensor) -> Tensor:
    def angle(y: Any, x: Any) -> Any:
        y, x = broadcast(*(v if isinstance(v, Layer) else np.array(v) for v in (y, x)))
        is_steep, side = abs(y) > abs(x), where(y < 0, -math.pi, math.pi)
        small = lbann.Atan(lbann.SafeDivide(where(is_steep, x, y), where(is_steep, y, x)))
        return where(is_steep, side / 2 - small, where(x < 0, small + side, small))

    return entrywise(angle, y, x)


@converts("prelu")
def _prelu(call: Operation, x: Tensor, slopes: Tensor) -> Tensor:
    slopes = slopes.reshaped((slopes.size, *[1] * (x.ndim - 2)))
    return entrywise(lambda x, slope: where(x > 0, x, slope * x), x, slopes)


@converts("to to_copy type_as convert_element_type")
def _cast(call: Operation, x: Tensor, *rest: Any, **options: Any) -> Tensor:
    """All floats are the model's own, and so are integers and truth values."""
    if call.fake.dtype == torch.bool != x.dtype:
        return entrywise(lambda x: x != 0, x)
    is_cut = x.dtype.is_floating_point and not call.fake.is_floating_point()
    y = entrywise(_truncated, x) if is_cut else x
    if call.fake.dtype in (torch.uint8, torch.int8, torch.int16) and x.dtype != call.fake.dtype:
        low, high = torch.iinfo(call.fake.dtype).min, torch.iinfo(call.fake.dtype).max
        return entrywise(lambda y: (y - low) % (high - low + 1) + low, y)
    return y


@converts("copy fill")
def _copy(call: Operation, target: Tensor, source: Tensor, *rest: Any) -> Tensor:
    return _cast(call, source).expanded(call.shape)


@converts("detach")
def _detach(call: Operation, x: Tensor) -> Tensor:
    return entrywise(lbann.StopGradient, x)
