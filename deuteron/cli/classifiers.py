"""The models that `deuteron train` knows by name."""

from __future__ import annotations

import argparse

from deuteron.cli.job import UserError
from deuteron.data.labelled import LabelledData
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
    MeanSquaredError,
    Pooling,
    Relu,
    Softmax,
)

CLASSIFIERS = ("mlp", "lenet")


def named_model(options: argparse.Namespace, data: LabelledData) -> Model:
    """A classifier, or for a regression the same network with a mean squared error."""
    if data.info.classes is None:
        prediction = _network(options, data, data.train.labels.shape[1])
        return Model(objective_function=MeanSquaredError(prediction, Input(data_field="responses")))
    labels = Input(data_field="labels")
    # A few classes are not worth splitting: whole samples need no message for the softmax.
    probabilities = Softmax(_network(options, data, len(data.info.classes)), name="probabilities")
    return Model(
        objective_function=CrossEntropy(probabilities, labels),
        metrics=[Metric(CategoricalAccuracy(probabilities, labels), name="accuracy", unit="%")],
    )


def _network(options: argparse.Namespace, data: LabelledData, outputs: int) -> Layer:
    """A perceptron. For "lenet", it stands behind two convolutions, each with its pooling."""
    layout, dims = f"{options.layout}_parallel", data.info.columns.dims
    if options.model == "lenet" and (len(dims) < 3 or min(dims[1:]) < 4):
        raise UserError(f"lenet takes images of at least 4×4, not {dims}; use --model mlp")
    hidden: Layer = Input(data_field="samples")
    for channels in (16, 32) if options.model == "lenet" else ():
        hidden = Relu(Convolution(hidden, out_channels=channels, kernel_size=5, padding=2))
        hidden = Pooling(hidden, pool_mode="max", pool_dims_i=2, pool_strides_i=2)
    for width in options.hidden or ([128] if options.model == "lenet" else [256, 128, 100]):
        hidden = FullyConnected(hidden, num_neurons=width, has_bias=True, data_layout=layout)
        hidden = Relu(hidden, data_layout=layout)
        hidden = Dropout(hidden, keep_prob=1 - options.dropout, data_layout=layout)
    return FullyConnected(hidden, num_neurons=outputs, has_bias=True, data_layout=layout)
