"""How the reference step's time and memory grow at ten times the width, depth and batch."""

from benchmarks.harness import CORES, Contender, compare
from benchmarks.reference_step import SIZES, deuteron_step, jax_step, torch_step

BATCH, D, H = SIZES["small"]
GROWN = {
    "The small reference step": (BATCH, D, H),
    "Ten times the width H": (BATCH, D, 10 * H),
    "Ten times the blocks": (BATCH, D, H, 20),
    "Ten times the batch": (10 * BATCH, D, H),
}


def main():
    base = None
    for title, size in GROWN.items():
        options = {"size": size}
        contenders = [
            Contender(f"Deuteron, {CORES} ranks", deuteron_step, options, ranks=CORES),
            Contender("PyTorch", torch_step, options),
            Contender("JAX, 1 device", jax_step, options | {"devices": 1}),
            Contender(f"JAX, {CORES} devices", jax_step, options | {"devices": CORES}),
        ]
        results = compare(title, contenders, rtol=5e-3)
        base = base or results
        for name, result in results.items():
            more = (result.peak_bytes - base[name].peak_bytes) / 2**20
            print(f"  {name}: {result.seconds / base[name].seconds:.1f}× the time, {more:+.0f} MiB")
