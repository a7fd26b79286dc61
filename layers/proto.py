"""A layer's stored form: `lbann_data.Layer`, with a sub-message named after the layer's kind."""

from __future__ import annotations

import re
import zlib
from dataclasses import replace
from functools import cache
from typing import Any

from google.protobuf import any_pb2, wrappers_pb2

import layers
from layers.layer import Layer
from layers.operator_layer import OperatorLayer
from operators import DataType, Operator
from operators.datatype import as_datatype
from operators.proto import operator_message
from operators.schema import Field, argument_fields, message_class

_AXES = ("sample", "depth", "height", "width", "channel", "filter")
_STRATEGY_KEYS = [f"{axis}_{what}" for axis in _AXES for what in ("groups", "splits")]
_STRATEGY_KEYS += ["replications", "procs_per_replica"]
_STRATEGY = tuple(Field(key, number, int) for number, key in enumerate(_STRATEGY_KEYS, 1))

# The arguments that LBANN writes as `name { value: v }`.
_WRAPPED = {("LayerNorm", "epsilon"): wrappers_pb2.DoubleValue}

_OPTIONS = (
    Field("name", 1, str),
    Field("parents", 2, str, repeated=True),
    Field("children", 3, str, repeated=True),
    Field("weights", 4, str, repeated=True),
    Field("device_allocation", 5, str),
    Field("datatype", 6, DataType),
    Field("hint_layer", 10, str),
    Field("data_layout", 11, str),
    Field("parallel_strategy", 12, message_class("ParallelStrategy", _STRATEGY)),
    Field("custom", 19, any_pb2.Any, oneof="layer_type"),  # a layer of the user's own
)


@cache
def _built_in() -> dict[type[Layer], str]:
    """Each kind's field name. The layers that are named after operators are stored as those."""
    kinds = (kind for kind in vars(layers).values() if isinstance(kind, type))
    return {
        kind: re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower()
        for kind in kinds
        if issubclass(kind, Layer) and kind is not Layer and not hasattr(kind, "operator_class")
    }


@cache
def layer_message() -> Any:
    # A number that comes from the name stays the same when kinds are added.
    kinds = (
        Field(name, 2**15 + zlib.crc32(name.encode()) % 2**28, _arguments(kind), oneof="layer_type")
        for kind, name in _built_in().items()
    )
    return message_class("Layer", (*_OPTIONS, *kinds))


def _arguments(kind: type[Layer]) -> Any:
    """Every field is optional, so that an explicit 0 is not taken for the default."""
    fields = argument_fields(kind.arguments.values(), True, {Operator: operator_message()})
    fields = tuple(replace(f, kind=_WRAPPED.get((kind.__name__, f.name), f.kind)) for f in fields)
    return message_class(f"{kind.__name__}Arguments", fields)


def to_proto(layer: Layer) -> Any:
    layer.check_arguments()
    message = layer_message()(
        name=layer.name,
        parents=[parent.name for parent in layer.parents],
        children=[child.name for child in layer.children],
        weights=[weights.name for weights in layer.weights],
        device_allocation=layer.device,
        datatype=as_datatype(layer.datatype),
        hint_layer=layer.hint_layer and layer.hint_layer.name,
        data_layout=layer.data_layout,
        parallel_strategy=layer.parallel_strategy or None,
    )
    kind = OperatorLayer if hasattr(layer, "operator_class") else type(layer)
    values = {name: getattr(layer, name) for name in kind.arguments}
    given = {
        name: _stored(kind, name, value)
        for name, value in values.items()
        if value != kind.arguments[name].default
    }
    if kind in _built_in():
        getattr(message, _built_in()[kind]).CopyFrom(_arguments(kind)(**given))
    else:
        message.custom.Pack(_arguments(kind)(**given))
    return message


def _stored(kind: type[Layer], name: str, value: Any) -> Any:
    if kind.arguments[name].kind is Operator:
        return [op.to_proto() for op in value]
    return {"value": value} if (kind.__name__, name) in _WRAPPED else value
