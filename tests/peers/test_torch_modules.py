import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional as F

import deuteron as lbann
from deuteron import models, modules
from deuteron.models.resnet import BasicBlock, BottleneckBlock
from tests.support.grids import on_grid

pytestmark = pytest.mark.usefixtures("reference_backend")


def run(build, dims):
    """Inputs, random weights, output and gradients of Σy² for 3 samples on 4 ranks."""
    rng = np.random.default_rng(0)
    batch = {f"x{i}": rng.normal(size=(3, *d)) for i, d in enumerate(dims)}

    def work(grid):
        y = build(*(lbann.Input(data_field=f"x{i}", dims=d) for i, d in enumerate(dims)))
        model, rng = lbann.Model(objective_function=lbann.L2Norm2(y)), np.random.default_rng(1)
        model.setup(3, grid=grid, dtype="float64")
        w = {name: a for name, a in model.get_weights().items() if name != "mask"}
        model.set_weights({name: a + rng.uniform(-0.3, 0.3, a.shape) for name, a in w.items()})
        return model.get_weights(), model.predict(batch, y), model.gradients(batch)[1]

    w, y, gradients = on_grid((2, 2), work)[-1]
    w = {name: torch.tensor(a, requires_grad=name in gradients) for name, a in w.items()}
    return list(map(torch.tensor, batch.values())), w, y, gradients


def compare(build, peer, dims):
    """`peer(weights, *inputs, training)` is the same computation in PyTorch."""
    xs, w, y, gradients = run(build, dims)
    assert_allclose(y, peer(w, *xs, training=False).detach(), rtol=1e-10, atol=1e-12)
    (peer(w, *xs, training=True).square().sum() / 3).backward()
    assert gradients.keys() == {name for name in w if "running" not in name} - {"mask"}
    for name, gradient in gradients.items():
        assert_allclose(gradient, w[name].grad, rtol=1e-10, atol=1e-12, err_msg=name)


def call(module, parameters, *args, **kwargs):
    return torch.func.functional_call(module.double(), parameters, args, kwargs, strict=True)


@pytest.mark.parametrize("layout", ["data_parallel", "model_parallel"])
def test_lstm_matches_pytorch(layout):
    def build(h, c, *xs):
        cell, state, outputs = modules.LSTMCell(5, name="m", data_layout=layout), (h, c), []
        for x in xs:
            y, state = cell(x, state)
            outputs.append(y)
        return lbann.Concatenation(outputs, state[1])

    def peer(w, h, c, *xs, training):
        rows = torch.arange(20).view(4, 5)[[2, 1, 0, 3]].flatten()  # g, f, i, o → i, f, g, o
        matrix, bias = w["m_matrix"][rows], w["m_bias"][rows]
        given = {"weight_ih_l0": matrix[:, :4], "weight_hh_l0": matrix[:, 4:]}
        given |= {"bias_ih_l0": bias, "bias_hh_l0": torch.zeros_like(bias)}
        ys, (_, c) = call(nn.LSTM(4, 5), given, torch.stack(xs), (h[None], c[None]))
        return torch.cat([*ys, *c], dim=1)

    compare(build, peer, [(5,), (5,), (4,), (4,), (4,)])


@pytest.mark.parametrize("rows", [(), (2,)], ids=["whole", "channelwise"])
def test_gru_matches_pytorch(rows):
    def build(h, *xs):
        cell = (modules.ChannelwiseGRU if rows else modules.GRU)(*rows, 5, name="m")
        for x in xs:
            y, h = cell(x, h)
        return y

    def peer(w, h, *xs, training):
        given = {f"weight_{part}_l0": w[f"m_{part}_matrix"] for part in ("ih", "hh")}
        given |= {f"bias_{part}_l0": w[f"m_{part}_bias"] for part in ("ih", "hh")}
        ys, _ = call(nn.GRU(4, 5), given, torch.stack(xs).view(3, -1, 4), h.view(1, -1, 5))
        return ys[-1].view(h.shape)

    compare(build, peer, [(*rows, 5)] + [(*rows, 4)] * 3)


