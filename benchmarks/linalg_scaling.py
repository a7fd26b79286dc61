"""The words and the memory of the linear algebra, counted on simulated ranks."""

from tests.support.demands import CALLS, demands

N, RANKS = 256, (4, 16, 64)


def main():
    print(f"\nWords over n²/√p, and memory over n²/p, for n = {N} and p = {RANKS}")
    for name in CALLS:
        cells = ("{:8.2f}{:7.2f}".format(*demands(name, ranks, N)) for ranks in RANKS)
        print(f"  {name:10}", *cells, flush=True)
