"""Each of PyTorch's common operations and modules, imported, against PyTorch."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from tests.support.pytorch import Formula, imported_alike, kinds_in, parameter

# Of x, which is (batch, 4, 5, 6). p is x's absolute value, and w a parameter of (6, 6).
EXPRESSIONS = """
x.abs() + x.cos() * x.sin() - x.tan().tanh() + x.exp() + x.expm1() + x.erf() + x.atan() + x.asinh()
p.log() + p.log1p() + p.log2() + p.log10() + p.sqrt() + p.rsqrt() + p.reciprocal() + x.exp2()
x.square() + x**3 + p**-0.7 + 2**x + p**x + x.sinh() - x.cosh() + (x / 9).asin()
x.floor() + x.ceil() + x.round() + x.trunc() + x.sign() + x.frac() + (x.floor() / 2).round()
x.detach() // 0.3 + x % 0.7 + x.fmod(-0.4) + torch.div(x, p, rounding_mode="trunc") + x % -p
1 - x + torch.add(x, p, alpha=2) + torch.sub(x, 1, alpha=3) + 2 / p + x.lerp(p, 0.3)
x.addcmul(x, p, value=2) + x.addcdiv(x, p) + torch.logaddexp(x, p) + torch.atan2(x, x.flip(1))
x.clamp(-0.5, 0.5) + x.clamp(min=0) + x.clamp(max=w[0]) + x.clamp_min(1) + x.relu().clamp(min=0)
torch.maximum(x, w[0]) + torch.min(x, p - 1) + torch.where(x > 0, x, 0.1 * x) + x.where(x < 1, 2)
x * ((x > 0) & (x < 1) | ~(p >= 2) ^ (x == x)) + (x != 0).float() + x.long() + x.bool() * x
x.masked_fill(x < 0, -3) + torch.where(x > 0, 1.0, 2.0) + x.log().detach().nan_to_num(1.0)
x.sigmoid() + F.logsigmoid(x) + F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh") + F.mish(x)
F.elu(x, 0.3) + F.selu(x) + F.celu(x, 2) + F.leaky_relu(x, 0.2) + F.relu6(x * 5) + F.softsign(x)
F.hardtanh(x) + F.hardswish(x * 2) + F.softplus(x, 2, 3) + F.tanhshrink(x)
F.softshrink(x) + F.hardshrink(x) + F.threshold(x, 0.1, 2) + F.prelu(x, w[0, :4])
F.glu(x, 1) + torch.cat(x.split([0, 2, 2], 1)[:2], 1) + F.silu(x[:, :2]) * x[:, :1]
x * F.batch_norm(w[None], None, None, w[0], training=True)[:, :5]
(x * 40).sigmoid().log()
x * x.detach() + torch.ones_like(x) + x.new_zeros(x.shape[0], 1, 1, 6) + torch.arange(6)
x * torch.tensor([[1.0], [2], [3], [4], [5]]) + torch.linspace(0, 1, 6).type_as(x).expand_as(x)
x.view(x.size(0), -1)
x.flatten(2).transpose(1, 2).reshape(-1, 3, 10, 4).unsqueeze(2).squeeze(2).permute(0, 3, 1, 2)
x.movedim(1, -1).mT.contiguous().unflatten(-1, (2, 3))
x.permute(1, 2, 0, 3).reshape(20, -1, 6).sin().transpose(0, 1)
(x.reshape(-1, 6) @ w).view(-1, 4, 30)
x.transpose(0, 1).reshape(-1, 30).softmax(-1).view(4, -1, 30).transpose(0, 1)
x[:, 1] + x[:, -1, :, :] + x[..., 2, :, 1:2] + x[:, None, 0, ::5].squeeze(1)
x.transpose(1, 3)[:, 1::2, -4:, 2]
torch.cat([x, p[:, :2], torch.empty(0), p], 1)
torch.cat([w[:1].expand(x.shape[0], 4, -1, -1), x], -2)
torch.stack([x, p], -1) + torch.stack(x.unbind(2), 2)[..., None]
torch.cat(x.split([1, 3], 1)[::-1], 1) * torch.cat(x.chunk(4, -1), -1)
torch.sub(*torch.cat([x, p]).sin().chunk(2))
torch.cat([x, p]).cos()[x.shape[0] :]
torch.hstack([x, x]) + torch.cat(x.tensor_split(3, 2), 2).repeat(1, 2, 1, 1)
x.narrow(2, 1, 3).flip(1, 3).roll((1, -2), (2, 3))
x.repeat_interleave(3, 2).tile(2)
x[:, :, :1].expand(-1, -1, 3, -1).reshape(-1, 12, 6)
x.rot90(1, (2, 3))
x.tril() + x.triu(1)
x.diagonal(1, 1, 3).diag_embed()
x.unfold(3, 3, 2)
F.unfold(x, 3, padding=1, stride=2)
F.fold(F.unfold(x, 2), (5, 6), 2)
F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 2) + F.channel_shuffle(x, 2)
F.pad(x, (1, 2, 0, 1)) + F.pad(x, (4, -1, 1, 0), value=3)
F.pad(x, (2, 1, 1, 3), "reflect") + F.pad(x, (1, 2, 2, 2), "replicate")
F.pad(x, (2, 1, 1, 3), "circular")
x[:, [3, 0, 0]] + x.index_select(1, torch.tensor([2, 1, 2]))
x[:, torch.tensor([[0, 1], [3, 2]]), :, torch.tensor([5, 0])].permute(2, 0, 1, 3)
x[torch.arange(x.shape[0]), x[:, :, 0, 0].argmax(1)]
x[torch.arange(x.shape[0])[:, None], :, p[:, 0, 0].long() - 2]
x + (x * 300).long().to(torch.uint8) + (x * 300).long().to(torch.int8)
x.gather(2, x.argmin(2, keepdim=True)) * p.gather(-1, p[:, :, :1].long())
w[p[:, 0].long()] + F.embedding(p[:, 1].long(), w * 2, padding_idx=1)
x.scatter(3, p.argmax(3, keepdim=True), 2.0) + x.scatter_add(3, p.long(), x)
x.index_add(1, torch.tensor([0, 0, 2, 1]), p, alpha=2)
F.one_hot(x.argmax(-1), 6) * x
x.sum(1) + x.mean((1, 3))[..., None] + x.amax(1) - x.amin((-1, 1), True)[:, 0] + x.prod(1)
x.flatten(1).sum(-1)
x.relu().max(1)[0] + x.floor().add(x - x.detach()).min(1).values + x.max(1).indices
x * w.sum() + w.max() + (x > 0).any(1, True) + (x > -1).all(-1, True) + (x > 0).sum(1, True)
x.var(1) + x.std(1, unbiased=False) + x.var(1, correction=2) + torch.mul(*torch.var_mean(x, 1))
x.norm(dim=1) + x.norm(1, 1) + torch.linalg.vector_norm(x, 3, 1) + x.norm(math.inf, 1)
F.normalize(x.relu(), dim=1) + F.cosine_similarity(x, p)[:, None]
x.softmax(1) + x.log_softmax(2) + x.logsumexp((1, 3), True) + F.softmin(x, -1)
x.flatten(1).softmax(1) + x.flatten(1).log_softmax(-1)
x.cumsum(1) + x.cumsum(-1) + x.diff(dim=2, prepend=p[:, :, :1])
x.sort(1)[0] + x.argsort(-1, descending=True)
torch.mul(*x.topk(2, 2))
x @ w + x @ w.T + x @ (w * 2) + F.linear(x, w, w[0]) + x @ torch.eye(6).double().flip(0)
x @ x.mT + (x[:, 0] @ x[:, 1].mT)[:, None] + (x @ w[0])[..., None]
w @ x.mT
torch.baddbmm(w[:5, :5], x[:, 0], x[:, 1].mT, beta=0.5, alpha=2)
torch.addmm(w[0], x[:, 0, 0], w)
torch.einsum("bchw,bdhw->bcd", x, p) + torch.einsum("bchw,wv->bc", x, w)[..., None]
torch.tensordot(x, w, 1) + torch.outer(w[0, :5], w[1])
F.bilinear(x, p, (w[:, None] * w)[:2])
torch.cdist(x[:, 0], p[:, 1])
F.scaled_dot_product_attention(x, p, x.cos())
F.scaled_dot_product_attention(x, p[:, :2, :3], x[:, :2, :3], is_causal=True, enable_gqa=True)
F.scaled_dot_product_attention(x[:, 0], p[:, 0], x[:, 1], w[:5, :5], scale=0.3)
F.scaled_dot_product_attention(x, p, x, (x[:, :1, None, 0, :5] > 0) | (torch.arange(5) == 0))
F.scaled_dot_product_attention(*[x.view(-1, 2, 2, 5, 6)] * 3, w[:2, None, :5])
F.conv2d(x, w.reshape(2, 2, 3, 3), w[0, :2], 2, 1, groups=2)
F.conv2d(x, torch.arange(16.0).double().view(1, 4, 2, 2), dilation=2)
F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1) + F.max_pool2d(x, 2, ceil_mode=True)
F.avg_pool2d(x, 3, 2, 1, True, False) + F.avg_pool2d(x, 3, 2, 1, True, divisor_override=2)
F.max_pool2d(x, 2, 1, 1, dilation=2)
F.max_pool1d(x[:, 0], 2) + F.avg_pool1d(x[:, 0], 2) + F.lp_pool1d(x[:, 0], 2, 2)
F.max_pool3d(x[:, None], 2) + F.avg_pool3d(x[:, None], 2)
F.adaptive_avg_pool2d(x, (3, 4)) + F.adaptive_max_pool2d(x, (3, 4)) + F.adaptive_avg_pool2d(x, 1)
F.adaptive_avg_pool2d(x, (None, 2)) + F.adaptive_max_pool2d(x, 1)
F.adaptive_avg_pool1d(x[:, 0], 4) + F.adaptive_max_pool1d(x[:, 0], 4)
F.adaptive_avg_pool2d(x, 7)
F.interpolate(x, scale_factor=2) + F.interpolate(x, (10, 12), mode="bicubic")
F.interpolate(x, (7, 13)) + F.interpolate(x, (7, 13), mode="nearest-exact")
F.interpolate(x, scale_factor=1.7, mode="bilinear")
F.interpolate(x, (9, 4), mode="bilinear", align_corners=True)
F.interpolate(x, (3, 2), mode="bilinear", antialias=True) + F.interpolate(x, (3, 2), mode="area")
F.interpolate(x[:, None], scale_factor=2, mode="trilinear")
F.interpolate(x[:, 0], 9, mode="linear")
F.layer_norm(x, (5, 6)) + F.layer_norm(x, (6,), 1 + w[0], w[1]) + F.rms_norm(x, (6,), w[2])
F.group_norm(x, 2, w[0, :4]) + F.instance_norm(x) + F.local_response_norm(x, 3)
F.mse_loss(x, p, reduction="none") + F.smooth_l1_loss(x, p, reduction="none")
F.binary_cross_entropy_with_logits(x, p.tanh(), reduction="none")
F.cross_entropy(x, x.argmin(1), w[0, :4].detach(), None, 1, None, "none", 0.1)
F.cross_entropy(x, p.softmax(1), reduction="none") + F.nll_loss(x, p.argmax(1), reduction="none")
x.erfc() + x.data * x + torch.logaddexp(x.masked_fill(x < 0, -math.inf), x)
x.median(1)[0] + x.kthvalue(2, 1)[1] + x.take_along_dim(x.argmax(1, True)[..., :1], 1)[:, 0]
torch.einsum("bte,btd,edf->btf", x[:, 0], x[:, 1], w[:, :, None] * w)
F.conv_transpose2d(x, w.view(4, 3, 3, 1), w[0], (2, 3), (3, 0), (1, 2), 2, (2, 1))
F.max_unpool2d(*F.max_pool2d(x, 3, 2, 1, return_indices=True), 3, 2, 1, (5, 6))
sum(F.embedding_bag(p[:, 0, 0, :2].long(), w, mode=m, padding_idx=0) for m in ("mean", "max"))
torch.distributions.Categorical(logits=x).entropy()
torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=x.requires_grad)
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(function, **parts):
    """The offset's gradient shows the function's."""
    module = Formula(lambda m, x: function(m, x + m.offset), offset=parameter(4, 5, 6), **parts)
    module.offset.data /= 10
    return imported_alike(module, torch.randn(2, 4, 5, 6, dtype=torch.float64))


