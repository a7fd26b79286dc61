"""Circular and hyperbolic functions.

Derivatives are arranged so that they neither cancel near ±1 nor overflow before their value does.
"""

from __future__ import annotations

from dnnlib import fn
from dnnlib.expression import Expr
from operators.operator import Operator


class Cos(Operator):
    type = "cosine"

    def forward(self, x: Expr) -> Expr:
        return fn.cos(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return -dy * fn.sin(x)


class Sin(Operator):
    type = "sine"

    def forward(self, x: Expr) -> Expr:
        return fn.sin(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy * fn.cos(x)


class Tan(Operator):
    type = "tangent"

    def forward(self, x: Expr) -> Expr:
        return fn.tan(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy / fn.cos(x) ** 2


class Acos(Operator):
    type = "arccosine"

    def forward(self, x: Expr) -> Expr:
        return fn.arccos(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return -dy / fn.sqrt((1 - x) * (1 + x))


class Asin(Operator):
    type = "arcsine"

    def forward(self, x: Expr) -> Expr:
        return fn.arcsin(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy / fn.sqrt((1 - x) * (1 + x))


class Atan(Operator):
    type = "arctangent"

    def forward(self, x: Expr) -> Expr:
        return fn.arctan(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy / (1 + x * x)


class Cosh(Operator):
    type = "hyperbolic cosine"

    def forward(self, x: Expr) -> Expr:
        return fn.cosh(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy * fn.sinh(x)


class Sinh(Operator):
    type = "hyperbolic sine"

    def forward(self, x: Expr) -> Expr:
        return fn.sinh(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy * fn.cosh(x)


class Tanh(Operator):
    type = "hyperbolic tangent"

    def forward(self, x: Expr) -> Expr:
        return fn.tanh(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        e = fn.exp(-2 * abs(x))
        return dy * (4 * e / (1 + e) ** 2)

    def backward_from_output(self, y: Expr, dy: Expr) -> Expr:
        return dy * (1 - y * y)


class Acosh(Operator):
    """The inverse hyperbolic cosine. Its derivative is 1/√(x² − 1); LBANN's has the wrong sign."""

    type = "hyperbolic arccosine"

    def forward(self, x: Expr) -> Expr:
        return fn.arccosh(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy / (fn.sqrt(abs(x) - 1) * fn.sqrt(abs(x) + 1))


class Asinh(Operator):
    type = "hyperbolic arcsine"

    def forward(self, x: Expr) -> Expr:
        return fn.arcsinh(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy / fn.where(abs(x) > 1e9, abs(x), fn.sqrt(1 + x * x))


class Atanh(Operator):
    type = "hyperbolic arctangent"

    def forward(self, x: Expr) -> Expr:
        return fn.arctanh(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy / ((1 - x) * (1 + x))
