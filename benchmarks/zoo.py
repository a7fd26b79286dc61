"""Models that favour different layouts, each with the ways that a person would place it by hand.

A builder takes the way, or None to leave all open, and returns the model and a mini-batch.
"""

from functools import partial

import numpy as np

import deuteron as lbann

MODEL = {"data_layout": "model_parallel"}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def regression(y, x, **options):
    target = lbann.Input(data_field="responses", dims=y.shape, **options)
    model = lbann.Model(objective_function=lbann.MeanSquaredError(y, target, **options))
    return model, {"samples": x, "responses": normal(len(x), *y.shape)}


def dense(h, widths, way):
    for k, width in enumerate(widths):
        options = MODEL if way == "model" else {}
        if way == "stages":
            options = {"grid_tag": 1 + 2 * k // len(widths)}
        h = lbann.Relu(lbann.FullyConnected(h, num_neurons=width, **options), **options)
    return h, options


def perceptron(batch, widths, way):
    x = lbann.Input(data_field="samples", dims=widths[0], **MODEL if way == "model" else {})
    y, options = dense(x, widths[1:], way)
    return regression(y, normal(batch, widths[0]), **options)


def convnet(batch, dims, channels, widths, way, norm=False):
    split = {"parallel_strategy": {"height_groups": 2}} if way == "split" else {}
    h = lbann.Input(data_field="samples", dims=dims, **split)
    for count in channels:
        h = lbann.Convolution(h, out_channels=count, kernel_size=3, padding=1, **split)
        h = lbann.Relu(lbann.BatchNormalization(h, **split) if norm else h, **split)
        h = lbann.Pooling(h, pool_mode="max", pool_dims_i=2, pool_strides_i=2, **split)
    y, options = dense(h, widths, "model" if way == "head" else None)
    return regression(y, normal(batch, *dims), **options)


def transformer(batch, tokens, width, depth, way):
    def split(axis):
        ways = {"megatron": {f"{axis}_groups": 2}, "tokens": {"channel_groups": 2}}
        return {"parallel_strategy": ways.get(way, {}), "grid_tag": tag}

    def linear(x, dims, axis):
        options = split(axis) | {"row_parallel": way == "megatron" and axis == "channel"}
        return lbann.ChannelwiseFullyConnected(x, output_channel_dims=dims, **options)

    def norm(x):
        return lbann.LayerNorm(x, start_dim=1, scale=True, **split("channel"))

    tag = None
    h = lbann.Input(data_field="samples", dims=(tokens, width), **split("channel"))
    for k in range(depth):
        tag = 1 + 2 * k // depth if way == "stages" else None
        x = norm(h)
        qkv = [linear(x, (width // 64, 64), "height") for _ in "qkv"]
        y = linear(lbann.Attention(qkv, causal=True, **split("height")), width, "channel")
        h = lbann.Add(h, y, **split("channel"))
        y = lbann.Gelu(linear(norm(h), 4 * width, "width"), **split("width"))
        h = lbann.Add(h, linear(y, width, "channel"), **split("channel"))
    return regression(h, normal(batch, tokens, width), **split("channel"))


_DENSE, _ATTENDING = ("data", "model", "stages"), ("data", "megatron", "tokens", "stages")

ZOO = {
    "Perceptron, 0.5 M weights, batch 32": (partial(perceptron, 32, [256, 1024, 256]), _DENSE),
    "Perceptron, 17 M weights, batch 16": (
        partial(perceptron, 16, [1024, 4096] * 2 + [1024]),
        _DENSE,
    ),
    "Perceptron, 4 M weights, batch 256": (partial(perceptron, 256, [1024] * 5), _DENSE),
    "Perceptron, narrow, batch 4,096": (partial(perceptron, 4096, [128] * 7), _DENSE),
    "Convolutions and a large head, batch 16": (
        partial(convnet, 16, (3, 32, 32), (32, 64), (2048, 2048, 10)),
        ("data", "head", "split"),
    ),
    "Convolutions with batch norm, batch 32": (
        partial(convnet, 32, (3, 32, 32), (64, 128, 256), (10,), norm=True),
        ("data", "head", "split"),
    ),
    "One 64³ sample": (partial(convnet, 1, (4, 64, 64, 64), (16, 32, 64), (4,)), ("data", "split")),
    "Transformer, 13 M weights, 1 text of 64": (partial(transformer, 1, 64, 512, 4), _ATTENDING),
    "Transformer, 1.6 M weights, 1 text of 1,024": (
        partial(transformer, 1, 1024, 256, 2),
        _ATTENDING,
    ),
    "Transformer, 0.8 M weights, 32 texts of 64": (
        partial(transformer, 32, 64, 128, 4),
        _ATTENDING,
    ),
}

HEAVY = {
    "Perceptron, 50 M weights, batch 2,048": (partial(perceptron, 2048, [2048] * 13), _DENSE),
    "Transformer, 16 texts of 512": (partial(transformer, 16, 512, 256, 6), _ATTENDING),
    "Convolutions with batch norm, 16 images of 256²": (
        partial(convnet, 16, (3, 256, 256), (32, 128, 512), (10,), norm=True),
        ("data",),
    ),
}
