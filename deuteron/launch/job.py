"""Starting the ranks of a job on this machine, watching them, and ending them."""

from __future__ import annotations

import codecs
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from deuteron.launch import termination
from distmat.comm import library
from distmat.comm.launcher import OPEN_MPI, announced_job, without_launcher
from dnnlib.core.threads import unpin_thread, usable_cores

_LAUNCHER_VARIABLE = "DEUTERON_MPIEXEC"
# A rank cannot tell where the launcher's output goes, so the launcher sets this.
_TERMINAL_VARIABLE = "DEUTERON_TERMINAL_COLUMNS"

# Open MPI would refuse more ranks than cores, and bind each of two ranks to a single core.
# Version 4 reads the first name of each pair, and version 5 the second.
_PLACEMENT = (
    {
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    },
    {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"},
)
# Within a scheduler's allocation, it would also spread the ranks over the other nodes.
_THIS_MACHINE = {
    "OMPI_MCA_ras": "^slurm,tm,lsf,gridengine",
    "PRTE_MCA_ras": "^slurm,pbs,lsf,gridengine",
}
_DOZING = {"MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
_EXECUTE_JSON = "import json, os, sys; os.execv(sys.executable, json.loads(sys.argv[1]))"


class Job:
    """A Python program on some ranks of this machine. Its `environment` may be edited first.

    The command line calls `replace_process`, `procs_per_node` calls `run`, and pytest `start`.
    `Machine.measure` calls `capture`.
    """

    def __init__(self, ranks: int, python_arguments: Sequence[str]) -> None:
        self.command = job_command(ranks, python_arguments)
        self.environment = job_environment(ranks)

    def replace_process(self) -> NoReturn:
        """Become the job's launcher, which then has this process's streams and signals."""
        sys.stdout.flush()
        os.execvpe(self.command[0], self.command, self._in_foreground())

    def run(self) -> int:
        """Run the job, pass any SIGTERM on to it, and return its exit status.

        Its output goes to `sys.stdout`, which in a notebook is not the process's own.
        """
        errors = None if sys.stderr is sys.__stderr__ else subprocess.STDOUT
        sys.stdout.flush()
        launcher = self._open(env=self._in_foreground(), stdout=subprocess.PIPE, stderr=errors)
        with launcher, termination.deferred(launcher.terminate):
            output: Any = launcher.stdout
            try:
                for text in codecs.iterdecode(iter(output.read1, b""), "utf-8", "replace"):
                    print(text, end="", flush=True)
            except BaseException:
                launcher.terminate()
                launcher.wait()
                raise
            if launcher.wait() == termination.STATUS:
                raise termination.Terminated
        return launcher.returncode

    def capture(self) -> subprocess.CompletedProcess[str]:
        """Run the job, and return its exit status and what it printed."""
        return subprocess.run(self.command, env=self.environment, capture_output=True, text=True)

    def start(self, folder: Path, log: Path) -> None:
        """Start the job in `folder`, out of reach of the terminal's signals. It writes to `log`."""
        with log.open("wb") as file:
            self._launcher = self._open(
                cwd=folder, env=self.environment, stdout=file, stderr=file, start_new_session=True
            )

    def has_ended(self) -> bool:
        return self._launcher.poll() is not None

    def end(self, patience: float) -> int:
        """Give a started job that many seconds to end, then kill it. Return its exit status."""
        try:
            return self._launcher.wait(patience)
        except subprocess.TimeoutExpired:
            os.killpg(self._launcher.pid, signal.SIGKILL)
            return self._launcher.wait()

    def _open(self, **options: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen(self.command, stdin=subprocess.DEVNULL, **options)

    def _in_foreground(self) -> dict[str, str]:
        """Return the environment for ranks whose output goes where this process's does."""
        # Open MPI's pseudo-terminals have no rows, which would hide every progress bar.
        return {"TQDM_NROWS": "20", **self.environment, _TERMINAL_VARIABLE: str(terminal_columns())}


def mpiexec() -> list[str]:
    """Return the launcher and its options: `DEUTERON_MPIEXEC`, or else the MPI library's own."""
    if chosen := shlex.split(os.environ.get(_LAUNCHER_VARIABLE, "")):
        if shutil.which(chosen[0]) is None:
            raise FileNotFoundError(f"{_LAUNCHER_VARIABLE} names {chosen[0]}, which is no program")
        return chosen
    found = shutil.which("mpiexec", path=os.pathsep.join(_launcher_folders()))
    if found is None:
        raise FileNotFoundError(
            f"there is no mpiexec; `pip install mpich`, or set {_LAUNCHER_VARIABLE}"
        )
    if not _is_open_mpi(found) and Path(found).resolve().with_name("hydra_pmi_proxy").exists():
        # Hydra would otherwise look this machine's name up, and use its network address.
        return [found, "-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1"]
    return [found]


def job_command(ranks: int, python_arguments: Sequence[str]) -> list[str]:
    """The command that runs Python on these ranks. It passes a SIGTERM on to them."""
    launcher, program = mpiexec(), [sys.executable, *python_arguments]
    if ":" in program:  # mpiexec would take what follows for another program
        program = [sys.executable, "-I", "-S", "-c", _EXECUTE_JSON, json.dumps(program)]
    if not os.environ.get(_LAUNCHER_VARIABLE):  # the user's launcher may reach other nodes
        library.check_shared_memory(ranks)
    unpin_thread()  # the ranks inherit its cores
    if _is_open_mpi(launcher[0]):
        relay = str(Path(__file__).with_name("relay.py"))
        launcher = [sys.executable, "-I", "-S", relay, *launcher]
    return [*launcher, "-n", str(ranks), *program]


def job_environment(ranks: int = 1) -> dict[str, str]:
    """The environment for `job_command`: this process's own, over our defaults.

    Ranks stay in shared memory, and iterate over sets of strings in the same order. If they
    outnumber the cores, those that wait doze, since spinning would hold up the others.
    """
    inherited, defaults = without_launcher(os.environ), {"PYTHONHASHSEED": "0"}
    if not os.environ.get(_LAUNCHER_VARIABLE):
        defaults |= _THIS_MACHINE | library.local_transports()
    for pair in _PLACEMENT:
        if all(inherited.get(name, value) == value for name, value in pair.items()):
            defaults |= pair
    return defaults | (_DOZING if ranks > len(usable_cores()) else {}) | inherited


def terminal_columns() -> int:
    """The width of the terminal that this process's output reaches, or 0 if there is none."""
    job = announced_job()
    # Open MPI gives each rank a pseudo-terminal, even if the output goes to a file.
    if sys.stdout.isatty() and not (job and job.launcher == OPEN_MPI):
        return shutil.get_terminal_size().columns or 80
    announced = os.environ.get(_TERMINAL_VARIABLE, "")
    return int(announced) if announced.isdigit() else 0


def _launcher_folders() -> list[str]:
    """Where to look for mpiexec: beside a library that was named, beside Python, and on PATH."""
    user_scheme = sysconfig.get_preferred_scheme("user")
    own = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", user_scheme)]
    folders = [*own, *os.get_exec_path()]
    if library.has_mpich_wheel() and not library.uses_mpich_wheel():
        folders = [folder for folder in folders if folder not in own]
    if (named := Path(os.environ.get(library.LIBRARY_VARIABLE, ""))).is_absolute():
        folders.insert(0, str((named if named.is_dir() else named.parent).parent / "bin"))
    return folders


def _is_open_mpi(launcher: str) -> bool:
    """Whether this is Open MPI's launcher. One folder may hold the programs of both MPIs."""
    path = Path(shutil.which(launcher) or launcher).resolve()
    is_named_so = path.name.removesuffix(".openmpi") in ("mpiexec", "mpirun", "orterun")
    return is_named_so and path.with_name("ompi_info").exists()
