"""Attention, whether it is one operation or written out as two products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from deuteron import api as lbann
from deuteron.pytorch.converters.entrywise import where
from deuteron.pytorch.converters.products import as_matrix, product
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.sizes import Unsupported
from deuteron.pytorch.tensors import Tensor, entrywise

_HIDDEN = -1e9  # a score this low has no weight beside an ordinary one


@converts("matmul mm bmm mv dot")
def _matmul(call: Operation, a: Tensor, b: Tensor) -> Tensor:
    a.within_sample(-1)
    return _written_attention(a, b) or product(as_matrix(a, -1), as_matrix(b, 0))


@converts("scaled_dot_product_attention")
def _attention_call(
    call: Operation, *args: Any, scale: Any = None, enable_gqa: bool = False
) -> Any:
    q, k, v, mask, p, causal = args
    if p and call.in_evaluation_too:
        raise Unsupported("pass dropout_p=0 outside training, where PyTorch would go on dropping")
    if mask is not None and mask.dtype == torch.bool:
        mask = _additive(mask, hides=False)
    return _attention(q, k, v, mask, 1 - p, causal, scale)


def _additive(mask: Tensor, hides: bool) -> Tensor:
    if mask.array is not None:
        return Tensor.constant(np.where(mask.array.astype(bool) == hides, -math.inf, 0))
    return entrywise(lambda m: where(m, *(-math.inf, 0)[:: 1 if hides else -1]), mask)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, keep: float, causal: bool, scale: Any
) -> Tensor:
    """Attend with (..., tokens, features). All axes ahead of those are heads to the layer."""
    for x in (q, k, v):
        x.within_sample(-1, -2)
    q, k, v = (x.reshaped((1,) * (3 - x.ndim) + x.shape) for x in (q, k, v))
    ahead = np.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    key_heads = max(k.shape[-3], v.shape[-3])
    heads, queries, keys = max(q.shape[-3], key_heads), q.shape[-2], k.shape[-2]
    parents = []
    for x, count in ((q, heads), (k, key_heads), (v, key_heads)):
        x = x.expanded((*ahead, count, *x.shape[-2:]))
        by_token = x.permuted([-2, *range(x.ndim - 2), -1])
        parents.append(by_token.layer(x.shape[-2], math.prod(ahead) * count, x.shape[-1]))
    if mask is not None and mask.array is not None:
        is_seen = np.broadcast_to(mask.array == 0, (*mask.shape[:-2], queries, keys))
        is_causal = (is_seen == np.tri(queries, keys)).all() and (mask.array <= _HIDDEN)[
            mask.array != 0
        ].all()
        mask, causal = None if is_causal or is_seen.all() else mask, causal or bool(is_causal)
    if mask is None and causal and queries != keys:
        mask = Tensor.constant(0)  # with which the layer aligns the first query and key
    if mask is not None:
        mask = mask.expanded((*ahead, heads, queries, keys)).compact()
        if math.prod(mask.shape[:-2]) > 1:
            mask = mask.expanded((*ahead, heads, *mask.shape[-2:]))
        parents.append(mask.layer(math.prod(mask.shape[:-2]), *mask.shape[-2:]))
    layer = lbann.Attention(
        parents, causal=causal, scale=scale, keep_prob=keep, additive=mask is not None
    )
    y = Tensor.of(layer, (queries, *ahead, heads, v.shape[-1]))
    return y.permuted([*range(1, y.ndim - 1), 0, -1])


def _written_attention(weights: Tensor, v: Tensor) -> Tensor | None:
    """Recognise dropout(softmax(scale·q·kᵀ + masks))·v, whose scores then need not be stored."""
    keep, scale, masks = 1.0, 1.0, list[Tensor]()
    name, args, _ = weights.origin
    if name == "dropout":
        keep, (name, args, _) = 1 - args[1], args[0].origin
    if name != "softmax" or args[1] not in (-1, weights.ndim - 1) or min(weights.ndim, v.ndim) < 2:
        return None
    scores = args[0]
    while scores.shape == weights.shape:
        name, args, options = scores.origin
        if name in ("matmul", "bmm") and min(x.ndim for x in args) > 1:
            q, keys = args
            if not q.shape[:-2] == keys.shape[:-2] == v.shape[:-2] or not keep or v.shape[-2] == 1:
                return None
            if any(x.batch and x.batch.axis >= x.ndim - 2 for x in (q, keys, v)):
                return None
            mask = _total(masks)
            return _attention(q, keys.swapped(-1, -2), v, mask, keep, False, scale)
        if options or len(args) < 2:
            return None
        scores, other = args[:2]
        number = getattr(other, "number", other)
        if name in ("mul", "div") and isinstance(number, int | float) and number > 0:
            scale *= number if name == "mul" else 1 / number
        elif name == "add" and isinstance(other, Tensor):
            masks.append(other if scale == 1 else entrywise(lambda m, s=scale: m * s, other))
        elif name == "masked_fill" and _hides(other, getattr(args[2], "number", args[2]), scale):
            masks.append(_additive(other, hides=True))
        else:
            return None
    return None


def _hides(mask: Tensor, value: Any, scale: float) -> bool:
    """Whether filling in this value is masking. A finite one is not, if it may fill a whole row."""
    if value is None or value == -math.inf:
        return value is not None
    return mask.array is not None and value * scale <= _HIDDEN and not mask.array.all(-1).any()


def _total(masks: list[Tensor]) -> Tensor | None:
    if len(masks) < 2:
        return masks[0] if masks else None
    return entrywise(lambda *terms: sum(terms[1:], terms[0]), *masks)
