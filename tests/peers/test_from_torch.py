"""Whole PyTorch models as ours: training on several ranks, storing, exporting, and refusals."""

import copy
import random
import re

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional as F

import deuteron as lbann
from deuteron.pytorch import register_converter
from distmat import simulate
from tests.support import jobs
from tests.support.grids import on_grid
from tests.support.onnx import served
from tests.support.pytorch import (
    Formula,
    UNet,
    as_batch,
    assert_same_state,
    imported_alike,
    kinds_in,
    output_of,
    parameter,
)

BATCH = 4  # uneven on 3 ranks


@pytest.fixture(autouse=True)
def seeded(reference_backend):
    torch.manual_seed(0)


def random_model(name, **options):
    """A small model of transformers' without dropout."""
    kind = getattr(transformers, name)
    config = kind.config_class(**options)
    for key, value in config.to_dict().items():
        if isinstance(value, float) and "drop" in key:
            setattr(config, key, 0.0)
    return kind(config).eval()


def images(side):
    return {"pixel_values": torch.randn(BATCH, 3, side, side, dtype=torch.float64)}


def tokens(count=6):
    mask = torch.arange(count) < torch.tensor([count, 2, 5, count])[:, None]
    return {"input_ids": torch.randint(20, (BATCH, count)) * mask, "attention_mask": mask.long()}


