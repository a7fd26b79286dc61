"""Checking a graph, and writing it through the `onnx` package."""

from __future__ import annotations

import importlib.metadata
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deuteron.storage.onnx.nodes import OPSET, Node, Value, needed_for
from distmat.io.files import replacing, write_file

try:
    import onnx
    from onnx import helper, numpy_helper
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "export_onnx needs the onnx package; run `pip install onnx`", name=error.name
    ) from error

MOST_BYTES = 2**31 - 1
"""The limit of a protobuf message. A larger model keeps its weights in a second file."""

_SMALL = 1024  # bytes of a constant that may be a shape, whose values the checker must see
_PAGE = 2**16  # runtimes map weights that start at a multiple of it, and need not read them


def write(
    path: Path,
    name: str,
    inputs: Sequence[Value],
    outputs: Mapping[str, Value],
    metadata: Mapping[str, Any],
) -> None:
    """Write the graph between these inputs and outputs. No file is replaced until all are whole."""
    model, large = _without_large_constants(name, inputs, outputs)
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    _check(model, large)
    size = model.ByteSize() + sum(array.nbytes + _SMALL for array in large.values())

    def write_one(draft: Path) -> None:
        model.graph.initializer.extend(numpy_helper.from_array(x, key) for key, x in large.items())
        draft.write_bytes(model.SerializeToString())

    def write_two(draft: Path) -> None:
        data = path.with_name(f"{path.name}.data")
        with replacing(data) as data_draft, data_draft.open("wb") as file:
            model.graph.initializer.extend(_external(large, file, data.name))
            draft.write_bytes(model.SerializeToString())

    write_file(path, write_one if size <= MOST_BYTES else write_two)


def _without_large_constants(
    name: str, inputs: Sequence[Value], outputs: Mapping[str, Value]
) -> tuple[Any, dict[str, Any]]:
    values = needed_for([*inputs, *outputs.values()])
    nodes = list({id(x.node): x.node for x in values if x.node}.values())
    names = _names(inputs, outputs, [*values, *(y for node in nodes for y in node.outputs)])

    def node_proto(node: Node) -> Any:
        attributes = {
            key: helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value
            for key, value in node.attributes.items()
        }
        reads, writes = [names[x] if x else "" for x in node.inputs], map(names.get, node.outputs)
        return helper.make_node(node.op, reads, list(writes), node.outputs[0].name, **attributes)

    def described(values: Iterable[Value]) -> list[Any]:
        return [
            _info(names[x], x.dtype, [] if x.dims is None else ["batch", *x.dims]) for x in values
        ]

    arrays = {names[x]: x.array for x in values if x.array is not None}
    large = {key: x for key, x in arrays.items() if x.nbytes > _SMALL and x.dtype.kind != "U"}
    ends = {*inputs, *outputs.values()}
    graph = helper.make_graph(
        list(map(node_proto, nodes)),
        name,
        described(inputs),
        described(outputs.values()),
        [numpy_helper.from_array(x, key) for key, x in arrays.items() if key not in large],
        value_info=described(x for x in values if x.node and x.dims and x not in ends),
    )
    model = helper.make_model_gen_version(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="deuteron",
        producer_version=importlib.metadata.version("deuteron"),
    )
    return model, large


def _names(
    inputs: Sequence[Value], outputs: Mapping[str, Value], others: Sequence[Value]
) -> dict[Value, str]:
    """Give each value a name of its own. Inputs and outputs keep theirs, and weights give way."""
    names = {x: x.name for x in inputs} | {y: name for name, y in outputs.items()}
    taken = set(names.values())
    for value in (x for x in others if x not in names):
        name = value.name
        while name in taken:
            name += "_"
        names[value] = name
        taken.add(name)
    return names


def _info(name: str, dtype: np.dtype[Any], shape: Sequence[int | str]) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _check(model: Any, large: Mapping[str, Any]) -> None:
    """Check all types and shapes. Large constants stand in as inputs, and so are not copied."""
    (twin := onnx.ModelProto()).CopyFrom(model)
    twin.graph.input.extend(_info(name, x.dtype, x.shape) for name, x in large.items())
    try:
        onnx.checker.check_model(twin, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(
            "a converter has made nodes that ONNX refuses; correct that of the layer whose name "
            f"the first node starts with: {error}"
        ) from None


def _external(arrays: Mapping[str, Any], file: Any, location: str) -> Iterable[Any]:
    """Write the arrays into the file, and yield tensors that tell where they lie."""
    for name, array in arrays.items():
        offset = file.seek(file.tell() + -file.tell() % _PAGE)
        file.write(np.ascontiguousarray(array).data)
        tensor = onnx.TensorProto(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        for key, value in ("location", location), ("offset", offset), ("length", array.nbytes):
            tensor.external_data.add(key=key, value=str(value))
        yield tensor
