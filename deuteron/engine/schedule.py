"""The order in which the stages take the micro-batches: one forward, one backward (1F1B).

With S stages, stage s takes micro-batch k forward at tick 2k + s, and backward at tick
2k + 2S − 1 − s. For three stages and four micro-batches::

    stage 0   F0      F1      F2  B0  F3  B1      B2      B3
    stage 1       F0      F1  B0  F2  B1  F3  B2      B3
    stage 2           F0  B0  F1  B1  F2  B2  F3  B3

So stage s holds the activations of at most S − s micro-batches. A tick is only an order, and no
barrier: after it, just the neighbours that have something for each other meet.
"""

from __future__ import annotations

from typing import NamedTuple

from deuteron.engine.network import Network

_TURNS = 4  # micro-batches for each stage, unless they are given: the bubbles are then under 1/5


class Turn(NamedTuple):
    micro_batch: int
    stage: int
    is_forward: bool


def ticks(micro_batches: int, stages: int, backward: bool) -> list[list[Turn]]:
    """List the turns of each tick. With one stage, this is plain gradient accumulation."""
    found: list[list[Turn]] = [[] for _ in range(2 * (micro_batches + stages - 1))]
    for k in range(micro_batches):
        for s in range(stages):
            found[2 * k + s].append(Turn(k, s, True))
            if backward:
                found[2 * (k + stages) - 1 - s].append(Turn(k, s, False))
    return found


def default_micro_batch_size(network: Network, batch_size: int) -> int:
    """Divide a mini-batch for a plan or a pipeline, but only if that changes no result."""
    if any(layer.mixes_samples for layer in network.layers):
        return batch_size
    if network.micro_batch_size:
        return network.micro_batch_size
    learning = [layer for layer in network.layers if layer.weights]
    places = {(layer.grid, network.stages[layer]) for layer in learning}
    grids, stages = ({place[k] for place in places} for k in (0, 1))
    if not len(places) == len(grids) == len(stages) > 1 or network.grid in grids:
        return batch_size
    replicas = min(x.mesh.shape[-1] if x.mesh else x.grid.size for x in learning)
    return -(-batch_size // (_TURNS * len(stages) * replicas)) * replicas
