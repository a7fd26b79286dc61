"""Where do entries live? Elemental's distributed matrices, over MPI or simulated ranks.

Importing this package does not start MPI. Reading order:

1. `grid`, `distribution`, `abstract`: the grid, the pairs such as [MC,MR], and who owns what.
2. `elemental`, `matrix`: storage, alignment and views, and DistMatrix itself.
3. `mesh`, `layout`, `planner`, `moves`, `redistribution`: from any layout to any other.
4. `summa`, `maps`: products, entry-wise functions and reductions.
5. `comm`: the door that every message goes through.
"""

from distmat.comm import failure as _failure
from distmat.comm.communicator import Communicator
from distmat.comm.simulated import CommunicationError, simulate
from distmat.comm.tracing import trace
from distmat.comm.world import world
from distmat.distribution import CIRC, MC, MD, MR, PAIRS, STAR, VC, VR, Dist
from distmat.grid import Grid
from distmat.maps import entrywise_map, partial_sums, reduce
from distmat.matrix import DistMatrix
from distmat.redistribution import contract, copy, read_proxy
from distmat.summa import gemm, local_product

__all__ = [
    "CIRC",
    "MC",
    "MD",
    "MR",
    "PAIRS",
    "STAR",
    "VC",
    "VR",
    "CommunicationError",
    "Communicator",
    "Dist",
    "DistMatrix",
    "Grid",
    "contract",
    "copy",
    "entrywise_map",
    "gemm",
    "local_product",
    "partial_sums",
    "read_proxy",
    "reduce",
    "simulate",
    "trace",
    "world",
]

_failure.install_if_launched()
