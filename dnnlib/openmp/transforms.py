"""Winograd's matrices for 3 taps, and code that applies them along each axis of a tile.

F(m, 3) gets m outputs from m + 2 products, where the direct way takes 3·m (Lavin and Gray, 2016)::

    y = Aᵀ·[(G·w) ∘ (Bᵀ·x)]        dw = Gᵀ·[(A·dy) ∘ (Bᵀ·x)]

G and A evaluate polynomials at m + 1 points and at infinity, and Bᵀ interpolates.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from dnnlib.openmp.compiler import function_address
from dnnlib.openmp.vectors import I64, REGISTER, Vectors

# The textbook's 0, ±1, ±2 lose some three times as much as these, which float32 also holds exactly.
_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}


class Matrices(NamedTuple):
    """One axis's A, G and Bᵀ."""

    outputs: NDArray[Any]
    taps: NDArray[Any]
    inputs: NDArray[Any]


def matrices(tile: int) -> Matrices:
    """Return those of F(tile, 3). A tile of 1 stands for an axis that the tensors lack."""
    if tile == 1:
        return Matrices(*[np.ones((1, 1))] * 3)
    points = np.array(_POINTS[tile], float)
    others = [np.delete(points, k) for k in range(len(points))]
    scales = np.array([*(np.prod(p - rest) for p, rest in zip(points, others, strict=True)), 1])

    def evaluation(terms: int) -> NDArray[Any]:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    bases = [np.append(polynomial.polyfromroots(rest), 0) for rest in others]
    interpolation = np.array([*bases, polynomial.polyfromroots(points)])
    return Matrices(evaluation(tile), evaluation(3) / scales[:, None], interpolation)


_SOURCE = """\
apply = transforms.instructions({name!r}, {tile})

def body(source, source_step, target, target_step, bias, nbytes):
    for k in range(0, nbytes, {register}):
        apply((source, source_step), (target, target_step), bias, k)
"""


def compiled(name: str, tile: tuple[int, ...]) -> int:
    """The address of a function that transforms one tile, for so many bytes of channels.

    Its arguments are those of `_SOURCE`. A side is the address of the tile's first entry, and the
    step to the next in C order. The side of x, y or dy is instead the address of a table of
    addresses, and an offset to add to each. Only y gets the bias.
    """
    return function_address(_SOURCE.format(name=name, tile=tile, register=REGISTER))


def instructions(name: str, tile_size: tuple[int, ...]) -> Any:
    """Make the transform from "x", "dy" or "w", or back to "y" or "dw", for one vector."""
    outputs, taps, inputs = zip(*map(matrices, tile_size), strict=True)
    by_axis = inputs if name == "x" else taps if name.endswith("w") else outputs
    by_axis = tuple(matrix.T if name in ("y", "dw") else matrix for matrix in by_axis)
    listed = {"x": "source", "dy": "source", "y": "target"}.get(name)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        v = Vectors(builder, context.get_value_type(types.float32), REGISTER)
        sides = dict(zip(("source", "target"), args, strict=False))

        def place(side: str, number: int) -> Any:
            start, step = cgutils.unpack_tuple(builder, sides[side])
            if side == listed:
                return builder.add(v.load(v.at(start, number, 8), I64), builder.add(step, args[3]))
            return v.at(builder.add(start, args[3]), number, step)

        shape = [matrix.shape[1] for matrix in by_axis]
        tile: Any = np.arange(np.prod(shape)).reshape(shape).astype(object)
        numbers = np.arange(np.prod([len(m) for m in by_axis])).reshape([len(m) for m in by_axis])
        axes = [axis for axis in (2, 1, 0) if by_axis[axis].size > 1]
        for axis in axes:  # each line is loaded late and stored early, to spare registers
            lines, matrix = np.moveaxis(tile, axis, -1), by_axis[axis]
            done = np.empty((*lines.shape[:-1], len(matrix)), object)
            for index in np.ndindex(lines.shape[:-1]):
                line = [v.load(place("source", x)) if axis == axes[0] else x for x in lines[index]]
                for k, value in enumerate(_product(v, matrix, line)):
                    done[(*index, k)] = value
                    if axis == axes[-1]:
                        number = int(np.moveaxis(numbers, axis, -1)[(*index, k)])
                        total = (
                            builder.fadd(value, v.load(builder.add(*args[2:])))
                            if listed == "target"
                            else value
                        )
                        v.store(total, place("target", number))
            tile = np.moveaxis(done, -1, axis)
        return context.get_dummy_value()

    side = types.UniTuple(int64, 2)
    return intrinsic(
        lambda typing, source, target, bias, k: (types.void(side, side, int64, int64), emit)
    )


def _product(v: Vectors, matrix: NDArray[Any], values: list[Any]) -> list[Any]:
    """matrix·values. The points come in pairs ±p, which share an even part and an odd part."""
    add, subtract, matrix, results = v.builder.fadd, v.builder.fsub, matrix.copy(), list[Any]()
    for j in range(1, matrix.shape[1] - 1, 2):
        left, right = matrix[:, j].copy(), matrix[:, j + 1].copy()
        if np.array_equal(abs(left), abs(right)) and len(matrix) < len(values):
            matrix[:, j], matrix[:, j + 1] = (left + right) / 2, (left - right) / 2
            values[j : j + 2] = add(*values[j : j + 2]), subtract(*values[j : j + 2])
    while len(results) < len(matrix):
        row, *rest = matrix[len(results) :]
        if rest and np.array_equal(abs(row), abs(rest[0])):
            even, odd = (_dot(v, (row + sign * rest[0]) / 2, values) for sign in (1, -1))
            results += add(even, odd), subtract(even, odd)
        else:
            results.append(_dot(v, row, values))
    return results


def _dot(v: Vectors, row: NDArray[Any], values: list[Any]) -> Any:
    terms = sorted(((c, x) for c, x in zip(row, values, strict=True) if c), key=lambda t: t[0] != 1)
    (first, x), *rest = ((v.splat(v.real(float(c))), x) for c, x in terms)
    total = v.builder.fmul(first, x)
    for c, x in rest:
        total = v.fma(c, x, total)
    return total
