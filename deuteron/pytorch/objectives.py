"""The objective that `from_torch` puts behind a module's results."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

import layers
from deuteron.objective import Metric
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.sizes import value_at
from layers import Layer
from layers.graph import after_dependencies
from operators.declared.arguments import unknown

_LOSSES = "cross_entropy", "mse"


def check_loss(loss: Any) -> None:
    is_ours = callable(loss) and not getattr(loss, "__module__", "").startswith("torch.")
    if not (loss is None or loss in _LOSSES or is_ours):
        raise ValueError(f"{unknown('loss', loss, _LOSSES)}, or pass a function of a layer")


def objective(
    loss: Any, outputs: list[Layer], main: Operation, unused: Callable[[str], str]
) -> tuple[Any, list[Metric]]:
    """Return the objective and metrics. `main` gives the first output, and `unused` a free name."""
    if loss is None:
        return None, []
    if callable(loss):
        return _users_objective(loss, outputs), []
    scores = output = outputs[0]
    if loss == "mse":
        responses = layers.Input(
            data_field="responses", dims=output.shape, name=unused("responses")
        )
        return layers.MeanSquaredError(output, responses, name=unused("loss")), []
    if output.ndim > 1 and not _has_classes_last(main):
        scores = output.transpose(*range(1, output.ndim), 0)
    labels = layers.Input(data_field="labels", dims=scores.shape[:-1] or 1, name=unused("labels"))
    metrics = []
    if output.ndim == 1:
        metrics.append(Metric(layers.CategoricalAccuracy(output, labels) * 100, "accuracy", "%"))
    return layers.SoftmaxCrossEntropy(scores, labels, name=unused("loss")), metrics


def _users_objective(loss: Any, outputs: list[Layer]) -> Any:
    parameters = inspect.signature(loss).parameters.values()
    count = sum(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
    if count > len(outputs):
        raise TypeError(
            f"the loss takes {count} arguments, but the module returns {len(outputs)}; read "
            'a target within the loss, by Input(data_field="responses", dims=...)'
        )
    try:
        total = loss(*outputs[: max(count, 1)])
    except (AttributeError, TypeError) as error:
        error.add_note("A loss gets layers, which have NumPy's methods; PyTorch cannot take them.")
        raise
    if total is None:
        raise TypeError("the loss returned None; return a layer with one entry")
    return total


def _has_classes_last(main: Operation) -> bool:
    """Whether a matrix product made the last axis, which no later call has moved or slid over."""

    def last_axis(call: Operation) -> tuple[int, int] | None:
        if not torch.is_tensor(call.fake) or not call.fake.ndim:
            return None
        return call.shape[-1], value_at(call.fake.stride(-1), 1)

    def sources(call: Operation) -> list[Operation]:
        if re.search("conv|pool|upsample|einsum", call.name):
            return []
        return [x for x in call.inputs() if last_axis(x) == last_axis(main)]

    calls = after_dependencies([main], sources)
    return any(call.name in ("linear", "matmul", "mm", "bmm", "addmm") for call in calls)
