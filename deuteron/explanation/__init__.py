"""What a step will cost, told before it runs: `Model.explain` and `deuteron explain`.

`reading` records one rank's step on a grid that need not exist, and reads the `costs` off that
recording. `tables` shows them. `deuteron.planning` turns them into seconds.
`timeline` tells where the time of real steps went.
"""

from deuteron.explanation.costs import Explanation, LayerCost, Memory, Transfer, WeightsCost
from deuteron.planning.machine import Estimate, Machine
from deuteron.planning.plan import Plan

__all__ = [
    "Estimate",
    "Explanation",
    "LayerCost",
    "Machine",
    "Memory",
    "Plan",
    "Transfer",
    "WeightsCost",
]
