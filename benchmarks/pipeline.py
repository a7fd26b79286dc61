"""Two stages with eight micro-batches, beside one rank of one thread."""

from functools import partial

from benchmarks.harness import Contender, compare, fastest, report_ratio, stepping

TURNS = 8


def models():
    from benchmarks import zoo

    return {
        "Transformer, 13 M weights, 16 texts of 128": partial(zoo.transformer, 16, 128, 512, 4),
        "Perceptron, 8 M weights, batch 2,048": partial(zoo.perceptron, 2048, [1024] * 9),
    }


def step(name, way, turns):
    import deuteron as lbann

    model, batch = models()[name](way)
    model.micro_batch_size = (size := len(batch["samples"])) // turns
    model.setup(size, optimizer=lbann.Adam(1e-6))
    return stepping(lambda: model.train_step(batch))


def main():
    for name, build in models().items():
        ways = {
            "1 rank": ("data", 1, 1),
            f"1 rank, {TURNS} micro-batches": ("data", TURNS, 1),
            "2 ranks, data-parallel": ("data", 1, 2),
            f"2 stages, {TURNS} micro-batches": ("stages", TURNS, 2),
        }
        jobs = [
            Contender(label, step, {"name": name, "way": way, "turns": turns}, ranks, 1)
            for label, (way, turns, ranks) in ways.items()
        ]
        results = compare(name, jobs, rtol=0.05)
        speed_up = fastest(results, "1 rank") / fastest(results, "2 stages")
        report_ratio("speed over the faster single rank", speed_up, at_least=1.6)
        shares = [build("stages")[0].explain(TURNS, grid=2, rank=k).memory.weights for k in (0, 1)]
        print("  weights on each stage:", *(f"{share / sum(shares):.0%}" for share in shares))
