"""Where do entries live? Distributed matrices and tensors, over MPI or simulated ranks.

Importing this package does not start MPI. Reading order:

1. `layout`: which rank holds which entries, and the route from one layout to another.
2. `comm`: the grid, and the door that every message goes through.
3. `array`, `transfer`: the one distributed array, and its one copy.
4. `abstract`, `elemental`, `matrix`: Elemental's face of it, with Gemm and NumPy's interface.
5. `tensor`: distconv's face. `maps` has the copy, maps and reductions that take either.
6. `linalg`: factorizations, solvers and spectra.
7. `io`: entries in and out. `arguments` compares what all ranks must pass alike.
8. `pictures` and `testing` are for users.
"""

from distmat import linalg
from distmat.array import DistArray
from distmat.comm import failure as _failure
from distmat.comm.agreement import CommunicationError
from distmat.comm.communicator import Communicator
from distmat.comm.grid import Grid
from distmat.comm.simulated import simulate
from distmat.comm.tracing import trace
from distmat.comm.world import world
from distmat.layout.distribution import CIRC, MC, MD, MR, PAIRS, STAR, VC, VR, Dist
from distmat.maps import copy, entrywise_map, partial_sums, reduce
from distmat.matrix.level1 import axpy, axpy_contract, fill, hadamard, scale, transpose, zero
from distmat.matrix.maps import index_dependent_map
from distmat.matrix.matrix import DistMatrix, DistVector
from distmat.matrix.reductions import dot, norm, nrm2
from distmat.matrix.sampling import bernoulli, gaussian, uniform
from distmat.matrix.summa import gemm, local_product
from distmat.tensor.tensor import DistTensor
from distmat.transfer.redistribution import contract, read_proxy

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
    "DistArray",
    "DistMatrix",
    "DistTensor",
    "DistVector",
    "Grid",
    "axpy",
    "axpy_contract",
    "bernoulli",
    "contract",
    "copy",
    "dot",
    "entrywise_map",
    "fill",
    "gaussian",
    "gemm",
    "hadamard",
    "index_dependent_map",
    "linalg",
    "local_product",
    "norm",
    "nrm2",
    "partial_sums",
    "read_proxy",
    "reduce",
    "scale",
    "simulate",
    "trace",
    "transpose",
    "uniform",
    "world",
    "zero",
]

_failure.install_if_launched()
