"""The models that `deuteron train` knows by name."""

from __future__ import annotations

import argparse

from deuteron.model import Model
from deuteron.objective import Metric
from layers import (
    CategoricalAccuracy,
    Convolution,
    CrossEntropy,
    Dropout,
    FullyConnected,
    Input,
    Layer,
    Pooling,
    Relu,
    Softmax,
)

CLASSIFIERS = ("mlp", "lenet")


def classifier(options: argparse.Namespace, num_classes: int) -> Model:
    """A perceptron. For "lenet", it stands behind two convolutions, each with its pooling."""
    layout = f"{options.layout}_parallel"
    hidden: Layer = Input(data_field="samples")
    labels = Input(data_field="labels")
    for channels in (16, 32) if options.model == "lenet" else ():
        hidden = Relu(Convolution(hidden, out_channels=channels, kernel_size=5, padding=2))
        hidden = Pooling(hidden, pool_mode="max", pool_dims_i=2, pool_strides_i=2)
    for width in options.hidden or ([128] if options.model == "lenet" else [256, 128, 100]):
        hidden = FullyConnected(hidden, num_neurons=width, has_bias=True, data_layout=layout)
        hidden = Relu(hidden, data_layout=layout)
        hidden = Dropout(hidden, keep_prob=1 - options.dropout, data_layout=layout)
    logits = FullyConnected(hidden, num_neurons=num_classes, has_bias=True, data_layout=layout)
    # A few classes are not worth splitting: whole samples need no message for the softmax.
    probabilities = Softmax(logits, name="probabilities")
    return Model(
        objective_function=CrossEntropy(probabilities, labels),
        metrics=[Metric(CategoricalAccuracy(probabilities, labels), name="accuracy", unit="%")],
    )
