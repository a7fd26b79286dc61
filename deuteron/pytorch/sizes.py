"""What an export knows about sizes, in which the batch's is the only symbol.

A model's layers describe one sample, so every shape is taken at a batch of one. Looking at a batch
of `MANY` too shows which axis is the batch's, and whether an operation mixes samples.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from layers.dims import Dims

MANY = 3
BATCHES = 1, MANY
SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


class Unsupported(Exception):
    """An operation cannot be converted. The message says why."""


class MixesSamples(Unsupported):
    def __init__(self) -> None:
        super().__init__(
            "it mixes the samples of a batch, or depends on their number or order. Layers compute "
            "each sample by itself; leave a mean over the batch to loss=, and give a loss within "
            'the module reduction="none"'
        )


@dataclass(eq=False)
class Known:
    """A value that depends on no data and no weights, for a batch of one and for one of `MANY`."""

    one: Any
    many: Any

    def at(self, batch_size: int) -> Any:
        return self.one if batch_size == 1 else self.many


class BatchAxis(NamedTuple):
    """Where the batch lies. The axis flattens (`outer`, samples, the rest of its extent)."""

    axis: int
    outer: int = 1

    def by_sample(self, array: Any) -> Any:
        """View an array for `MANY` samples as one array for each."""
        before, after = array.shape[: self.axis], array.shape[self.axis + 1 :]
        apart = array.reshape(*before, self.outer, MANY, -1, *after)
        return apart.movedim(self.axis + 1, 0).reshape(MANY, *before, -1, *after)


def depends_on_data(size: Any) -> bool:
    """Whether it is one of the export's unbacked symbols, such as the result of `item()`."""
    symbols = size.node.expr.free_symbols if isinstance(size, SYMBOLS) else ()
    return any("u" in symbol.name for symbol in symbols)


def value_at(size: Any, batch_size: int) -> Any:
    if not isinstance(size, SYMBOLS):
        return size
    if depends_on_data(size):
        raise Unsupported("its shape depends on the data; compute with a mask and torch.where")
    return size.node.pytype(_substituted(size.node.expr, batch_size))


@functools.lru_cache(maxsize=4096)
def _substituted(expression: Any, batch_size: int) -> Any:
    return expression.subs(dict.fromkeys(expression.free_symbols, batch_size))


def shape_at(fake: Any, batch_size: int = 1) -> Dims:
    return tuple(value_at(n, batch_size) for n in fake.shape)


def batch_axes(fake: Any) -> list[BatchAxis]:
    """List the places that the batch may have in a tensor. One of a fixed shape has none."""
    one, many = shape_at(fake), shape_at(fake, MANY)
    axes = [k for k in range(len(one)) if one[k] != many[k]]
    if len(axes) > 1 or any(many[k] != MANY * one[k] for k in axes):
        raise MixesSamples
    return [BatchAxis(k, n) for k in axes for n in range(1, one[k] + 1) if one[k] % n == 0]
