"""The cross entropy that a module computes for each sample. PyTorch's other losses decompose."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deuteron import api as lbann
from deuteron.pytorch.converters.entrywise import where
from deuteron.pytorch.converters.lookups import checked
from deuteron.pytorch.converters.reductions import log_of_sum, reduced
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.sizes import MixesSamples
from deuteron.pytorch.tensors import Tensor


@converts("cross_entropy_loss nll_loss_nd")
def _cross_entropy(call: Operation, x: Tensor, target: Tensor, weight: Any, *rest: Any) -> Any:
    reduction, ignored, smoothing = (*rest, 0)[:3]
    if reduction:
        raise MixesSamples
    (axis,) = x.within_sample(min(x.ndim - 1, 1))
    before, classes, after = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[2:])
    logs: Any = x.layer(before, classes, after)
    logs = logs if call.name == "nll_loss_nd" else logs - log_of_sum(logs)
    logs = logs * weight.layer(classes, 1) if weight else logs
    if target.dtype.is_floating_point:
        shares = target.layer(before, classes, after) * (1 - smoothing) + smoothing / classes
        return -reduced(shares * logs, "sum")
    labels: Any = target.layer(before, 1, after)
    first = np.arange(before)[:, None, None] * classes * after + np.arange(after)
    places = checked(where(labels == ignored, 0, labels), classes, False) * after + first
    y = lbann.Gather(logs.flatten(), places.flatten()).reshape(before, 1, after)
    y = (1 - smoothing) * y + smoothing * reduced(logs, "mean") if smoothing else y
    return where(labels == ignored, 0, -y)
