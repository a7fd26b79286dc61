"""SmolLM2 and tiny Llamas against transformers. It needs the Hugging Face hub, or its cache."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    LlamaConfig,
    LlamaForCausalLM,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import deuteron as lbann
from deuteron.models.generation import Sampler
from tests.support import jobs

NAME, NEW = "HuggingFaceTB/SmolLM2-135M", 12
PROMPTS = ["The capital of France is", "A deuteron, the nucleus of heavy hydrogen, is made of"]
SCRIPT = """
    import json, sys, numpy as np, deuteron as lbann
    from distmat import world

    name, ids, prompts, new = json.loads(sys.argv[1])
    model = lbann.models.llama(name, len(ids) - 1, world().size)
    model.setup(1)
    batch = {"samples": np.array([ids[:-1]]), "labels": np.array([ids[1:]])}
    results = {"logits": model.predict(batch, "logits"), "loss": model.predict(batch, "loss")}
    results["text"] = [text[-new:] for text in lbann.models.generate(model, prompts, new)]
    if world().rank == 0:
        np.savez("results.npz", **results)
"""


@pytest.fixture(scope="module")
def oracle():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = LlamaForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    ids, prompts = tokenizer(" ".join(PROMPTS)).input_ids, tokenizer(PROMPTS).input_ids
    with torch.no_grad():
        output = model(torch.tensor([ids]), labels=torch.tensor([ids]))
    text = [greedy(model, prompt, NEW)[-NEW:] for prompt in prompts]
    return json.dumps([NAME, ids, prompts, NEW]), output.logits[:, :-1], output.loss.item(), text


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=count)[0].tolist()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_smollm2_gives_the_logits_loss_and_text_of_transformers(tmp_path, oracle, ranks):
    task, logits, loss, text = oracle
    script = jobs.write_script(tmp_path, SCRIPT)
    done = jobs.deuteron("run", "-n", ranks, script, task, cwd=tmp_path, timeout=900)
    assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "results.npz") as found:
        print(
            "largest differences:",
            abs(found["logits"] - logits.numpy()).max(),
            found["loss"] - loss,
        )
        assert_allclose(found["logits"], logits, rtol=0, atol=1e-3)
        assert_allclose(found["loss"], loss, rtol=0, atol=1e-4)
        assert_equal(found["text"], text)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True, "pad_token_id": 3, "num_key_value_heads": 1},
        {"attention_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.1, "pad_token_id": -1},
        {"mlp_bias": True, "hidden_act": "gelu_pytorch_tanh", "num_key_value_heads": 4},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 20.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 99.0, "original_max_position_embeddings": 30}},
        {
            "rope_parameters": None,
            "rope_theta": 7.0,
            "rope_scaling": {"type": "linear", "factor": 2.0},
        },
        {"rope_parameters": None, "rope_theta": 99.0, "rope_scaling": LLAMA3},
        {"rope_theta": 5.0, "original_max_position_embeddings": 20, "rope_scaling": LLAMA3},
    ],
    ids=json.dumps,
)
def test_other_configurations_in_several_files_of_bfloat16(tmp_path, changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 2, "vocab_size": 13}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 10}
    sizes |= {"max_position_embeddings": 40}
    shaping = {name: value for name, value in changes.items() if "rope" not in name}
    random = LlamaForCausalLM(LlamaConfig(**sizes | shaping))
    for parameter in random.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    random.bfloat16().save_pretrained(tmp_path, max_shard_size=2000)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1

    theirs = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ids = torch.tensor(np.random.default_rng(0).permutation(26).reshape(2, 13) % 13)
    (loss := theirs(ids, labels=ids).loss).backward()
    (ours := lbann.models.llama(tmp_path, 12)).setup(2, optimizer=lbann.SGD(0.1), backend="numpy")
    batch = {"samples": ids[:, :-1].numpy(), "labels": ids[:, 1:].numpy()}
    found, gradients = ours.gradients(batch)
    assert found == pytest.approx(loss.item(), rel=1e-5)
    for name, parameter in theirs.named_parameters():
        assert_allclose(gradients[name], parameter.grad, atol=1e-5, err_msg=name)
    assert lbann.models.generate(ours, [5, 6], 30).tolist() == greedy(theirs, [5, 6], 30)

    ours.train_step(batch)
    lbann.models.export_llama(ours, tmp_path / "tuned", tmp_path)
    tuned, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "tuned", output_loading_info=True
    )
    assert not any(report.values())
    assert_allclose(tuned(ids[:, :-1]).logits.detach(), ours.predict(batch, "logits"), atol=1e-5)


def test_gpt2_writes_and_stops_as_it_does_in_transformers(tmp_path):
    torch.manual_seed(1)
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 2, "vocab_size": 13, "initializer_range": 1.0}
    theirs = AutoModelForCausalLM.from_config(
        GPT2Config(**sizes, bos_token_id=0, eos_token_id=None)
    )
    theirs.generation_config.eos_token_id = greedy(theirs.eval(), [1, 2], 8)[-1]
    theirs.save_pretrained(tmp_path)
    (ours := lbann.models.gpt2(tmp_path, 4)).setup(1, backend="numpy")
    ids = torch.tensor([[1, 2], [7, 3], [4, 4]])
    expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20)
    assert_equal(lbann.models.generate(ours, ids, 20), expected.numpy())


@pytest.mark.parametrize("settings", [(0.7, 6, 0.8), (1.5, 40, 0.5), (3.0, 4, 1.0)])
def test_the_tokens_that_may_be_drawn_are_those_of_transformers(settings):
    scores = logits = torch.tensor(np.random.default_rng(0).normal(size=(1, 30)))
    warpers = TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
    for warper, setting in zip(warpers, settings, strict=True):
        scores = warper(setting)(None, scores)
    drawn = {Sampler(*settings).pick(logits[0].numpy(), (k,)) for k in range(500)}
    assert drawn == set(np.flatnonzero(scores.isfinite()))


def test_the_script_of_the_manual_learns_its_sentence(tmp_path):
    script = (
        (jobs.ROOT / "docs" / "transformers.md").read_text().split("```py\n")[1].split("```")[0]
    )
    done = jobs.deuteron("run", jobs.write_script(tmp_path, script), cwd=tmp_path, timeout=900)
    assert "A deuteron is a proton that holds on to a neutron." in done.stdout, done.stderr
    (tmp_path / "tuned" / "model.safetensors").unlink()
