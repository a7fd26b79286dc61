"""Computing only the tokens that a model reads.

A classifier such as BERT or ViT keeps one token of its last block. Of that block, only the keys and
values need the other tokens. So the slice moves up through all that works token by token::

    before   x ─► q, attention, MLP, norm ─► [0:1]
    after    x ─► [0:1] ─► q, attention, MLP, norm

It stops where anything else reads a result, so no output and no gradient changes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import layers
from layers import Layer
from layers.arrays.shapes import dims_of
from layers.dims import parsed_index
from layers.graph import after_dependencies

_ENTRYWISE = layers.OperatorLayer, layers.Dropout, layers.TrainingSwitch


def narrow(outputs: Sequence[Layer], unused_name: Callable[[str], str]) -> None:
    """Move each slice of a sample's first axis up, where that saves a product."""
    ordered = after_dependencies(outputs)
    hints = {layer.hint_layer for layer in ordered}
    for end in ordered:
        if isinstance(end, layers.StridedSlice) and _picks_tokens(end):
            region = _region(end, hints)
            if any(isinstance(layer, layers.ChannelwiseFullyConnected) for layer in region):
                _move(end, region, unused_name)


def _picks_tokens(layer: layers.StridedSlice) -> bool:
    (before,), parts = (x.shape for x in layer.parents), parsed_index(layer.index)
    is_plain = all(isinstance(part, slice) and (part.step or 1) > 0 for part in parts)
    return is_plain and layer.shape[0] < before[0] and layer.shape[1:] == before[1:]


def _token_inputs(layer: Layer) -> Sequence[int]:
    """List the inputs of which a token of the output needs only that same token."""
    dims = [parent.shape for parent in layer.parents]
    if isinstance(layer, layers.Attention):
        is_one_mask = all(len(mask) == 1 or mask[-2] == 1 for mask in dims[3:])
        return [0] if is_one_mask and not layer.causal else []
    if isinstance(layer, layers.LayerNorm | layers.RMSNorm):
        return [0] if layer.start_dim % len(layer.shape) else []
    if isinstance(layer, layers.ChannelwiseFullyConnected | layers.Reshape):
        return [0] if layer.shape[0] == dims[0][0] else []
    return range(len(dims)) if isinstance(layer, _ENTRYWISE) and {*dims} == {layer.shape} else []


def _region(end: Layer, hints: set[Layer | None]) -> dict[Layer, Sequence[int]]:
    """Find the layers whose other tokens nobody needs, each with its `_token_inputs`."""
    region: dict[Layer, Sequence[int]] = {end: [0]}
    waiting = list(end.parents)
    while waiting:
        layer = waiting.pop()
        uses = ((c, k) for c in layer.children for k, p in enumerate(c.parents) if p is layer)
        is_spare = layer not in hints and all(k in region.get(c, ()) for c, k in uses)
        if is_spare and layer not in region and (inputs := _token_inputs(layer)):
            region[layer] = inputs
            waiting += layer.parents
    return region


def _move(
    end: layers.StridedSlice, region: dict[Layer, Sequence[int]], unused_name: Callable[[str], str]
) -> None:
    reshapes = {x: (end.shape[0], *x.shape[1:]) for x in region if isinstance(x, layers.Reshape)}
    tokens, end.index = end.index.split(",")[0], ":"
    for reshape, dims in reshapes.items():
        reshape.dims = dims
    slices: dict[Layer, Layer] = {}
    for layer, k in ((layer, k) for layer, inputs in region.items() for k in inputs):
        if (parent := layer.parents[k]) not in region:
            if parent not in slices:
                name = unused_name(f"{parent.name}.tokens")
                slices[parent] = layers.StridedSlice(parent, index=tokens, name=name)
            parent.children.remove(layer)
            layer.parents[k] = slices[parent]
            slices[parent].children.append(layer)
    dims_of(end, afresh=True)
