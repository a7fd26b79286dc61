"""What the environment says about the launcher that started this process, before MPI starts."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

# Each launcher's variables: the job's size, this process's rank, and the ranks on this node.
_LAUNCHERS = {
    "Open MPI's mpiexec": (
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "an MPICH-style launcher": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"),
    "Slurm's srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE"),
}
_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_", "HYDRA_", "HYDI_", "MPI_LOCAL", "SLURM_STEP_")
_OTHER_RANK_VARIABLES = ("PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK", "JSM_NAMESPACE_RANK")

LOCAL_TRANSPORTS = {"UCX_TLS": "self,sm"}
"""Keeps a job on one node in shared memory. Otherwise every rank opens TCP listeners."""


class Job(NamedTuple):
    launcher: str
    size: int
    rank: int
    on_one_node: bool


def announced_job() -> Job | None:
    for launcher, names in _LAUNCHERS.items():
        size, rank, local_size = (os.environ.get(name, "") for name in names)
        if size.isdigit():
            return Job(launcher, int(size), int(rank or 0), local_size == size)
    return None


def ranks_per_node() -> int | None:
    """As the launcher tells it, if all nodes can have that many. Slurm writes it as "4(x2)"."""
    for size, _, local_size in _LAUNCHERS.values():
        count = os.environ.get(local_size, "").partition("(")[0]
        if os.environ.get(size, "").isdigit() and count.isdigit():
            return int(count) if int(os.environ[size]) % int(count) == 0 else None
    return None


def was_launched() -> bool:
    """Whether this process is one rank of a job, even if the launcher does not tell its size."""
    return announced_job() is not None or any(name in os.environ for name in _OTHER_RANK_VARIABLES)


def without_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    """An environment for a rank's child, which must not take itself for that rank."""
    return {name: value for name, value in environment.items() if not name.startswith(_PREFIXES)}


def mpi_library() -> str:
    """The name and version of the MPI library. Asking does not start MPI."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.initialize = False
    from mpi4py import MPI

    return " ".join(MPI.Get_library_version().splitlines()[0].strip("\0").split())
