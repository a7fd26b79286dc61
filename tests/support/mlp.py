"""A small classifier, its data, and the same network in NumPy."""

import numpy as np

import deuteron as lbann

DIMS = {"samples": (7,), "labels": (3,)}


def classifier(layout="data_parallel", keep_prob=1.0, epochs=2, **options):
    """The layer of 2 neurons is narrower than most grids."""
    x, t = lbann.Input(data_field="samples"), lbann.Input(data_field="labels")
    same = {"data_layout": layout}
    h = lbann.Relu(lbann.FullyConnected(x, num_neurons=11, has_bias=True, name="a", **same), **same)
    h = lbann.Dropout(h, keep_prob=keep_prob, **same)
    h = lbann.FullyConnected(h, num_neurons=2, name="b", **same)
    logits = lbann.FullyConnected(h, num_neurons=3, has_bias=True, name="c", **same)
    y = lbann.Softmax(logits, name="y", **same)
    accuracy = lbann.Metric(lbann.CategoricalAccuracy(y, t, **same), name="accuracy", unit="%")
    loss = lbann.CrossEntropy(y, t, **same)
    return lbann.Model(epochs, lbann.traverse_layer_graph(x), (), loss, [accuracy], **options)


def samples(count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 7))
    return {"samples": x, "labels": np.eye(3)[x[:, :3].argmax(axis=1)]}


def probabilities(w, x):
    h = np.maximum(x @ w["a_linearity_weights"].T + w["a_bias_weights"], 0)
    logits = h @ w["b_linearity_weights"].T @ w["c_linearity_weights"].T + w["c_bias_weights"]
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def loss(w, batch):
    return -(batch["labels"] * np.log(probabilities(w, batch["samples"]))).sum(axis=1).mean()
