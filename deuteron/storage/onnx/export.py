"""`export_onnx`: from a model on any grid to one file."""

from __future__ import annotations

import importlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deuteron.engine.network import Network
from deuteron.engine.passes import Delivery, Source, deliveries
from deuteron.runtime.model import BaseModel
from deuteron.storage import store
from deuteron.storage.onnx.converters.registry import converter_for
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from deuteron.storage.onnx.preprocessing import Preprocessing
from deuteron.storage.onnx.signature import default_outputs, index_fields
from distmat.comm.replicas import require_same
from distmat.comm.verdict import failing_together
from distmat.io.files import check_suffix
from layers import Input, Layer, TrainingSwitch
from layers.graph import after_dependencies
from layers.naming import as_list, blaming


def export_onnx(
    model: BaseModel, path: Path, outputs: str | Layer | Iterable[str | Layer] | None = None
) -> None:
    """Write what the outputs need of a model, in evaluation mode and with its present weights.

    Every rank calls it, and rank 0 writes. An error is raised on all.
    """
    network, info = model.current_session().network, model.data_info
    comm, path = network.grid.comm, path.expanduser()
    with failing_together(comm):
        check_suffix(path, ".onnx")
        wanted = _chosen(network, outputs, info)
        used = set(after_dependencies(wanted, lambda x: [d.source.layer for d in _reads(x)]))
        needed = [layer for layer in network.layers if layer in used]
        for layer in (layer for layer in needed if layer.objection):
            raise ValueError(layer.objection)
        if comm.rank == 0:
            file = importlib.import_module("deuteron.storage.onnx.file")  # it needs `onnx`
            with blaming(f"exporting to {path}"):
                if path.exists():  # a new file in a checkpoint harms nothing
                    store.refuse_inside(path)
    require_same(comm, {"the outputs to export": sorted(x.position for x in wanted)})
    arrays = {}
    for weights in dict.fromkeys(w for layer in needed for w in layer.weights):
        array = weights.gathered(weights.values)
        if comm.rank == 0:
            arrays[weights] = array
    with failing_together(comm):
        if comm.rank == 0:
            graph = Graph(network.dtype, arrays)
            data = Preprocessing(graph, info, index_fields(network))
            values = _converted(graph, needed, _fields(graph, data, needed))
            results = {x.name: data.output(x, values[Source(x, 0)]) for x in wanted}
            results = _apart(graph, data.inputs, results)
            file.write(path, model.name, data.inputs, results, data.metadata)


def _chosen(network: Network, outputs: Any, data_info: Mapping[str, Any]) -> list[Layer]:
    if outputs is None:
        return default_outputs(network, data_info)
    if not (given := as_list(outputs)):
        raise ValueError("outputs is empty; name a layer, or leave it out")
    return list(dict.fromkeys(map(network.find, given)))


def _reads(layer: Layer) -> list[Delivery]:
    """List the inputs that a layer needs outside training."""
    return deliveries(layer)[isinstance(layer, TrainingSwitch) :]


def _fields(graph: Graph, data: Preprocessing, needed: Sequence[Layer]) -> dict[str, Value]:
    """Make the inputs, "samples" first, and take the batch size from them."""
    readers = defaultdict(list)
    for layer in (layer for layer in needed if isinstance(layer, Input)):
        readers[layer.data_field].append(layer)
    names = sorted(readers, key=lambda name: name != "samples")
    fields = {name: data.field(name, readers[name]) for name in names}
    if fields:
        graph.batch_size = graph.op("Shape", data.inputs[0], end=1)
    else:  # as for a generator, which starts from noise
        data.inputs.append(Value("batch_size", np.dtype(np.int64)))
        graph.batch_size = graph.op("Reshape", data.inputs[0], [1])
    return fields


def _converted(
    graph: Graph, needed: Sequence[Layer], fields: Mapping[str, Value]
) -> dict[Source, Value]:
    """Convert each layer, and then raise one error for all that cannot be."""
    values: dict[Source, Value] = {}
    refused = defaultdict(list)
    for layer in needed:
        graph.scope, graph.dtype = layer.name, layer.dtype
        inputs = [graph.cast(values[x.source], x.dtype) for x in _reads(layer)]
        try:
            with blaming(layer.label):
                results = _outputs_of(graph, layer, inputs, fields)
        except NotImplementedError as error:
            reason = str(error).removeprefix(f"{layer.label}: ")
            refused[type(layer).__name__, reason].append(layer.name)
            results = [Value("", layer.output_dtype, dims) for dims in layer.output_dims]
        values |= {Source(layer, k): y for k, y in enumerate(results)}
    if refused:
        lines = [f"  {kind} {', '.join(map(repr, x))}: {why}" for (kind, why), x in refused.items()]
        remedy = (
            "Register a converter for each class with deuteron.storage.onnx.converter, or name "
            "outputs that do not need them."
        )
        raise NotImplementedError("\n".join(["these layers cannot be exported:", *lines, remedy]))
    return values


def _outputs_of(
    graph: Graph, layer: Layer, inputs: Sequence[Value], fields: Mapping[str, Value]
) -> list[Value]:
    if isinstance(layer, Input):
        found: Any = graph.reshape(fields[layer.data_field], layer.output_dims[0])
    else:
        found = converter_for(type(layer))(graph, layer, *inputs)
    results, count = as_list(found), len(layer.output_dims)
    if len(results) != count or not all(isinstance(y, Value) for y in results):
        raise TypeError(f"its converter must return {count} Value(s) of the graph, not {found!r}")
    results = [graph.cast(y, layer.output_dtype) for y in results]
    for y, dims in zip(results, layer.output_dims, strict=True):
        if y.dims not in (None, dims):
            raise ValueError(f"its converter gives the dims {list(y.dims or ())}, not {list(dims)}")
        y.dims = dims
    return results


def _apart(graph: Graph, inputs: Sequence[Value], outputs: Mapping[str, Value]) -> dict[str, Value]:
    """Give each output a value of its own, which can then take its name."""
    for name, count in Counter([*(x.name for x in inputs), *outputs]).items():
        if count > 1:
            raise ValueError(
                f"two of the file's inputs and outputs would be named {name!r}; rename the layer "
                "or the column, or export an Identity of that layer"
            )
    apart: dict[str, Value] = {}
    for name, y in outputs.items():
        while y.node is None or y in apart.values():
            y, y.dims = graph.op("Identity", y), y.dims
        apart[name] = y
    return apart
