"""Fine-tune a GPT-2 or a Llama on a text file, and print a sample. It needs the extra `hub`.

    deuteron run -n 2 examples/gpt2.py book.txt --prompt "Once upon a time"

Started again, on any number of ranks, it resumes from its checkpoint.
"""

import argparse
import zlib
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import deuteron as lbann
from deuteron.models import export_gpt2, export_llama, generate, gpt2, llama
from deuteron.models.hub import Repository
from distmat import world
from distmat.io.files import check_folder

IGNORED = -100


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--tensor-parallel", type=int, help="ranks that share a sample (default: all)")
    add("--seq-len", type=int, default=128)
    add("--batch-size", type=int, default=4)
    add("--micro-batch-size", type=int, help="accumulate gradients over so many samples at a time")
    add("--recompute", action="store_true", help="keep less for backprop, and compute it again")
    add("--epochs", type=int, default=1, help="in all, with those before the checkpoint")
    add("--learning-rate", type=float, default=1e-4)
    add("--checkpoint", default="gpt2-checkpoints", metavar="DIR")
    add("--export", metavar="DIR", help="write a folder that transformers loads")
    add("--prompt", default="The")
    add("--tokens", type=int, default=40, help="the most to generate")
    add("--top-k", type=int, default=40)
    options = parser.parse_args()
    try:
        options.text = options.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    if len(options.text.split()) < 2 or not options.prompt or options.top_k < 1:
        parser.error("the text needs two words at least, the prompt one, and --top-k is at least 1")
    if options.seq_len < 1:
        parser.error("--seq-len must be at least 1")
    try:
        if options.export:
            check_folder(Path(options.export))
    except OSError as error:
        parser.error(f"--export {error}")
    return options


def sequences(ids, length):
    """Each token's label is the next one. The last sequence is padded with what does not count."""
    padding = 0, -(len(ids) - 1) % length
    return {
        "samples": np.pad(ids[:-1], padding).reshape(-1, length),
        "labels": np.pad(ids[1:], padding, constant_values=IGNORED).reshape(-1, length),
    }


def main():
    options = parse_options()
    repository = Repository(options.model)
    tokenizer = Tokenizer.from_file(str(repository.file("tokenizer.json")))
    is_llama = repository.json("config.json").get("model_type") == "llama"
    load, export = (llama, export_llama) if is_llama else (gpt2, export_gpt2)
    data = {"train": sequences(tokenizer.encode(options.text).ids, options.seq_len)}
    model = load(
        options.model,
        options.seq_len,
        options.tensor_parallel or world().size,
        recompute=options.recompute,
        micro_batch_size=options.micro_batch_size,
    )
    model.epochs = options.epochs
    # A checkpoint of another model or text is refused, and not resumed.
    model.data_info |= {"model": options.model, "text": zlib.crc32(options.text.encode())}
    model.callbacks += [
        lbann.CallbackProgressBar(),
        lbann.CallbackCheckpoint(options.checkpoint, checkpoint_secs=600, keep=1),
    ]
    lbann.run(lbann.Trainer(options.batch_size), model, data, lbann.Adam(options.learning_rate))
    if options.export:
        export(model, options.export, options.model)
    prompt = tokenizer.encode(options.prompt).ids
    sample = generate(model, prompt, options.tokens, temperature=1, top_k=options.top_k)
    if world().rank == 0:
        print(tokenizer.decode(sample))


if __name__ == "__main__":
    main()
