"""Comparing an imported module with PyTorch itself, in float64."""

import copy

import numpy as np
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional as F

import deuteron as lbann


class Formula(torch.nn.Module):
    """A module whose forward pass is `function(self, x)`, with these parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def block(before, after):
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True)
    )


class UNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.down = nn.ModuleList([block(3, width), block(width, 2 * width)])
        self.middle, self.head = block(2 * width, 4 * width), nn.Conv2d(width, 3, 1)
        self.widen = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2)
        self.up = nn.ModuleList([block(4 * width, 2 * width), block(3 * width, width)])

    def forward(self, x):
        first = self.down[0](x)
        second = self.down[1](F.max_pool2d(first, 2))
        x = self.up[0](torch.cat([second, self.widen(self.middle(F.max_pool2d(second, 2)))], 1))
        x = F.interpolate(x, scale_factor=2, mode="bilinear")
        return self.head(self.up[1](torch.cat([first, x], 1)))


def parameter(*shape):
    return torch.nn.Parameter(torch.randn(shape, dtype=torch.float64))


def as_batch(example):
    fields = example if isinstance(example, dict) else {"samples": example}
    return {name: x.numpy() for name, x in fields.items() if torch.is_tensor(x)}


def output_of(module, example):
    result = module(**example) if isinstance(example, dict) else module(example)
    return result if torch.is_tensor(result) else result[0]


def kinds_in(model):
    return [type(layer).__name__ for layer in model.layers]


def imported_alike(module, example, tolerance=1e-10):
    """Check outputs in evaluation, the gradients of one step, and the whole state after it."""
    module = module.double()
    fields = example if isinstance(example, dict) else {"samples": example}
    one = {name: x[:1] if torch.is_tensor(x) else x for name, x in fields.items()}
    model = lbann.from_torch(module, one if isinstance(example, dict) else example[:1], "mse")
    batch = as_batch(example)
    size = len(next(iter(batch.values())))
    model.setup(size, optimizer=lbann.SGD(1.0), dtype="float64", backend="numpy")
    with torch.no_grad():
        expected = output_of(copy.deepcopy(module).eval(), example).double()
    found = model.predict(batch, "output")
    assert found.shape == (size, *(expected.shape[1:] or [1]))
    assert_allclose(found.ravel(), expected.ravel(), tolerance, tolerance)

    batch["responses"] = np.random.default_rng(0).normal(size=found.shape)
    result = output_of(module, example).double()
    loss = ((result - torch.tensor(batch["responses"]).view(result.shape)) ** 2).mean()
    if loss.requires_grad:
        loss.backward()
        torch.optim.SGD(module.parameters(), 1.0).step()
    assert_allclose(model.train_step(batch), loss.item(), tolerance)
    assert_same_state(model, module, tolerance)
    return model


def assert_same_state(model, module, tolerance):
    found = model.get_weights()
    expected = {k: x for k, x in module.state_dict().items() if "num_batches_tracked" not in k}
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name].shape == (values.shape or (1,)), name
        assert_allclose(found[name], values, tolerance, tolerance, err_msg=name)
