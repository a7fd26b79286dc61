"""Turning the axes of some arrays into as few loops as their strides allow."""

from __future__ import annotations

from typing import Any

import numpy as np


def broadcast_strides(array: Any, shape: tuple[int, ...]) -> list[int]:
    own = [0 if n == 1 else step for n, step in zip(array.shape, array.strides, strict=True)]
    return [0] * (len(shape) - len(own)) + own


def merge_axes(
    shape: tuple[int, ...], strides: list[list[int]]
) -> tuple[list[int], list[list[int]]]:
    """Loop extents and each array's strides along them, outermost first."""
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    if not axes:
        return [1], [[0] for _ in strides]
    leader = max(strides, key=np.count_nonzero)  # the first array that spans the most axes
    axes.sort(key=lambda axis: -abs(leader[axis]))
    extents, merged = [shape[axes[0]]], [[steps[axes[0]]] for steps in strides]
    for axis in axes[1:]:
        pairs = list(zip(merged, strides, strict=True))
        if all(loops[-1] == steps[axis] * shape[axis] for loops, steps in pairs):
            extents[-1] *= shape[axis]
            for loops, steps in pairs:
                loops[-1] = steps[axis]
        else:
            extents.append(shape[axis])
            for loops, steps in pairs:
                loops.append(steps[axis])
    return extents, merged