SIZES = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}
TEXT = {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **SIZES}
MODELS = {
    "mlp": lambda: (
        nn.Sequential(nn.Flatten(), nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 3)),
        torch.randn(BATCH, 2, 3).double(),
    ),
    "unet": lambda: (UNet(), torch.randn(BATCH, 3, 8, 12).double()),
    "resnet": lambda: (
        random_model(
            "ResNetForImageClassification", embedding_size=4, hidden_sizes=[8, 16], depths=[1, 2]
        ),
        images(16),
    ),
    "vit": lambda: (
        random_model("ViTForImageClassification", image_size=8, patch_size=4, **SIZES),
        images(8),
    ),
    "distilbert": lambda: (
        random_model(
            "DistilBertForSequenceClassification",
            vocab_size=20,
            dim=8,
            n_heads=2,
            n_layers=2,
            hidden_dim=12,
        ),
        tokens(),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_three_steps_on_one_and_three_ranks_and_the_export(name, tmp_path):
    module, example = MODELS[name]()
    model = lbann.from_torch(module.double(), example, loss="cross_entropy")
    with torch.no_grad():
        expected = output_of(module.eval(), example)
    labels = torch.randint(2, (BATCH, *expected.shape[2:]))
    batch = as_batch(example) | {"labels": labels.numpy()}
    trained, losses = copy.deepcopy(module).train(), []
    optimizer = torch.optim.SGD(trained.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := F.cross_entropy(output_of(trained, example), labels)).backward()
        optimizer.step()
        losses.append(loss.item())

    def on_each(grid):
        own = copy.deepcopy(model)
        own.setup(BATCH, optimizer=lbann.SGD(0.1, momentum=0.9), grid=grid, dtype="float64")
        assert_allclose(own.predict(batch, "output"), expected, atol=1e-11)
        assert_allclose([own.train_step(batch) for _ in range(3)], losses, 1e-10)
        assert_same_state(own, trained, 1e-9)
        own.save(tmp_path / "saved")
        own.export_onnx(tmp_path / "model.onnx")

    for ranks in (1, 3):
        on_grid((ranks, 1), on_each)
    loaded = lbann.load(tmp_path / "saved")
    module.load_state_dict({k: torch.from_numpy(x) for k, x in loaded.get_weights().items()})
    with torch.no_grad():
        expected = output_of(module, example)
        assert_allclose(expected, output_of(trained.eval(), example), atol=1e-8)
    assert_allclose(loaded.predict(batch, "output"), expected, atol=1e-11)
    fewer = {field: x[:3] for field, x in as_batch(example).items()}
    assert_allclose(served(tmp_path / "model.onnx", fewer)["output"], expected[:3], atol=1e-4)
    assert ("Attention" in kinds_in(model)) == (name in ("vit", "distilbert"))


DECODER = {"num_key_value_heads": 1, "use_cache": False, **TEXT}
OTHERS = {
    "BertForMaskedLM": (TEXT, tokens),
    "RobertaModel": (TEXT, tokens),
    "GPT2LMHeadModel": (
        {
            "n_embd": 8,
            "n_layer": 1,
            "n_head": 2,
            "vocab_size": 20,
            "n_positions": 8,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
        tokens,
    ),
    "LlamaForCausalLM": (DECODER, tokens),
    "T5EncoderModel": (
        {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
        tokens,
    ),
    "SwinForImageClassification": (
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 4,
            "depths": [2, 1],
            "num_heads": [2, 2],
            "window_size": 4,
        },
        lambda: images(16),
    ),
    "ConvNextForImageClassification": (
        {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]},
        lambda: images(16),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures(name):
    options, example = OTHERS[name]
    # transformers takes Llama's and T5's norms in float32, whatever the model's type.
    tolerance = 1e-5 if name.startswith(("Llama", "T5")) else 1e-10
    imported_alike(random_model(name, **options).train(), example(), tolerance)


def test_dropout_follows_the_mode_and_the_module_is_left_as_it_was():
    def forward(m, x):
        depth = (torch.rand(len(x), 1, 1) < 0.5) if m.training else 1
        always = F.dropout(x, 0.75, training=True)
        return {"logits": m.drop(x), "channels": m.whole(x), "always": always, "depth": x * depth}

    module = Formula(forward, drop=nn.Dropout(0.25), whole=nn.Dropout1d(0.5)).eval()
    model, batch = lbann.from_torch(module, torch.ones(1, 5, 4)), {"samples": np.ones((400, 5, 4))}
    assert not any(part.training for part in module.modules())
    model.setup(400)
    for name, kept, shared in [
        ("output", 0.75, ()),
        ("output.channels", 0.5, 2),
        ("output.always", 0.25, ()),
        ("output.depth", 0.5, (1, 2)),
    ]:
        y = model.predict(batch, name, training=True)
        assert (y > 0).mean() == pytest.approx(kept, abs=0.06)
        assert y.max() == pytest.approx(1 if "depth" in name else 1 / kept)
        assert (y.max(shared) == y.min(shared)).all()
        assert (model.predict(batch, name) == 1).all() == (name != "output.always")


def test_buffers_frozen_and_unused_parameters_go_back():
    module = Formula(
        lambda m, x: m.used(x) * m.gain + m.shift + m.own,
        used=nn.Linear(3, 3),
        unused=nn.Linear(2, 2),
        gain=parameter(),
    )
    module.register_buffer("shift", torch.randn(3))
    module.register_buffer("own", torch.randn(3), persistent=False)
    module.used.bias.requires_grad_(False)
    model = imported_alike(module, torch.randn(2, 3).double())
    model.set_weights(module.state_dict())
    module.load_state_dict({k: torch.from_numpy(x) for k, x in model.get_weights().items()})
    assert model.learn_rates.keys() == {"used.weight", "gain"}


def test_run_trains_an_imported_model_and_a_loss_may_be_a_function():
    x = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
    model = lbann.from_torch(nn.Linear(2, 1), x, loss=lambda y: ((y - 3) ** 2).sum())
    model.epochs = 20
    lbann.run(lbann.Trainer(16), model, {"train": {"samples": x}}, lbann.SGD(0.1))
    assert_allclose(model(x), 3, atol=1e-3)


def test_the_classes_of_tokens_come_last_and_labels_may_be_ignored():
    module, x, labels = (
        nn.Linear(2, 3),
        torch.randn(2, 3, 2),
        torch.tensor([[0, 2, -100], [1, 1, 0]]),
    )
    (model := lbann.from_torch(module, x, "cross_entropy")).setup(2)
    found = model.gradients({"samples": x, "labels": labels})[0]
    assert found == pytest.approx(F.cross_entropy(module(x).mT, labels).item())


@pytest.mark.parametrize(
    ("text", "axis"),
    [
        ("(m.dense(x) / 2).tanh().log_softmax(-1)", 2),
        ("torch.stack([m.dense(token) for token in x.unbind(1)], 1)", 2),
        ("(x.transpose(0, 1) @ m.dense.weight).transpose(0, 1)", 2),
        ("m.dense(x).mT.contiguous()", 1),
        ("F.interpolate(m.conv(m.dense(x)), 3, mode='linear')", 1),
    ],
)
def test_the_axis_of_classes_is_found_where_all_extents_are_equal(text, axis):
    parts = {"dense": nn.Linear(3, 3), "conv": nn.Conv1d(3, 3, 1)}
    module = Formula(lambda m, x: eval(text, globals() | {"m": m, "x": x}), **parts)
    x, labels = torch.randn(3, 3, 3), torch.randint(3, (3, 3))
    (model := lbann.from_torch(module, x, "cross_entropy")).setup(3)
    expected = F.cross_entropy(module(x).movedim(axis, 1), labels).item()
    assert model.gradients({"samples": x, "labels": labels})[0] == pytest.approx(expected)


def test_a_tuple_gives_several_inputs_and_a_loss_gets_several_results():
    class Pair(nn.Linear):
        def forward(self, image, step, gain=1):
            self.seen = super().forward(image)  # kept for a look, which is no state
            return self.seen, gain * step

    module, image, step = Pair(2, 1), torch.randn(3, 2), torch.arange(3)
    (model := lbann.from_torch(module, (image, step, 2), lambda y, t: y * t)).setup(3)
    y, t = module(image, step, 2)
    found = model.gradients({"image": image, "step": step})[0]
    assert found == pytest.approx((y[:, 0] * t).mean().item())


def test_a_function_of_autograd_is_imported_only_if_its_backward_is_the_derivative():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(lambda context, gradient: slope * gradient)

    module = Formula(lambda m, x: Doubled.apply(m.norm(x)), norm=nn.BatchNorm1d(3))
    slope, x = 2, torch.randn(4, 3).double()
    imported_alike(module, x)
    slope = -2
    with pytest.raises(ValueError, match="backward of Doubled is not the derivative"):
        lbann.from_torch(module, x)


def test_recurrent_layers_drop_in_between_and_other_randomness_gets_a_warning():
    def forward(m, x):
        return m.rnn(x)[0].reshape(len(x), 2), torch.randint_like(x, 2, 5), x * random.random()

    module = Formula(forward, rnn=nn.RNN(2, 2, 2, dropout=0.5, batch_first=True))
    x = torch.ones(2000, 1, 2)
    with pytest.warns(UserWarning, match="repeats one draw"):
        (model := lbann.from_torch(module, x)).setup(len(x))
    for training in (True, False):
        found = model.predict({"samples": x}, "output", training=training)
        expected = module.train(training)(x)[0].detach().double().numpy()
        assert_allclose(found.astype(float).std(0), expected.std(0), 0.1, 1e-6)
    assert np.unique(model.predict({"samples": x}, "output.1")).tolist() == [2, 3, 4]


def test_one_error_lists_all_that_is_unsupported_and_a_converter_mends_it(monkeypatch):
    def forward(m, x):
        y = torch.hypot(x, x)
        return y + torch.lgamma(x).sin() + x[x > 0].sum()

    with pytest.raises(NotImplementedError, match="3 operation") as caught:
        lbann.from_torch(Formula(forward), torch.ones(1, 3))
    line = forward.__code__.co_firstlineno + 1
    assert f"aten.hypot: there is no converter for it\n    {__file__}:{line}: y = " in str(
        caught.value
    )
    assert "aten.lgamma" in str(caught.value)
    assert "depends on the data" in str(caught.value)
    monkeypatch.setattr("deuteron.pytorch._users_converters", {})
    register_converter(torch.ops.aten.hypot)(lambda a, b: lbann.Sqrt(a * a + b * b))
    imported_alike(Formula(lambda m, x: x.hypot(m.w), w=parameter(3)), torch.randn(2, 3).double())


@pytest.mark.parametrize(
    "text",
    [
        "x - x.mean(0)",
        "x.softmax(0)",
        "x.cumsum(0)",
        "x.flip(0)",
        "x.roll(1, 0)",
        "x + x[0]",
        "x[1:]",
        "x @ x.T",
        "x / x.shape[0]",
        "x + torch.arange(x.shape[0])[:, None]",
        "x.reshape(4, -1).T",
        "torch.cat([x, x]).view(-1, 2, 4)",
        "torch.cat([x, x]) + x.repeat_interleave(2, 0)",
        "F.scaled_dot_product_attention(x[None], x[None], x[None])[0]",
        "F.layer_norm(x.T[None], (4, x.shape[0]))[0].T",
        "x[x[:, 0].long()]",
    ],
)
def test_what_mixes_samples_is_refused(text):
    with pytest.raises(NotImplementedError, match="mixes the samples"):
        lbann.from_torch(Formula(lambda m, x: eval(text, globals(), {"x": x})), torch.ones(2, 4))


def remembering(m, x):
    m.last = m.last + x
    return m.last


class Merging(nn.Linear):
    def train(self, mode=True):
        self.weight.data += self.training - mode
        return super().train(mode)


def counting(m, x):
    m.norm.running_mean += 1
    return x + m.norm.running_mean


@pytest.mark.parametrize(
    ("module", "example", "loss", "words"),
    [
        (nn.Linear, torch.ones(1, 2), None, "takes a torch.nn.Module"),
        (nn.Linear(2, 2), torch.ones(2), None, "has a batch axis first"),
        (nn.Linear(2, 2), torch.ones(1, 5), None, "that the module runs on it"),
        (nn.Linear(2, 2), 2, None, "dict of such tensors"),
        (nn.Linear(2, 2), [torch.ones(1, 2), torch.ones(1)], None, "leave out the labels"),
        (nn.GRU(2, 2), (torch.ones(1, 2), (torch.ones(1, 2),)), None, "hx holds tensors"),
        (nn.Linear(2, 2), torch.ones(1, 2), lambda y, target: y, "read a target within"),
        (nn.Linear(2, 2), torch.ones(1, 2), lambda y: None, "returned None"),
        (Formula(remembering, last=0), torch.ones(1, 2), None, "keeps state .* in last"),
        (
            Formula(lambda m, x: x * m.n.add_(1), n=torch.ones(2)),
            torch.ones(1, 2),
            None,
            "changes n",
        ),
        (Merging(2, 2), torch.ones(1, 2), None, "changes its weights in eval"),
        (
            Formula(lambda m, x: (x * m.w).register_hook(abs), w=parameter()),
            torch.ones(1, 2),
            None,
            "hooks on gradients",
        ),
        (nn.Linear(2, 2), {"a": torch.ones(1, 2), "b": torch.ones(2, 2)}, None, "same batch axis"),
        (nn.Linear(2, 2), torch.ones(1, 2), "crossentropy", "did you mean 'cross_entropy'"),
        (nn.Linear(2, 2), torch.ones(1, 2), nn.MSELoss(), "function of a layer"),
        (nn.Linear(2, 2), torch.ones(1, 2), F.mse_loss, "function of a layer"),
        (Formula(lambda m, x: x if x.sum() > 0 else -x), torch.ones(1, 2), None, "never branches"),
        (
            Formula(lambda m, x: x if x.shape[0] < 8 else -x),
            torch.ones(1, 2),
            None,
            "some batch sizes",
        ),
        (
            Formula(lambda m, x: m.norm(x) + m.norm.running_mean, norm=nn.BatchNorm1d(2)),
            torch.ones(1, 2),
            None,
            "reads norm.running_mean after",
        ),
        (Formula(lambda m, x: x * len(x)), torch.ones(1, 2), None, "mixes the samples"),
        (
            Formula(counting, norm=nn.BatchNorm1d(2)),
            torch.ones(1, 2),
            None,
            "changes norm.running_mean",
        ),
    ],
)
def test_a_slip_gets_a_clear_error(module, example, loss, words):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=words):
        lbann.from_torch(module, example, loss)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: (m.norm(m.linear(x) * 2), m.linear(x))[1],
        lambda m, x: m.norm.running_mean.clone() * m.norm(m.linear(x)),
    ],
)
def test_running_statistics_change_when_they_do_in_pytorch(forward):
    module = Formula(forward, norm=nn.BatchNorm1d(2), linear=nn.Linear(2, 2))
    module.norm.running_mean += 1
    imported_alike(module, torch.randn(4, 2).double())


def test_ranks_whose_modules_differ_are_told_so():
    models = [lbann.from_torch(nn.Linear(2, 2), torch.ones(1, 2)) for _ in range(2)]
    with pytest.raises(ValueError, match="seed them alike"):
        simulate(2, lambda comm: models[comm.rank].setup(2))


def test_the_scripts_of_the_manual_run_on_two_ranks(tmp_path):
    page = (jobs.ROOT / "docs" / "pytorch.md").read_text("utf-8")
    first, second = re.findall(r"(?s)```py\n(.*?)```", page)
    done = jobs.deuteron("run", "-n", 2, jobs.write_script(tmp_path, first + second), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