@pytest.mark.parametrize("text", EXPRESSIONS.strip().splitlines())
def test_expression(text):
    def function(m, x):
        return eval(text, {"x": x, "p": x.abs(), "w": m.w, "torch": torch, "F": F, "math": math})

    check(function, w=parameter(6, 6))


def test_hardsigmoid():
    module = Formula(lambda m, x: F.hardsigmoid(x * m.w), w=parameter(6))
    imported_alike(module, torch.randn(2, 6).double() * 3, 1e-7)  # PyTorch's slope is a float32


def changed_in_place(m, x):
    y, z = x * 2, x.new_zeros(x.shape[0], 4, 5, 6)
    early = y[:, 1]
    y[:, 1:3, ::2] = 0
    y[..., 0] += x[..., 1]
    y.transpose(1, 2)[:, 0].mul_(3)
    y[y > 2] = -1
    y[:, [0, 3], [1, 2]] = x[:, :2, 4]
    z[:, :2] = x[:, 2:].sin()
    z[:, 3].copy_(early).relu_()
    mask = torch.ones(5, 6)
    mask[1:3].fill_(0.5)
    return y.add_(z).masked_fill_(mask < 1, 7)


def without_gradient(m, x):
    with torch.no_grad():
        scale = x.abs().mean(1, keepdim=True).add_(1)
    with torch.autocast("cpu", enabled=False):
        return x / scale


