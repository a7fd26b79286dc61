"""A layer's dims while its graph is still being built, for `layer.shape` and for early errors."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from layers.dims import Dims
from layers.graph import after_dependencies, dependencies
from layers.naming import blaming


class _Inferred(NamedTuple):
    given: tuple[Any, ...]  # all that the dims were worked out from
    trial: Any  # a copy of the layer with its `output_dims`, or else why those are unknown


_inferred: WeakKeyDictionary[Any, _Inferred] = WeakKeyDictionary()


def dims_of(layer: Any, afresh: bool = False) -> Dims | str:
    """Return the dims of a layer's output, or a sentence on why only setup can tell them.

    Asking once for each new layer takes linear time in all, since earlier answers are kept. Only
    `afresh` looks for edits of the layers that those came from.
    """

    def needs(other: Any) -> list[Any]:
        return [x for x in dependencies(other) if afresh or not _is_known(x)]

    for other in after_dependencies([layer], needs):
        with blaming(other.label):
            _infer(other)
    trial = _inferred[layer].trial
    return trial if isinstance(trial, str) else trial.output_dims[0]


def _is_known(layer: Any) -> bool:
    """Whether the kept answer holds. A Slice's does not, since it grows with its children."""
    return layer in _inferred and not layer.output_per_child


def _infer(layer: Any) -> None:
    trials = [_inferred[other].trial for other in dependencies(layer)]
    given = layer.argument_values(), len(layer.children) * layer.output_per_child, trials
    if layer not in _inferred or _inferred[layer].given != given:
        reason = next((trial for trial in trials if isinstance(trial, str)), None)
        _inferred[layer] = _Inferred(given, reason or _tried(layer, trials))


def _tried(layer: Any, trials: list[Any]) -> Any:
    """Run `setup_dims` on a copy, which then drops its links so as to keep no layer alive."""
    if reason := layer.why_dims_wait():
        return reason
    trial = copy.copy(layer)
    trial.check_arguments()
    trial.dtype = np.dtype(np.float32)
    trial.hint_layer = layer.hint_layer and trials[-1]
    trial.input_dims = [
        known.output_dims[_output_read(parent, layer, k)]
        for k, (parent, known) in enumerate(zip(layer.parents, trials, strict=False))
    ]
    if count := trial.classes_to_encode(trial.input_dims):
        trial.input_dims[1] = (count,)
    try:
        trial.output_dims = trial.checked_output_dims()
    except AttributeError as error:  # such as the grid
        return f"the {layer.label} needs its {error.name} to work out its dims"
    trial.parents, trial.children, trial.hint_layer = [], [], None
    return trial


def _output_read(parent: Any, layer: Any, index: int) -> int:
    if not parent.output_per_child:
        return 0
    own = [k for k, child in enumerate(parent.children) if child is layer]
    return own[sum(other is parent for other in layer.parents[:index])]
