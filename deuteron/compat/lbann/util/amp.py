"""`lbann.util.amp`."""

from __future__ import annotations

from typing import Any

from deuteron.compat.options import refuse_amp


def enable_amp(model: Any, args: Any, *scaling: Any, **named_scaling: Any) -> None:
    """Does nothing, unless the script was given `--amp`."""
    refuse_amp(args.amp)
