"""A converter for each built-in layer, by family. The `registry` finds them, and those of users."""

from deuteron.storage.onnx.converters import (  # noqa: F401  (importing registers them)
    attention,
    entrywise,
    images,
    indexing,
    learning,
    losses,
    normalization,
    reductions,
    shapes,
    sources,
)
