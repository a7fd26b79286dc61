"""Checks on the dims of a sample, and of a window over it, for a layer's `setup_dims`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from dnnlib.kernels.window import Window

Dims: TypeAlias = tuple[int, ...]
"""The shape of one sample. A scalar has the dims (1,)."""


def checked_axis(name: str, axis: int, dims: Sequence[int]) -> int:
    """An axis of a sample, counted from 0 even if it was given from the end."""
    if not -len(dims) <= axis < len(dims):
        raise ValueError(
            f"{name} must lie between {-len(dims)} and {len(dims) - 1} for the dims "
            f"{list(dims)}, not {axis}"
        )
    return axis % len(dims)


def index_text(parts: Sequence[Any]) -> str:
    """Write a basic NumPy index as it stands between the brackets."""

    def text(part: Any) -> str:
        if isinstance(part, slice):
            bounds = part.start, part.stop, part.step
            return ":".join("" if n is None else text(n) for n in bounds).removesuffix(":")
        if isinstance(part, bool) or not (
            part is None or part is ... or hasattr(part, "__index__")
        ):
            raise TypeError(
                f"an index is made of integers, slices, None and ..., or of slices and one list, "
                f"not of {part!r}; Gather takes indices from a layer"
            )
        return "None" if part is None else "..." if part is ... else str(operator.index(part))

    return ", ".join(map(text, parts))


def parsed_index(text: str) -> tuple[Any, ...]:
    """Read what `index_text` writes."""

    def part(word: str) -> Any:
        if ":" in word:
            return slice(*(int(n) if n.strip() else None for n in word.split(":", 2)))
        return None if word == "None" else ... if word == "..." else int(word)

    return tuple(part(word.strip()) for word in text.split(",") if word.strip())


def require_dims(what: str, found: Sequence[int], fits: bool, expected: str) -> None:
    if not fits:
        raise ValueError(f"{what} must have the dims {expected}, not {list(found)}; use a Reshape")


def same_axes(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether samples of these dims match entry by entry.

    Flattening and axes of length 1 are harmless. Other axes of one total size are likely permuted.
    """
    a, b = ([n for n in dims if n != 1] for dims in (a, b))
    return a == b or (min(len(a), len(b)) <= 1 and math.prod(a) == math.prod(b))


def spatial_extents(dims: Dims, num_dims: int | None) -> Dims:
    """Return all dims but the channels. Without `num_dims`, the input says how many there are."""
    if num_dims not in (None, 1, 2, 3):
        raise ValueError(f"num_dims counts the spatial axes, from 1 to 3; it cannot be {num_dims}")
    fits = len(dims) - 1 == num_dims if num_dims else 2 <= len(dims) <= 4
    require_dims("its input", dims, fits, f"[channels, then {num_dims or '1 to 3'} spatial]")
    return dims[1:]


def per_axis(name: str, values: Sequence[int], count: int, least: int = 1) -> Dims:
    """Return an argument's value for each axis. One value stands for all."""
    if len(values) not in (1, count) or min(values) < least:
        raise ValueError(
            f"{name} must be one integer or {count}, each at least {least}, not {list(values)}"
        )
    return tuple(values) * (count // len(values))


def slid_over(window: Window, extents: Dims) -> Dims:
    outputs = window.output_extents(extents)
    if min(outputs) < 1:
        raise ValueError(
            f"its window of {list(window.reach)} does not fit an input of {list(extents)} with "
            f"the padding {list(window.before)}; use a smaller window, or more padding"
        )
    return outputs
