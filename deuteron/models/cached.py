"""The layers that care where a token stands, in forms that go on from earlier tokens.

All other layers of a language model treat each token by itself, and so serve as they are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import dnnlib
import layers
from distmat import DistTensor
from distmat.layout.layout import as_slices
from dnnlib.core.memory import aligned_bytes, view_of
from dnnlib.core.placeholder import Array
from dnnlib.kernels.cached_attention import attend_to_cache, extend_cache
from dnnlib.kernels.lookup import gather
from layers import Layer
from layers.math.rotary import rotate

_BY_TOKEN = (
    layers.ChannelwiseFullyConnected,
    layers.Dropout,
    layers.Embedding,
    layers.Identity,
    layers.Input,
    layers.OperatorLayer,
    layers.Relu,
    layers.Sum,
)


@dataclass
class Cache:
    """Room for the keys and values of this rank's samples and heads, at so many positions."""

    capacity: int
    device: str
    arrays: dict[tuple[str, int], Array] = field(default_factory=dict)

    def like(self, new: DistTensor, key: tuple[str, int]) -> Array:
        """Return the array that keeps such tensors. Its memory outlives any recording."""
        if key not in self.arrays:
            samples, _, heads, width = new.local.shape
            form = dnnlib.empty((samples, heads, self.capacity, width), new.dtype, "C")
            memory = aligned_bytes(form.nbytes, self.device)
            self.arrays[key] = view_of(memory, 0, form.shape, form.dtype, form.strides)
        return self.arrays[key]


class _Continuing:
    positions: Array  # of all new tokens, as (samples, tokens), on every rank
    cache: Cache

    def _positions_of(self, x: DistTensor) -> Array:
        return self.positions[as_slices(x.owned[:2])]


class _PositionEmbedding(_Continuing, layers.PositionEmbedding):
    def forward(self, x: DistTensor, y: DistTensor) -> None:
        samples, tokens, _ = x.local.shape
        dnnlib.copy(self._positions_of(x), own := dnnlib.empty((samples, tokens), "int64", "C"))
        table = self.table.tensor[None, :, as_slices(y.owned)[2]]
        found = y.local.reshape(1, samples * tokens, table.shape[2])
        gather(table, own.reshape(1, samples * tokens), found)
        dnnlib.entrywise(lambda x, p: x + p, x.local, y.local, out=y.local)


class _Rotary(_Continuing, layers.Rotary):
    def forward(self, x: DistTensor, y: DistTensor) -> None:
        rotate(x.local, self._positions_of(x), self.inverse_frequencies, y.local, self.interleaved)


class _Attention(_Continuing, layers.Attention):
    def forward(self, *tensors: DistTensor) -> None:
        q, k, v, y = tensors
        if math.prod(q.local.shape[2:-1]) * k.shape[2] != self.heads * k.local.shape[2]:
            raise ValueError(
                "its ranks divide a group of heads, so that they cannot keep keys of their own; "
                "give q the dims [tokens, key heads, group, features]"
            )
        if y.local.size:
            positions = self._positions_of(q)
            kept = self.cache.like(k, (self.name, 0)), self.cache.like(v, (self.name, 1))
            extend_cache(k.local, v.local, positions, *kept)
            scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
            queries, out = (x.local.reshape(*positions.shape, -1, x.shape[-1]) for x in (q, y))
            attend_to_cache(scale, queries, positions, *kept, out)


_CONTINUING: dict[type[Layer], type[Layer]] = {
    layers.Attention: _Attention,
    layers.PositionEmbedding: _PositionEmbedding,
    layers.Rotary: _Rotary,
}


def continuing(layer: Layer, positions: Array, cache: Cache) -> Layer:
    """Return an unlinked copy of a user's layer, for new tokens at these positions."""
    twin: Any = layer.stand_in(_CONTINUING.get(type(layer), type(layer)), "")
    twin.name, twin.parents, twin.children, twin.hint_layer = layer.name, [], [], None
    twin.positions, twin.cache = positions, cache
    return twin  # type: ignore[no-any-return]


def require_causal(layer: Layer) -> None:
    """Raise unless it is known that the layer shows a token only itself and those before it."""
    if isinstance(layer, layers.LayerNorm | layers.RMSNorm):
        is_causal = layer.start_dim % len(layer.input_dims[0]) > 0
    elif type(layer) is layers.Attention:
        is_causal = layer.causal and len(layer.parents) == 3
    else:
        is_causal = type(layer) in _CONTINUING or isinstance(layer, _BY_TOKEN)
    if not is_causal:
        raise ValueError(
            f"generate cannot run the {layer.label} a token at a time. It takes embeddings, "
            "ChannelwiseFullyConnected, entry-wise layers, norms of each token, Rotary, and causal "
            "Attention without a mask; for other models, call predict for each token"
        )
