"""Which weights, in which layout? LBANN's layers, each written once for every layout.

Reading order: `layer`, `weights`, `initializers`, then `learning.fully_connected` and any other
family. `graph` walks a graph of layers.
"""

import operators as _operators
from layers.activations.relu import Relu
from layers.activations.softmax import LogSoftmax, Softmax
from layers.graph import traverse_layer_graph
from layers.initializers import (
    ConstantInitializer,
    GlorotNormalInitializer,
    GlorotUniformInitializer,
    HeNormalInitializer,
    HeUniformInitializer,
    Initializer,
    LeCunNormalInitializer,
    LeCunUniformInitializer,
    NormalInitializer,
    UniformInitializer,
    ValueInitializer,
)
from layers.io.input import Input
from layers.layer import Layer
from layers.learning.fully_connected import FullyConnected
from layers.loss.accuracy import CategoricalAccuracy
from layers.loss.cross_entropy import CrossEntropy
from layers.loss.l2_norm2 import L2Norm2
from layers.loss.mean_error import MeanSquaredError
from layers.operator_layer import OperatorLayer
from layers.regularizers.dropout import Dropout
from layers.regularizers.layer_norm import LayerNorm
from layers.regularizers.layer_normalization import LayerNormalization
from layers.transform.sums import Sum
from layers.weights import Weights

__all__ = [
    "CategoricalAccuracy",
    "ConstantInitializer",
    "CrossEntropy",
    "Dropout",
    "FullyConnected",
    "GlorotNormalInitializer",
    "GlorotUniformInitializer",
    "HeNormalInitializer",
    "HeUniformInitializer",
    "Initializer",
    "Input",
    "L2Norm2",
    "Layer",
    "LayerNorm",
    "LayerNormalization",
    "LeCunNormalInitializer",
    "LeCunUniformInitializer",
    "LogSoftmax",
    "MeanSquaredError",
    "NormalInitializer",
    "OperatorLayer",
    "Relu",
    "Softmax",
    "Sum",
    "UniformInitializer",
    "ValueInitializer",
    "Weights",
    "traverse_layer_graph",
]

# Each built-in operator is also a layer of the same name.
_NAMED = {
    name: OperatorLayer.of(kind)
    for name, kind in _operators.Operator.registry.items()
    if kind.is_built_in()
}
globals().update(_NAMED)
__all__.extend(_NAMED)
