"""What builds the layers for each of PyTorch's operations, by the operation's name.

A converter gets the `Operation`, and then its arguments in the order of its schema, with a `Tensor`
for each tensor. It computes a batch of one. It returns a Tensor or a layer with the right number of
entries, several for several results, or NotImplemented to have PyTorch's definition converted.
"""

from deuteron.pytorch.converters import (  # noqa: F401  (each enters its converters)
    attention,
    embeddings,
    entrywise,
    indexing,
    lookups,
    losses,
    norms,
    products,
    random,
    recurrent,
    reductions,
    views,
    windows,
)
from deuteron.pytorch.converters.registry import CONVERTERS, RANDOM, SHAPE_ONLY, SIZED

__all__ = ["CONVERTERS", "RANDOM", "SHAPE_ONLY", "SIZED"]
