"""`lbann.launcher` and `lbann.contrib.launcher`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NoReturn

from deuteron.experiment import run
from deuteron.launch.process import timestamped

__all__ = ["compute_center", "make_batch_script", "make_timestamped_work_dir", "run"]


def compute_center() -> str:
    """Return "unknown", since no site's paths or schedulers are known here."""
    return "unknown"


def make_timestamped_work_dir(
    work_dir: str | None = None,
    experiment_dir: str | None = None,
    job_name: str = "lbann",
    **others: Any,
) -> str:
    """Make a work folder that is named after the time, the same one on every rank."""
    folder = Path(work_dir or experiment_dir or timestamped(job_name)).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder)


def make_batch_script(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "batch scripts are not supported; call run, and start the script within your job, as in "
        "`srun deuteron run script.py`"
    )
