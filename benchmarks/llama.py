"""SmolLM2-135M in float32: a fine-tuning step with AdamW, and greedy generation from one prompt."""

import numpy as np

from benchmarks import floors, peers
from benchmarks.gpt2 import BATCH, RATE, TOKENS, token_ids
from benchmarks.harness import CORES, Contender, Work, compare, fastest, report_ratio, stepping

NAME, VOCABULARY, PROMPT, NEW = "HuggingFaceTB/SmolLM2-135M", 49152, 16, 32
TEXT = "The deuteron is the nucleus of heavy hydrogen. It holds one proton and one neutron, which"


def our_model(tensor_parallel, optimizer=None):
    import deuteron as lbann

    model = lbann.models.llama(NAME, TOKENS, tensor_parallel)
    model.setup(BATCH, optimizer=optimizer)
    return model


def their_model():
    import torch
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()
    return LlamaForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def deuteron_step(tensor_parallel=1):
    import deuteron as lbann

    model, ids = our_model(tensor_parallel, lbann.AdamW(RATE)), token_ids(TOKENS, VOCABULARY)
    return floors.training(model, {"samples": ids[:, :-1], "labels": ids[:, 1:]})


def transformers_step(compiled=False):
    import torch

    model, ids = their_model(), torch.tensor(token_ids(TOKENS, VOCABULARY))

    def loss():
        logits = model(ids[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    adamw = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    return stepping(peers.torch_training(loss, adamw, compiled))


def prompt_ids():
    from tokenizers import Tokenizer

    from deuteron.models.hub import Repository

    tokenizer = Tokenizer.from_file(str(Repository(NAME).file("tokenizer.json")))
    return np.array([tokenizer.encode(TEXT).ids[:PROMPT]])


def deuteron_text(tensor_parallel=1):
    from deuteron.models import generate

    model, ids = our_model(tensor_parallel), prompt_ids()

    def write():
        return generate(model, ids, NEW, stop_tokens=())

    return Work(write, write)


def transformers_text(compiled=False):
    """To be compiled once, a step needs a cache of a fixed size."""
    import torch

    model, ids = their_model(), torch.tensor(prompt_ids())
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": NEW, "eos_token_id": None}
    if compiled:
        model.forward = torch.compile(model.forward, dynamic=False)
        options["cache_implementation"] = "static"

    def write():
        with torch.inference_mode():
            return model.generate(ids, **options).numpy()

    return Work(write, write)


def contenders(ours, theirs):
    return [
        Contender(f"Deuteron, 1 rank of {CORES} threads", ours),
        Contender("Deuteron, 2 ranks, tensor-parallel", ours, {"tensor_parallel": 2}, ranks=2),
        Contender("transformers on PyTorch", theirs),
        Contender("transformers, compiled", theirs, {"compiled": True}),
    ]


def fine_tuning():
    everyone = contenders(deuteron_step, transformers_step) + floors.RATES
    everyone.insert(1, Contender("Deuteron, 2 ranks, data-parallel", deuteron_step, ranks=2))
    title = f"Fine-tuning SmolLM2-135M, {BATCH}×{TOKENS} tokens"
    results = compare(title, everyone, rtol=5e-3, seconds_per_round=0.01)
    floors.report_floor(results, everyone[0].name, everyone[0].name)
    speed = fastest(results, "transformers") / fastest(results, "Deuteron")
    report_ratio("transformers / Deuteron", speed, at_least=1.3)


def generation():
    title = f"Generating from SmolLM2-135M, {NEW} tokens after {PROMPT}"
    results = compare(
        title, contenders(deuteron_text, transformers_text), 0, seconds_per_round=0.01
    )
    speed = fastest(results, "transformers") / fastest(results, "Deuteron")
    report_ratio("transformers / Deuteron", speed, at_least=1.5)


def main():
    fine_tuning()
    generation()
