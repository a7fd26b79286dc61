"""Planning the loops of an entry-wise map or reduction from its arrays' strides.

Axes are ordered so that the innermost loop walks memory, and merged where every array allows:
contiguous matrices get one flat loop, and views with a leading dimension a loop per column.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dnnlib.axes import broadcast_strides, merge_axes
from dnnlib.core.backend import Task
from dnnlib.core.dtypes import FLOAT, NUMBA_TYPES, Kind, kind_of, working_precision
from dnnlib.core.memory import ALIGNMENT
from dnnlib.core.placeholder import Array, address
from dnnlib.expression import Formula
from dnnlib.kernels.maps import MOST_LANES
from dnnlib.openmp import codegen, team
from dnnlib.openmp.compiler import compile_body

_COMPILED_STEPS = range(MOST_LANES + 1)  # broadcast, contiguous, and cyclic splits over few ranks
_SIMPLE_FORMULA = 8  # steps that cost about as much as moving an entry


class _Geometry(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Plan(NamedTuple):
    body: Any
    extents: list[int]
    strides: list[list[int]]  # by stream, then by loop
    work: int


def prepare_map(formula: Formula, operands: Sequence[Any], outputs: Sequence[Array]) -> Task | None:
    precision = working_precision([*operands, *outputs])
    return _prepare(formula, operands, outputs, None, outputs[0].shape, precision)


def prepare_reduce(
    formula: Formula,
    operands: Sequence[Any],
    out: Array,
    op: str,
    shape: tuple[int, ...],
    precision: np.dtype[Any],
) -> Task | None:
    if out.dtype.kind not in "if":
        return None
    return _prepare(formula, operands, (out,), op, shape, precision)


def _prepare(
    formula: Formula,
    operands: Sequence[Any],
    outputs: Sequence[Array],
    reduction: str | None,
    shape: tuple[int, ...],
    precision: np.dtype[Any],
) -> Task | None:
    if 0 in shape:
        return lambda: None
    if (loops := planned(formula, operands, outputs, reduction, shape, precision)) is None:
        return None
    plan, words = loops
    return team.task(plan.body, words, plan.work, (operands, outputs))


def planned(
    formula: Formula,
    operands: Sequence[Any],
    outputs: Sequence[Array],
    reduction: str | None,
    shape: tuple[int, ...],
    precision: np.dtype[Any],
) -> tuple[_Plan, list[int]] | None:
    """Compile the loops, and return them with their words. `codegen.LoopNest` has their order."""
    # An array that is both read and written must be one stream: LLVM checks at run time that
    # distinct pointers do not overlap, and takes a scalar loop if they do.
    streams: dict[tuple[int, _Geometry], int] = {}
    constants, slots = [], []
    for x in (*outputs, *operands):
        kind, stream = kind_of(x), None
        if isinstance(x, np.ndarray):
            if x.dtype not in NUMBA_TYPES or not x.flags.aligned:
                return None
            key = (address(x), _Geometry(x.dtype, x.shape, x.strides))
            stream = streams.setdefault(key, len(streams))
        elif isinstance(x, complex | np.complexfloating):
            return None
        else:
            constants.append(team.float_word(x) if kind == FLOAT else int(x))
        slots.append((kind, stream))
    geometries = tuple(geometry for _, geometry in streams)
    lanes = _lanes(list(streams))
    plan = _plan(
        formula, shape, geometries, lanes, tuple(slots), len(outputs), reduction, precision
    )
    words = list(plan.extents)
    for (start, _), strides in zip(streams, plan.strides, strict=True):
        words += [start, *strides]
    return plan, words + constants


def _lanes(streams: Sequence[tuple[int, _Geometry]]) -> tuple[tuple[int, int], ...]:
    """For each stream, find the first that it interleaves with, and its offset from that one."""
    lanes = []
    for start, geometry in streams:
        size = geometry.dtype.itemsize
        near = (
            ((start - other) // size, index)
            for index, (other, theirs) in enumerate(streams)
            if 0 <= start - other < MOST_LANES * size and theirs == geometry
        )
        lanes.append(max(near)[::-1])
    return tuple(lanes)


@lru_cache(maxsize=4096)
def _plan(
    formula: Formula,
    shape: tuple[int, ...],
    geometries: tuple[_Geometry, ...],
    lanes: tuple[tuple[int, int], ...],
    slots: tuple[tuple[Kind, int | None], ...],
    num_outputs: int,
    reduction: str | None,
    precision: np.dtype[Any],
) -> _Plan:
    extents, strides = merge_axes(shape, [broadcast_strides(g, shape) for g in geometries])
    streams = []
    for index, (geometry, steps) in enumerate(zip(geometries, strides, strict=True)):
        step = steps[-1] // geometry.dtype.itemsize
        is_scalar = not geometry.shape and index >= num_outputs
        known = step if step in _COMPILED_STEPS else None
        lane_of = lanes[index] if 0 < lanes[index][1] < (known or 0) else None
        streams.append(codegen.Stream(NUMBA_TYPES[geometry.dtype], known, is_scalar, lane_of))
    # Threads must not meet in one output entry, so they cannot divide a reduced axis.
    divisible = [loop for loop, stride in enumerate(strides[0]) if stride]
    long_enough = [loop for loop in divisible if extents[loop] >= 16]
    shared_loop = next(iter(long_enough or divisible), None)
    nest = codegen.LoopNest(
        formula=formula,
        precision=precision.name,
        depth=len(extents),
        shared_loop=shared_loop,
        streams=tuple(streams),
        operands=slots[num_outputs:],
        outputs=tuple(range(num_outputs)),
        reduction=reduction,
        tiled=not reduction and any(_is_transposed(steps) for steps in strides),
    )
    has_polynomials = codegen.has_polynomials(nest)
    work = math.prod(shape) * (1 + len(formula.steps) // _SIMPLE_FORMULA + has_polynomials)
    body = compile_body(codegen.source(nest), has_polynomials)
    return _Plan(body, extents, strides, 0 if shared_loop is None else work)


def _is_transposed(steps: list[int]) -> bool:
    return len(steps) > 1 and 0 < abs(steps[-2]) < ALIGNMENT <= abs(steps[-1])
