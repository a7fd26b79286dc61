"""What a step will cost, told before it runs: `Model.explain` and `deuteron explain`.

`planning` records one rank's step on a grid that need not exist, and reads the `costs` off that
recording. `tables` shows them. `machine` turns them into seconds, at rates that it can measure.
`timeline` tells where the time of real steps went.
"""

from deuteron.explanation.costs import Explanation, LayerCost, Memory, Transfer, WeightsCost
from deuteron.explanation.machine import Estimate, Machine

__all__ = ["Estimate", "Explanation", "LayerCost", "Machine", "Memory", "Transfer", "WeightsCost"]