def by_mode(m, x):
    return (x.sin() * 2 if m.training else x.cos())[:, 1:] * (3 if m.training else 4)


def into_another(m, x):
    torch.add(x.detach(), 1, out=(y := torch.zeros_like(x)))
    return x * y


@pytest.mark.parametrize("function", [changed_in_place, without_gradient, by_mode, into_another])
def test_statements(function):
    check(function)


def frozen(module):
    module.running_mean.normal_()
    return module.requires_grad_(False).eval()


def tied():
    table, head = nn.Embedding(9, 6, padding_idx=1), nn.Linear(6, 9)
    head.weight = nn.init.normal_(table.weight)
    return nn.ModuleList([table, head])


def padding_of(x):
    return (x[:, 0, :, 0] > 0) & (torch.arange(5) > 0)


# How to make a part m, and what to do with it.
MODULES = [
    ("nn.Linear(6, 3)", "m(x) + m(x[:, 0, 0])[:, None, None]"),
    ("nn.Linear(6, 6, bias=False)", "m(x) * m.weight.sum(0)"),
    ("nn.Conv1d(5, 3, 2, padding='same', dilation=3)", "m(x[:, 0])"),
    ("nn.Conv2d(4, 6, (3, 2), (2, 1), 1, groups=2, padding_mode='reflect')", "m(x)"),
    ("nn.Conv2d(2, 3, 3, bias=False)", "m(x.view(-1, 2, 5, 6)).view(-1, 6, 3, 4)"),
    ("nn.Conv3d(1, 2, 2)", "m(x[:, None])"),
    ("nn.ConvTranspose1d(5, 2, 3, 2)", "m(x[:, 0])"),
    ("nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2)", "m(x)"),
    ("parametrizations.weight_norm(nn.Conv2d(4, 3, 3))", "m(x)"),
    ("nn.BatchNorm2d(4, momentum=0.3)", "m(x)"),
    ("nn.BatchNorm2d(4, affine=False)", "m(x)"),
    ("nn.BatchNorm2d(4, track_running_stats=False)", "m(x)"),
    ("frozen(nn.BatchNorm2d(4))", "m(x)"),
    ("nn.BatchNorm1d(6)", "m(x.view(-1, 6)).view(-1, 20, 6)"),
    ("nn.BatchNorm1d(120)", "m(x.flatten(1))"),
    ("nn.InstanceNorm2d(4, affine=True)", "m(x)"),
    ("nn.GroupNorm(2, 4)", "m(x)"),
    ("nn.LayerNorm((5, 6), bias=False)", "m(x)"),
    ("nn.RMSNorm(6)", "m(x)"),
    ("nn.PReLU()", "m(x)"),
    ("tied()", "m[1](m[0](x[:, 0].abs().long()))"),
    (
        "nn.EmbeddingBag(9, 3, mode='sum')",
        "m(x[:, 0].abs().long().view(-1, 6), None, x[:, 1].reshape(-1, 6)).view(-1, 5, 3)",
    ),
    (
        "nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 7, 0.0, batch_first=True), 1)",
        "m(x[:, 0], x.new_ones(5, 5).triu(1) > 0)",
    ),
    (
        "nn.LSTM(6, 3, 2, dropout=0.5, bidirectional=True).eval()",
        "m(x[:, 0, :1].transpose(0, 1))[1][1].transpose(0, 1)",
    ),
    ("nn.MultiheadAttention(6, 2)", "m(*[x[:, 0].transpose(0, 1)] * 3)[0].transpose(0, 1)"),
    (
        "nn.MultiheadAttention(6, 3, batch_first=True)",
        "m(x[:, 0], x[:, 1], x[:, 2], padding_of(x))[1]",
    ),
    (
        "nn.TransformerEncoderLayer(6, 2, 7, 0.0, batch_first=True)",
        "m(x[:, 0], None, padding_of(x))",
    ),
    ("nn.Transformer(6, 2, 1, 1, 7, 0.0, 'gelu', batch_first=True)", "m(x[:, 0], x[:, 1, :3])"),
    ("nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True)", "m(x[:, 0, :3])[0]"),
    ("nn.GRU(6, 3)", "m(x[:, 0].transpose(0, 1))[1][-1]"),
    ("nn.RNN(6, 3, batch_first=True)", "m(x[:, 0])[0]"),
    ("nn.LSTMCell(6, 3)", "m(x[:, 0, 0], m(x[:, 0, 1]))[1]"),
    ("nn.GRUCell(6, 3)", "m(x[:, 0, 0], m(x[:, 0, 1]))"),
]


