"""Embeddings, and bags of them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from deuteron import api as lbann
from deuteron.pytorch.converters.entrywise import where
from deuteron.pytorch.converters.lookups import looked_up
from deuteron.pytorch.converters.reductions import first_extreme, reduced
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.parameters import Parameter
from deuteron.pytorch.sizes import BATCHES, Unsupported
from deuteron.pytorch.tensors import Tensor, entrywise


@converts("embedding")
def _embedding(call: Operation, table: Tensor, index: Tensor, *rest: Any) -> Tensor:
    padding, by_count, _ = rest
    if by_count:
        raise Unsupported("scale_grad_by_freq is not supported")
    parameter, (count, width) = table.source, table.shape
    is_own = isinstance(parameter, Parameter) and parameter.shape == table.shape
    if is_own and table.is_contiguous and not parameter.is_flat:
        sizes: Any = {"num_embeddings": count, "embedding_dim": width, "check_indices": True}
        layer = lbann.Embedding(index.layer(), weights=parameter.weights("table"), **sizes)
        y = Tensor.of(layer, (*index.shape, width))
    else:
        y = looked_up(table, index)
    if padding < 0:
        return y
    # Embedding's own `padding_idx` would zero the row, and a pretrained one need not be zero.
    index = index.reshaped((*index.shape, 1))
    return entrywise(lambda i, y: where(i == padding, lbann.StopGradient(y), y), index, y)


@converts("embedding_bag")
def _bags(call: Operation, table: Tensor, index: Tensor, offsets: Tensor, *rest: Any) -> Any:
    by_count, mode, _, factors, _, padding = (*rest, None)[:6]
    bags, width = call.shape
    length = index.size // bags
    is_even = offsets.known and all(
        offsets.known.at(n).tolist() == list(range(0, len(offsets.known.at(n)) * length, length))
        for n in BATCHES
    )
    if not is_even or bags * length != index.size:
        raise Unsupported("pass the bags as rows, padded with padding_idx, and no offsets")
    rows = _embedding(call, table, index, -1, by_count, False).layer(bags, length, width)
    rows = rows * factors.layer(bags, length, 1) if factors else rows
    counts: Any = index.layer(bags, length, 1) != (-1 if padding is None else padding)
    if mode == 2:  # the maximum; 0 is the sum, and 1 the mean
        top = first_extreme(where(counts, rows, -math.inf), "max")[0]
        y = where(reduced(counts, "max"), top, 0)
    else:
        y = reduced(where(counts, rows, 0), "sum")
        y = y / lbann.MaxConstant(reduced(counts, "sum"), constant=1) if mode else y
    return replace(Tensor.of(y, call.shape), batch=index.batch)
