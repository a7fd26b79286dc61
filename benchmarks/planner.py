"""The planner: its choices beside a person's, its estimates, its memory limit and its own time."""

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import Contender, compare, report_ratio, stepping

RATE = 1e-6


def step(name, way, limit=None):
    import deuteron as lbann
    from benchmarks.zoo import HEAVY, ZOO

    if limit:
        os.environ["DEUTERON_MEMORY_LIMIT"] = str(limit)
    model, batch = (ZOO | HEAVY)[name][0](way)
    size = len(batch["samples"])
    model.setup(size, optimizer=lbann.Adam(RATE), parallel="auto" if way is None else None)
    return stepping(lambda: model.train_step(batch))


def explained(build, way):
    import deuteron as lbann

    model, batch = build(way)
    parallel = "auto" if way is None else None
    return model.explain(len(batch["samples"]), None, lbann.Adam(), 2, parallel=parallel)


def choices():
    from benchmarks.zoo import ZOO
    from deuteron.explanation import Machine

    errors, ratios, machine = [], [], Machine.measure()
    for name, (build, ways) in ZOO.items():
        jobs = [
            Contender(way or "auto", step, {"name": name, "way": way}, 2, 1)
            for way in (None, *ways)
        ]
        before = machine
        seconds = [result.seconds for result in compare(name, jobs, 0.05, 0.15).values()]
        machine = Machine.measure()  # on both sides, since a shared machine's speed drifts
        plans = [explained(build, way) for way in (None, *ways)]
        estimates = np.mean([[x.estimate(m).seconds for x in plans] for m in (before, machine)], 0)
        errors += list(own := np.divide(estimates, seconds) - 1)
        print("  errors of the estimates:", *(f"{error:+.0%}" for error in own))
        ratios.append(seconds[0] / min(seconds[1:]))
        report_ratio("the plan over the best by hand", ratios[-1], at_most=1.05)
    print(f"\n{machine}\nThe worst error is {np.abs(errors).max():.0%}.")
    report_ratio("the median error", np.median(np.abs(errors)), at_most=0.12)
    report_ratio("the worst plan over the best by hand", max(ratios), at_most=1.05)


def limits():
    """Resident memory is counted beyond the batch and a tiny model's, which is Python's own."""
    from benchmarks.zoo import HEAVY, ZOO

    idle = Contender("a tiny model", step, {"name": next(iter(ZOO)), "way": "data"}, 2, 1)
    (base,) = (
        result.peak_bytes for result in compare("Memory", [idle], seconds_per_round=0).values()
    )
    for name, (build, _) in HEAVY.items():
        data = sum(field.nbytes for field in build(None)[1].values())
        limit = int(0.7 * 2 * explained(build, "data").memory.total)
        options = {
            "data": {"way": "data"},
            f"auto within {limit / 2**20:.0f} MiB": {"way": None, "limit": limit},
        }
        jobs = [
            Contender(label, step, {"name": name} | own, 2, 1) for label, own in options.items()
        ]
        for label, result in compare(name, jobs, 0.05, 0).items():
            used = 2 * (result.peak_bytes - base - data) / limit
            if label == "data":
                print(f"  data-parallel memory over the limit: {used:.2f}")
            else:
                report_ratio("the plan's memory over the limit", used, at_most=1)


def seven_billion(folder):
    """Write Llama 2 7B's config, and an index to tensors that are never read."""
    parts = "input_layernorm", "post_attention_layernorm"
    parts += (
        *(f"self_attn.{x}_proj" for x in "qkvo"),
        *(f"mlp.{x}_proj" for x in ("gate", "up", "down")),
    )
    names = ["model.embed_tokens", "model.norm", "lm_head"]
    names += [f"model.layers.{k}.{part}" for k in range(32) for part in parts]
    save_file(
        {f"{name}.weight": np.zeros(1, np.float32) for name in names}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))


def large_plans():
    from dataclasses import replace

    import deuteron as lbann
    from deuteron.explanation import Machine

    nodes = {
        "nodes like this one": "auto",
        "nodes of 32 ranks and 128 GiB": replace(
            Machine.typical(), ranks_per_node=32, memory=2**37
        ),
        "nodes of 8 GPUs and 320 GiB": replace(
            Machine.typical("gpu"), ranks_per_node=8, memory=320 * 2**30
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        seven_billion(Path(folder))
        model = lbann.models.llama(folder, seq_len=2048)
        for label, parallel in nodes.items():
            for batch in (64, 1024):
                start = time.perf_counter()
                plan = model.explain(batch, None, lbann.AdamW(), 512, parallel=parallel).plan
                seconds = time.perf_counter() - start
                print(f"\n7 billion weights on 512 ranks, {label}: {plan.stages} stage(s)")
                print(*(f"  {table.title}" for table in plan.tables()), sep="\n")
                report_ratio("seconds to plan", seconds, at_most=30)


def main():
    choices()
    limits()
    large_plans()