@pytest.mark.parametrize(("made", "text"), MODULES)
def test_module(made, text):
    names = {"nn": nn, "parametrizations": parametrizations, "frozen": frozen, "tied": tied}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch's, about its own speed
        check(
            lambda m, x: eval(text, {"m": m.part, "x": x, "padding_of": padding_of}),
            part=eval(made, names),
        )


CAUSAL = "torch.ones(5, 5).tril() == 0"


@pytest.mark.parametrize(
    ("text", "fused", "absent"),
    [
        ("(x @ x.cos().mT / 2).softmax(-1) @ x.sin()", "Attention", "MatMul"),
        (f"(x @ x.mT).masked_fill({CAUSAL}, -1e9).mul(2).softmax(3) @ x", "Attention", "Constant"),
        ("F.dropout((x @ x.mT + w[:5]).softmax(-1), 0.0) @ x", "Attention", "MatMul"),
        ("(x @ x.mT).masked_fill(x[..., :1] > 0, -1e9).softmax(-1) @ x", "MatMul", "Attention"),
        ("(x @ x.mT).softmax(2) @ x", "MatMul", "Attention"),
        ("w * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt())", "RMSNorm", "Multiply"),
        ("x / ((x * x).mean(3, True) + 0.1).sqrt() * w", "RMSNorm", "Multiply"),
        ("x * (x.sin().pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()", "Multiply", "RMSNorm"),
        ("x * x.sigmoid()", "Silu", "Multiply"),
        ("F.silu(x) * x.cos()", "Swiglu", "Multiply"),
        (
            "F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2)",
            "Attention",
            "TensorPermute",
        ),
    ],
)
def test_what_is_written_out_is_fused_where_that_is_right(text, fused, absent):
    model = check(
        lambda m, x: eval(text, {"x": x, "w": m.w, "F": F, "torch": torch}), w=parameter(6)
    )
    assert fused in kinds_in(model)
    assert absent not in kinds_in(model)
