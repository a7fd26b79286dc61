"""A training step of PyTorch modules, as they are and through `from_torch`, with AdamW."""

import os

from benchmarks import floors, peers
from benchmarks.harness import CORES, Contender, compare, fastest, report_ratio, stepping

RATE = 1e-5
TITLES = {
    "unet": "U-Net, 4×3×96×96",
    "resnet": "ResNet-50, 8×3×224×224",
    "vit": "ViT-Base, 4×3×224×224",
    "distilbert": "DistilBERT, 8×128 tokens",
}


def problem(name):
    """The module, without dropout, its inputs by keyword, and the labels."""
    import torch
    import transformers

    from tests.support.pytorch import UNet

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    if name == "unet":
        return UNet(32), {"x": torch.randn(4, 3, 96, 96)}, torch.randint(3, (4, 96, 96))
    if name == "distilbert":
        module = transformers.AutoModelForSequenceClassification.from_pretrained(
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            **dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0),
        )
        mask = torch.arange(128) < torch.randint(96, 129, (8, 1))
        inputs = {"input_ids": torch.randint(1000, 30000, (8, 128)), "attention_mask": mask.long()}
        return module.train(), inputs, torch.randint(2, (8,))
    source, size = {
        "resnet": ("microsoft/resnet-50", 8),
        "vit": ("google/vit-base-patch16-224", 4),
    }[name]
    module = transformers.AutoModelForImageClassification.from_pretrained(source).train()
    return module, {"pixel_values": torch.randn(size, 3, 224, 224)}, torch.randint(1000, (size,))


def deuteron_step(name):
    import deuteron as lbann

    module, inputs, labels = problem(name)
    model = lbann.from_torch(module, inputs, loss="cross_entropy")
    model.setup(len(labels), optimizer=lbann.AdamW(RATE))
    return floors.training(model, {k: x.numpy() for k, x in (inputs | {"labels": labels}).items()})


def torch_step(name, compiled=False, channels_last=False):
    import torch

    module, inputs, labels = problem(name)
    if channels_last:
        module.to(memory_format=torch.channels_last)
        inputs = {k: x.contiguous(memory_format=torch.channels_last) for k, x in inputs.items()}

    def loss():
        result = module(**inputs)
        return torch.nn.functional.cross_entropy(getattr(result, "logits", result), labels)

    adam = torch.optim.AdamW(module.parameters(), RATE, fused=True)
    return stepping(peers.torch_training(loss, adam, compiled))


def main():
    """`BENCHMARK_MODELS=unet,vit` runs only those."""
    for name in os.environ.get("BENCHMARK_MODELS", ",".join(TITLES)).split(","):
        own, last = {"name": name}, {"channels_last": name in ("unet", "resnet")}
        contenders = [
            Contender(f"Deuteron, 1 rank of {CORES} threads", deuteron_step, own),
            Contender(f"Deuteron, {CORES} ranks", deuteron_step, own, CORES),
            Contender("PyTorch", torch_step, own),
            *[Contender("PyTorch, channels last", torch_step, own | last)] * any(last.values()),
            Contender("PyTorch, compiled", torch_step, own | last | {"compiled": True}),
            *floors.RATES,
        ]
        results = compare(TITLES[name], contenders, rtol=2e-2, seconds_per_round=0.01)
        ours = contenders[0].name
        floors.report_floor(results, ours, ours)
        speed = fastest(results, "PyTorch") / results[ours].seconds
        report_ratio("fastest PyTorch / Deuteron", speed, at_least=1.2)
