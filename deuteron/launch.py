"""Starting the ranks of a job on this machine."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from distmat.comm.launcher import LOCAL_TRANSPORTS, without_launcher
from dnnlib.threads import usable_cores

# A rank's output is a pipe even if the launcher's is a terminal, so the launcher sets this.
_TERMINAL_VARIABLE = "DEUTERON_TERMINAL_COLUMNS"


def mpiexec() -> list[str]:
    """`DEUTERON_MPIEXEC`, else the launcher that came with this Python's MPI, else the system's."""
    if chosen := os.environ.get("DEUTERON_MPIEXEC"):
        return shlex.split(chosen)
    user_scheme = sysconfig.get_preferred_scheme("user")
    folders = sysconfig.get_path("scripts"), sysconfig.get_path("scripts", user_scheme)
    found = shutil.which("mpiexec", path=os.pathsep.join(folders)) or shutil.which("mpiexec")
    if found is None:
        raise FileNotFoundError("there is no mpiexec; `pip install mpich`, or set DEUTERON_MPIEXEC")
    if Path(found).with_name("hydra_pmi_proxy").exists():
        # Hydra would otherwise look this machine's name up, and use its network address.
        return [found, "-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1"]
    return [found]


def job_command(ranks: int, python_arguments: Sequence[str]) -> list[str]:
    return [*mpiexec(), "-n", str(ranks), sys.executable, *python_arguments]


def job_environment(ranks: int = 1) -> dict[str, str]:
    """Ranks stay in shared memory, and iterate over sets of strings in the same order.

    If they outnumber the cores, those that wait doze, since spinning would hold up the others.
    """
    dozing = {"MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1"} if ranks > len(usable_cores()) else {}
    return {**LOCAL_TRANSPORTS, **dozing, "PYTHONHASHSEED": "0", **without_launcher(os.environ)}


def foreground_environment(ranks: int) -> dict[str, str]:
    """For a job whose output goes where this process's does."""
    return job_environment(ranks) | {_TERMINAL_VARIABLE: str(terminal_columns())}


def terminal_columns() -> int:
    """The width of the terminal that this process's output reaches, or 0 if there is none."""
    if sys.stdout.isatty():
        return shutil.get_terminal_size().columns or 80
    announced = os.environ.get(_TERMINAL_VARIABLE, "")
    return int(announced) if announced.isdigit() else 0
