"""Exporting a model as an ONNX file, which other runtimes serve.

Reading order: `export` takes a model's layers one by one. Each has one of the `converters`, which
adds to a `graph`. That is made of `nodes`, into which `formulas` translates entry-wise functions.
`signature` chooses the file's inputs and outputs, `preprocessing` puts them in the data's own
terms, and `file` checks and writes the result. Only `file` needs the `onnx` package.
"""

from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.export import export_onnx
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value

__all__ = ["Graph", "Value", "converter", "export_onnx"]
