"""A tiny random GPT-2 in transformers' files, and the same network in NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.layers.references import attention, token_loss

TOKENS, WIDTH, HEADS, VOCABULARY, LAYERS = 7, 12, 3, 11, 2


def write_gpt2(folder, **changes):
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (TOKENS + 2, WIDTH)}
    modules = {"ln_f": (WIDTH,)}
    for k in range(changes.get("n_layer", LAYERS)):
        modules |= {f"h.{k}.ln_1": (WIDTH,), f"h.{k}.ln_2": (WIDTH,)}
        modules |= {f"h.{k}.attn.c_attn": (WIDTH, 3 * WIDTH), f"h.{k}.attn.c_proj": (WIDTH, WIDTH)}
        modules |= {f"h.{k}.mlp.c_fc": (WIDTH, 4 * WIDTH), f"h.{k}.mlp.c_proj": (4 * WIDTH, WIDTH)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(
        {f"transformer.{name}": array for name, array in tensors.items()},
        folder / "model.safetensors",
    )
    config = {"model_type": "gpt2", "vocab_size": VOCABULARY, "n_positions": TOKENS + 2}
    config |= {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, **changes}
    (folder / "config.json").write_text(json.dumps(config))
    return {name: array.astype(np.float64) for name, array in tensors.items()}


def text(count, seed=0, ignored=0.3):
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, VOCABULARY, (count, TOKENS + 1))
    labels = np.where(rng.random((count, TOKENS)) < ignored, -100, ids[:, 1:])
    return {"samples": ids[:, :-1], "labels": labels}


def logits(w, ids):
    def norm(x, name):
        x = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: ids.shape[1]]
    for block in (f"h.{k}" for k in range(LAYERS)):
        qkv = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").reshape(
            *ids.shape, 3, HEADS, -1
        )
        h = attention(*np.moveaxis(qkv, 2, 0), causal=True).reshape(x.shape)
        x = x + linear(h, f"{block}.attn.c_proj")
        h = linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + linear(h, f"{block}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def loss(w, batch, smoothing=0):
    return token_loss(logits(w, batch["samples"]), batch["labels"], smoothing).mean()
