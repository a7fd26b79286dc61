"""A tiny random Llama in transformers' files, and the same network in NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.layers.references import attention, by_rms, rotary, token_loss
from tests.support.gpt2 import VOCABULARY

WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD_DIM, LAYERS, POSITIONS, BASE = 12, 10, 6, 3, 4, 2, 600, 50.0


def write_llama(folder, **changes):
    """Its head is not tied, and it has biases."""
    modules = {"model.norm": (WIDTH,)}
    for block in (f"model.layers.{k}" for k in range(LAYERS)):
        shapes = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
        shapes |= {f"self_attn.{x}_proj": (KEY_HEADS * HEAD_DIM, WIDTH) for x in "kv"}
        shapes |= {"self_attn.q_proj": (HEADS * HEAD_DIM, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH)}
        shapes |= {"self_attn.o_proj": (WIDTH, HEADS * HEAD_DIM), "mlp.down_proj": (WIDTH, HIDDEN)}
        shapes |= {"mlp.gate_proj": (HIDDEN, WIDTH)}
        modules |= {f"{block}.{name}": shape for name, shape in shapes.items()}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items() if "proj" in name}
    shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (VOCABULARY, WIDTH))
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.normal("norm" in name, 0.4 / 4 ** ("bias" in name), shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH}
    config |= {"intermediate_size": HIDDEN, "num_hidden_layers": LAYERS, "head_dim": HEAD_DIM}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "rope_theta": BASE}
    config |= {"max_position_embeddings": POSITIONS, "attention_bias": True, "mlp_bias": True}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return {name: array.astype(np.float64) for name, array in tensors.items()}


def logits(w, ids):
    def norm(x, name):
        return by_rms(x, -1) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}_proj.weight"].T + w[f"{name}_proj.bias"]

    x = w["model.embed_tokens.weight"][ids]
    frequencies = BASE ** -(np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    for block in (f"model.layers.{k}" for k in range(LAYERS)):
        h = norm(x, f"{block}.input_layernorm")
        q, k, v = (
            linear(h, f"{block}.self_attn.{y}").reshape(*ids.shape, -1, HEAD_DIM) for y in "qkv"
        )
        h = attention(rotary(q, frequencies), rotary(k, frequencies), v, causal=True)
        x = x + linear(h.reshape(*ids.shape, -1), f"{block}.self_attn.o")
        h = norm(x, f"{block}.post_attention_layernorm")
        gate, up = linear(h, f"{block}.mlp.gate"), linear(h, f"{block}.mlp.up")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{block}.mlp.down")
    return norm(x, "model.norm") @ w["lm_head.weight"].T


def loss(w, batch):
    return token_loss(logits(w, batch["samples"]), batch["labels"], 0).mean()
