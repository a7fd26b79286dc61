"""Entry-wise functions as ONNX nodes. Each operation of `fn` is translated here, and only here."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from deuteron.storage.onnx.nodes import Nodes, Value
from dnnlib import fn, operations
from dnnlib.core.dtypes import kind_of
from dnnlib.expression import Expr, Function, trace

NAMESAKES = {
    **{op: op.title() for op in "sqrt exp log floor ceil sign erf".split()},  # noqa: SIM905
    **{op: op.title() for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{op}": f"A{op}" for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"logical_{op}": op.title() for op in ("and", "or", "xor", "not")},
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow"},
    **{"negative": "Neg", "absolute": "Abs", "maximum": "Max", "minimum": "Min", "rint": "Round"},
    **{"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal", "where": "Where"},
    **{"greater": "Greater", "greater_equal": "GreaterOrEqual", "isnan": "IsNaN", "isinf": "IsInf"},
}
"""The operations that ONNX has."""


def _is_negative(x: Expr) -> Expr:
    """Whether the sign bit is set, which for −0 only a quotient shows."""
    return (x < 0) | (1 / x < 0)


def _log1p(x: Expr) -> Expr:
    """Kahan's way: ln(u) / (u − 1) hardly changes when u = 1 + x is rounded."""
    u = 1 + x
    return fn.where(u == 1, x, fn.log(u) * fn.where(abs(x) < 1, x / (u - 1), 1.0))


def _expm1(x: Expr) -> Expr:
    u = fn.exp(x)
    return fn.where(u == 1, x, (u - 1) * fn.where(abs(x) < 1, x / fn.log(u), 1.0))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = fn.fmod(a, b)
    return fn.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    rest = fn.fmod(a, b)
    whole = fn.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) ^ (b < 0)))
    return fn.where(b == 0, a / b, whole)


def _hypot(a: Expr, b: Expr) -> Expr:
    high, low = fn.maximum(abs(a), abs(b)), fn.minimum(abs(a), abs(b))
    length = fn.where(high == 0, 0.0, high * fn.sqrt(1 + (low / high) ** 2))
    return fn.where(fn.isinf(a) | fn.isinf(b), fn.inf, length)


def _arctan2(y: Expr, x: Expr) -> Expr:
    angle = fn.arctan(fn.where(y == 0, 0.0 * fn.sign(x), fn.where(abs(y) == abs(x), 1, abs(y / x))))
    return fn.copysign(fn.where(_is_negative(x), fn.pi - angle, angle), y)


def _logaddexp(a: Expr, b: Expr) -> Expr:
    return fn.maximum(a, b) + fn.log1p(fn.exp(fn.where(a == b, 0.0, -abs(a - b))))


def _erfinv(x: Expr) -> Expr:
    """erfinv(x) / x is smooth in s = √(−ln(1 − x²)), as Giles found, so polynomials fit it."""
    s = fn.sqrt(-fn.log((1 - x) * (1 + x)))
    near, far = (_horner(_erfinv_fit(*ends), s) for ends in ((0.01, 2.2), (2.2, 6.0)))
    return x * fn.where(s < 2.2, near, fn.where(s == fn.inf, s, far))


@functools.cache
def _erfinv_fit(low: float, high: float) -> Polynomial:
    x = np.sqrt(-np.expm1(-(np.linspace(low, high, 200) ** 2)))
    ratios = np.vectorize(operations.erfinv)(x) / x
    return Polynomial.fit(np.sqrt(-np.log((1 - x) * (1 + x))), ratios, 14)


def _horner(polynomial: Polynomial, x: Expr) -> Any:
    offset, scale = polynomial.mapparms()
    t, total = x * scale + offset, polynomial.coef[-1]
    for coefficient in polynomial.coef[-2::-1]:
        total = t * total + coefficient
    return total


COMPOSED: dict[str, Function] = {
    **dict.fromkeys(("conjugate", "positive", "to_int", "to_float"), lambda x: x),
    "not_equal": lambda a, b: ~(a == b),
    "isfinite": lambda x: abs(x) < fn.inf,
    "square": lambda x: x * x,
    "trunc": lambda x: fn.where(x < 0, fn.ceil(x), fn.floor(x)),
    "copysign": lambda a, b: abs(a) * fn.where(_is_negative(b), -1.0, 1.0),
    "cbrt": lambda x: fn.sign(x) * abs(x) ** (1 / 3),
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: fn.log(x) / math.log(2),
    "log10": lambda x: fn.log(x) / math.log(10),
    "log1p": _log1p,
    "expm1": _expm1,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "hypot": _hypot,
    "arctan2": _arctan2,
    "logaddexp": _logaddexp,
    "erfinv": _erfinv,
}
"""The operations that are written with others."""


def translate(nodes: Nodes, function: Function, operands: Sequence[Value]) -> Value:
    """Trace a function of one entry from each operand, and add a node for each of its steps."""
    formula, used = trace(function, operands)
    types = [np.dtype(bool), np.dtype(np.int64), nodes.dtype]  # by kind
    _, conversions = formula.kinds(list(map(kind_of, used)))

    def converted(x: Any, kind: int) -> Value:
        convert = nodes.cast if isinstance(x, Value) else nodes.constant
        return convert(x, types[kind])

    values = list(used)
    for (op, args), kinds in zip(formula.steps, conversions, strict=True):
        values.append(_step(nodes, op, *map(converted, (values[arg] for arg in args), kinds)))
    (result,) = formula.results
    return nodes.value(values[result])


def _step(nodes: Nodes, op: str, *args: Value) -> Value:
    kind = args[-1].dtype.kind
    if op == "where" and kind == "b":  # which ONNX Runtime lacks
        return translate(nodes, lambda c, a, b: (c & a) | (~c & b), args)
    if op == "remainder" and kind == "i":
        return nodes.op("Mod", *args)
    if op == "floor_divide" and kind == "i":
        return nodes.op("Div", translate(nodes, lambda a, b: a - a % b, args), args[1])
    if op == "fmod":
        return nodes.op("Mod", *args, fmod=1)
    if op == "epsilon":
        return nodes.op("Expand", np.finfo(nodes.dtype).eps, nodes.op("Shape", *args))
    if op in NAMESAKES:
        return nodes.op(NAMESAKES[op], *args)
    if op in COMPOSED:
        return translate(nodes, COMPOSED[op], args)
    raise NotImplementedError("ONNX has no counterpart of fn.uniform and fn.normal")
