"""An imported model computes only the tokens that it reads, with PyTorch's results."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.pytorch import Formula, imported_alike


def attend(m, x, **options):
    q, k, v = (part(x).unflatten(2, (2, 2)).transpose(1, 2) for part in (m.q, m.k, m.v))
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


def block(m, x, **options):
    x = m.norm(x + attend(m, x, **options))
    return x + m.out(x * x).tanh()


def read_twice(m, x):
    y = m.out(m.q(x).tanh())
    return y[:, 0] + y.mean(1)


def two_slices(m, x):
    y = m.q(x).sin()
    return m.out(y)[:, 1] + m.k(y)[:, 3]


@pytest.mark.parametrize(
    ("function", "tokens"),
    [
        (lambda m, x: block(m, x)[:, 0], {"q": 1, "k": 5, "v": 5, "out": 1}),
        (lambda m, x: block(m, x)[:, 1::2], {"q": 2, "k": 5, "out": 2}),
        (lambda m, x: block(m, x)[:, 1:][:, -1], {"q": 4, "out": 4}),
        (lambda m, x: block(m, x, is_causal=True)[:, -1], {"q": 5, "out": 1}),
        (
            lambda m, x: block(m, x, attn_mask=torch.eye(5).flip(0).double())[:, 2],
            {"q": 5, "out": 1},
        ),
        (lambda m, x: F.layer_norm(m.out(x), (5, 4))[:, 0], {"out": 5}),
        (lambda m, x: m.out(x).reshape(-1, 4, 5)[:, 0], {"out": 5}),
        (lambda m, x: m.out(x)[:, :2, 1:], {"out": 2}),
        (read_twice, {"q": 5, "out": 5}),
        (two_slices, {"q": 5, "k": 1, "out": 1}),
    ],
)
def test_only_tokens_that_nothing_reads_are_left_out(function, tokens, reference_backend):
    torch.manual_seed(0)
    parts = {name: nn.Linear(4, 4) for name in ("q", "k", "v", "out")}
    module = Formula(function, norm=nn.LayerNorm(4), **parts)
    model = imported_alike(module, torch.randn(3, 5, 4).double())
    assert {x.name: x.shape[0] for x in model.layers if x.name in tokens} == tokens