@pytest.mark.parametrize("batched", [True, False], ids=["batched", "separate"])
@pytest.mark.parametrize("stacked", [True, False], ids=["self", "cross"])
def test_causal_attention_matches_pytorch(stacked, batched):
    hidden = np.triu(np.ones((4, 4 if stacked else 6), bool), k=1)
    added = np.tile(-1e9 * hidden, (3, 1, 1)) if batched else -1e9 * hidden

    def build(q, k=None, v=None):
        fixed = lbann.Weights(lbann.ValueInitializer(values=added), lbann.NoOptimizer(), "mask")
        mask = lbann.WeightsLayer(dims=added.shape, weights=fixed)
        return modules.MultiheadAttention(6, 3, stacked, batched, name="m")(q, k or q, v or q, mask)

    def peer(w, *xs, training):
        parts = ["qkv"] if stacked else ["query", "key", "value"]
        given = {"out_proj.weight": w["m_output_matrix"], "out_proj.bias": w["m_output_bias"]}
        given["in_proj_weight"] = torch.cat([w[f"m_{part}_matrix"] for part in parts])
        given["in_proj_bias"] = torch.cat([w[f"m_{part}_bias"] for part in parts])
        attention = nn.MultiheadAttention(6, 3, batch_first=True)
        return call(attention, given, *(xs * 3)[:3], attn_mask=torch.tensor(hidden))[0]

    compare(build, peer, [(4, 6)] if stacked else [(4, 6), (6, 6), (6, 6)])


@pytest.mark.parametrize("block", [BasicBlock, BottleneckBlock])
def test_resnet_matches_pytorch(block):
    def peer(w, x, training):
        def unit(name, x, stride=1):
            kernel, bn = w[f"m_{name}_conv_kernel"], f"m_{name}_bn"
            x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
            if training:  # F.batch_norm would divide by n, where LBANN divides by n − 1
                variance, mean = torch.var_mean(x, (0, 2, 3))
            else:
                variance, mean = (w[f"{bn}_instance1_running_{s}"] for s in ("variance", "mean"))
            x = (x.movedim(1, 3) - mean) / (variance + 1e-5).sqrt()
            return (x * w[f"{bn}_scale"] + w[f"{bn}_bias"]).movedim(3, 1)

        x = F.max_pool2d(unit("conv1", x, 2).relu(), 3, 2, 1)
        for name, stride in [("layer0_block0", 1), ("layer0_block1", 1), ("layer1_block0", 2)]:
            if block is BasicBlock:
                y = unit(f"{name}_branch2b", unit(f"{name}_branch2a", x, stride).relu())
            else:
                y = unit(f"{name}_branch2b", unit(f"{name}_branch2a", x).relu(), stride)
                y = unit(f"{name}_branch2c", y.relu())
            x = (y + (x if x.shape == y.shape else unit(f"{name}_branch1", x, stride))).relu()
        return F.linear(x.mean((2, 3)), w["m_fc_matrix"])

    compare(lambda x: models.ResNet(block, 5, (2, 1), (4, 6), name="m")(x), peer, [(3, 22, 25)])


def test_alexnet_matches_pytorch_outside_training():
    y = models.AlexNet(5, name="m")(lbann.Input(data_field="x", dims=(3, 67, 67)))
    model, x = lbann.Model(layers=y), 50 * np.random.default_rng(0).normal(size=(2, 3, 67, 67))
    model.setup(2, dtype="float64")
    found, x = model.predict({"x": x}, y), torch.tensor(x)
    w = {name: torch.tensor(array) for name, array in model.get_weights().items()}
    for n, stride, padding in [(1, 4, 0), (2, 1, 2), (3, 1, 1), (4, 1, 1), (5, 1, 1)]:
        x = F.conv2d(x, w[f"m_conv{n}_kernel"], w[f"m_conv{n}_bias"], stride, padding).relu()
        if n <= 2:  # PyTorch divides α by the window's width
            x = F.local_response_norm(x, 5, alpha=5e-4, beta=0.75, k=2)
        if n in (1, 2, 5):
            x = F.max_pool2d(x, 3, 2)
    for n in (6, 7, 8):
        x = F.linear(x.flatten(1).relu(), w[f"m_fc{n}_matrix"], w[f"m_fc{n}_bias"])
    assert_allclose(found, x, rtol=1e-10)
