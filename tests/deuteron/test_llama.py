"""A tiny random Llama, split every way. `tests/peers` compares with transformers."""

import json
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import load_file, save_file

import deuteron as lbann
from deuteron.models import export_gpt2, export_llama, llama
from distmat import simulate, trace
from tests.support import llama as tiny
from tests.support.gpt2 import TOKENS, text

pytestmark = pytest.mark.usefixtures("reference_backend")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny.write_llama(folder)


def ready(folder, tensor_parallel=1, **options):
    model = llama(folder, TOKENS, tensor_parallel, **options)
    model.setup(3, optimizer=lbann.Adam(0.01), dtype="float64")
    return model


@pytest.mark.parametrize(
    ("ranks", "tensor_parallel"),
    [
        (1, 1),
        (2, 2),
        *(pytest.param(*x, marks=pytest.mark.sweep) for x in [(4, 4), (6, 3), (2, 1)]),
    ],
)
def test_logits_loss_and_gradients_are_those_of_numpy(stored, ranks, tensor_parallel):
    def work(comm):
        model = ready(stored[0], tensor_parallel)
        return model.predict(batch, "logits"), model.get_weights(), *model.gradients(batch)

    batch, w, rng = text(3), stored[1], np.random.default_rng(1)
    logits, weights, loss, gradients = simulate(ranks, work)[-1]
    assert_equal(weights, w)
    assert_allclose(logits, tiny.logits(w, batch["samples"]), atol=1e-10)
    assert loss == pytest.approx(tiny.loss(w, batch), rel=1e-10)
    for name, array in w.items():  # the slope along a random direction, for each tensor
        step = 1e-6 * rng.normal(size=array.shape)
        up, down = (tiny.loss(w | {name: array + sign * step}, batch) for sign in (1, -1))
        assert (gradients[name] * step).sum() == pytest.approx((up - down) / 2, abs=1e-12)


@pytest.mark.sweep
def test_dropout_recomputation_and_accumulation_train_alike_on_any_grid(tmp_path):
    def losses(*split, **options):
        model = ready(tmp_path, *split, **options)
        return [model.train_step(text(3, seed)) for seed in range(3)]

    w = tiny.write_llama(tmp_path, attention_dropout=0.3)
    found = simulate(4, lambda _: losses(2, recompute=True, micro_batch_size=2))[0]
    assert_allclose(found, losses(), rtol=1e-7)
    assert abs(found[0] - tiny.loss(w, text(3))) > 1e-3


@pytest.mark.parametrize("ranks", [2, 3, 4], ids=["uneven heads", "even", "a rank without"])
def test_a_block_sends_the_volume_of_two_all_reduces_each_way(stored, ranks):
    def work(comm):
        model = llama(stored[0], 12, tensor_parallel=ranks)
        model.setup(1, optimizer=lbann.Adam())
        with trace() as messages:
            model.train_step(dict.fromkeys(["samples", "labels"], np.ones((1, 12), int)))
        split = [w for w in model.session.network.weights if w.shape.cols]
        sent = [e for e in messages.events if e.label.startswith("layers.1.")]
        assert {e.label for e in messages.events}.isdisjoint(w.name for w in split)
        return sent, [w.values.local.size / w.values.size for w in split]

    all_reduce, results = 2 * (ranks - 1) * 12 * tiny.WIDTH * 4 // ranks, simulate(ranks, work)
    for events, _ in results:
        assert Counter(event.op for event in events) == {"allgather": 4, "reduce_scatter": 4}
        assert sum(event.bytes_sent for event in events) == 4 * all_reduce
    assert_allclose(np.sum([shares for _, shares in results], axis=0), 1)


def test_an_export_is_in_the_form_that_it_came_in_and_a_checkpoint_opens(stored, tmp_path):
    def work(comm):
        export_llama(model := ready(stored[0], 2), tmp_path / "same", stored[0])
        model.train_step(text(3))
        export_llama(model, tmp_path / "tuned", stored[0])
        model.save(tmp_path / "saved")
        return model.predict(text(2), "logits")

    logits = simulate(2, work)[0]
    assert_equal(load_file(tmp_path / "same" / "model.safetensors"), stored[1])
    assert_allclose(ready(tmp_path / "tuned").predict(text(2), "logits"), logits, atol=1e-4)
    assert_allclose(lbann.load(tmp_path / "saved").predict(text(2), "logits"), logits)
    with pytest.raises(ValueError, match="is not a GPT-2"):
        export_gpt2(ready(stored[0]), tmp_path / "other", stored[0])


def test_a_model_saved_without_its_head_loads_if_that_is_tied(tmp_path):
    w = tiny.write_llama(tmp_path, tie_word_embeddings=True)
    tensors = {name.removeprefix("model."): w[name] for name in w if name != "lm_head.weight"}
    tensors["layers.0.self_attn.rotary_emb.inv_freq"] = tensors["layers.2.x"] = np.ones(2)
    save_file(tensors, tmp_path / "model.safetensors")
    expected = tiny.logits(
        w | {"lm_head.weight": w["model.embed_tokens.weight"]}, text(2)["samples"]
    )
    assert_allclose(ready(tmp_path).predict(text(2), "logits"), expected)


LLAMA3 = {"rope_type": "llama3", "factor": 2, "low_freq_factor": 4, "high_freq_factor": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "gemma"),
        ({"hidden_act": "relu2"}, "hidden_act must be one of"),
        ({"num_key_value_heads": 4}, "does not divide num_attention_heads"),
        ({"head_dim": None, "hidden_size": 13}, "does not divide hidden_size"),
        ({"head_dim": 3}, "even head_dim"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        ({"rope_parameters": {"rope_type": "linear"}}, "needs a factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "from layer to layer"),
        ({"rope_scaling": LLAMA3}, "must be below high_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"pad_token_id": 11}, "pad_token_id"),
        ({"mlp_bias": False}, r"the tensor model\.layers\.0\.mlp\.down_proj\.bias no use"),
    ],
    ids=json.dumps,
)
def test_a_configuration_that_would_be_computed_wrongly_is_refused(tmp_path, changes, message):
    tiny.write_llama(tmp_path, **changes)
    with pytest.raises(ValueError, match=f"is not a Llama that we can build: .*{message}"):
        llama(tmp_path, TOKENS)
