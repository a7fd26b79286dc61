"""LBANN's callbacks that only watch its own workings. They take any arguments, and do nothing."""

from __future__ import annotations

from typing import Any

from deuteron.compat.options import notice
from deuteron.training.trainer import Callback, Run

# Their fields in LBANN's prototext.
_FIELDS: dict[str, dict[str, type]] = {
    "GPUMemoryUsage": {},
    "Profiler": {"sync": bool, "skip_init": bool},
    "MemoryProfiler": {"detailed_first_step": bool},
    "SyncLayers": {"sync_gpus": bool, "sync_mpi": bool, "only_input": bool},
    "Debug": {"phase": str},
    "DebugIO": {"phase": str, "lvl": int},
    "DispIOStats": {"layers": str},
    "Summary": {"dir": str, "batch_interval": int, "mat_interval": int},
}


class _Monitor(Callback):
    def __init__(self, **arguments: Any) -> None:
        super().__init__()

    def setup(self, run: Run) -> None:
        notice(callback.label for callback in run.callbacks if isinstance(callback, _Monitor))


def _monitor(name: str, fields: dict[str, type]) -> type:
    namespace = {"__module__": __name__, "__annotations__": fields, **dict.fromkeys(fields)}
    return type(name, (_Monitor,), namespace)


CALLBACKS = {f"Callback{name}": _monitor(f"Callback{name}", f) for name, f in _FIELDS.items()}
globals().update(CALLBACKS)
