"""What a file gives if no outputs are named, and which of its inputs are integers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import layers
import operators
from deuteron.data.preprocessing import is_from_a_file
from deuteron.engine.network import Network
from deuteron.engine.passes import Source, sources
from layers import Input, Layer
from layers.loss.loss import Loss
from operators.losses import TwoClasses

_CUSTOMARY = "output", "logits"
_DIFFERENCES = operators.Subtract, operators.SquaredDifference

# If these give only whole numbers, that is what they get.
_KEEP_ALL = (
    *(layers.Identity, layers.Concatenation, layers.TensorPermute, layers.Tessellate),
    *(layers.Broadcast, layers.TrainingSwitch),
    *(layers.Sum, operators.Add, operators.Subtract, operators.Mod, operators.Clamp),
)
_KEEP_SOME = layers.Slice, layers.StridedSlice, layers.Gather
_SHIFTS = operators.AddConstant, operators.SubtractConstant
_MATCHES = operators.EqualConstant, operators.NotEqualConstant  # which suit any numbers


def default_outputs(network: Network, data_info: Mapping[str, Any]) -> list[Layer]:
    """Choose the layers that a person would serve."""
    named = [network.layer_by_name[name] for name in _CUSTOMARY if name in network.layer_by_name]
    if named and not is_from_a_file(data_info):  # there, "output" lies before the probabilities
        return named[:1]
    own = [x for x in network.users_layers if not isinstance(x, layers.Dummy | Input)]
    ends = [x for x in own if not x.children]
    if found := _predictions(network, own) if network.reported else ends:
        return found
    raise ValueError("no layer looks like the model's prediction; name some with outputs=")


def _predictions(network: Network, candidates: list[Layer]) -> list[Layer]:
    """Find what the losses are given, or a softmax of it, as `deuteron predict` does."""
    needs: dict[Layer, set[str]] = {}
    learnt = set[Layer]()
    for layer in network.layers:
        needs[layer] = {layer.data_field} if isinstance(layer, Input) else set()
        needs[layer].update(*(needs[parent] for parent in layer.parents))
        learnt |= {layer} if layer.weights or learnt.intersection(layer.parents) else set()
    features = {"samples"}.union(*(needs[layer] for layer in network.layers if layer.weights))
    own = [x for x in candidates if needs[x] <= features and (x in learnt or not learnt)]

    def before(is_wanted: Callable[[Layer], bool]) -> set[Layer]:
        return {x for x in own if any(is_wanted(child) for child in x.children if child in needs)}

    def is_residual(layer: Layer) -> bool:
        is_data = (needs[parent] and parent not in learnt for parent in layer.parents)
        return isinstance(_function(layer), _DIFFERENCES) and any(is_data)

    compared = before(lambda child: not needs[child] <= features)
    if is_single := len(network.objectives) == 1:  # a GAN's losses judge its critic
        compared |= before(_is_loss)
    # A softmax in the middle, as in attention, is not what the model predicts.
    last = {x for x in own if isinstance(x, layers.Softmax) and (x in compared or not x.children)}
    chosen = last | (compared - {softmax.parents[0] for softmax in last})
    if chosen or not is_single:
        return [x for x in own if x in chosen]
    guesses = before(is_residual) or set(own).difference(network.reported)
    return [x for x in own if x in guesses][-1:]


def _is_loss(layer: Layer) -> bool:
    has_target = isinstance(layer, Loss | layers.SoftmaxCrossEntropy) and len(layer.parents) == 2
    return has_target or isinstance(_function(layer), TwoClasses)


def index_fields(network: Network) -> set[str]:
    """Find the fields that hold only indices, such as token ids and class numbers."""
    uses: dict[Source, list[bool]] = defaultdict(list)  # whether each takes indices
    indices = set[Source]()

    def holds_indices(source: Source) -> bool:
        return source in indices or (bool(uses[source]) and all(uses[source]))

    for layer in reversed(network.layers):
        outputs = [Source(layer, k) for k in range(len(layer.output_dims))]
        gives_indices, function = all(map(holds_indices, outputs)), _function(layer)
        if isinstance(function, _MATCHES) and function.constant % 1 == 0:
            continue
        is_shift = isinstance(function, _SHIFTS) and function.constant % 1 == 0
        for k, source in enumerate(sources(layer)):
            keeps_all = is_shift or isinstance(function, _KEEP_ALL)
            if k in layer.index_inputs() or (gives_indices and keeps_all):
                indices.add(source)
            uses[source].append(gives_indices and isinstance(function, _KEEP_SOME))
    inputs = (x for x in network.layers if isinstance(x, Input))
    return {x.data_field for x in inputs if holds_indices(Source(x, 0))}


def _function(layer: Layer) -> object:
    return layer.operator if isinstance(layer, layers.OperatorLayer) else layer
