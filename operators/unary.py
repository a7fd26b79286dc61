"""Signs, rounding, powers and logarithms of one input."""

from __future__ import annotations

import math

from dnnlib import fn
from dnnlib.expression import Expr
from operators.operator import Operator, Stepwise


class Negative(Operator):
    type = "negative"

    def forward(self, x: Expr) -> Expr:
        return -x

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return -dy


class Abs(Operator):
    type = "abs"

    def forward(self, x: Expr) -> Expr:
        return abs(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return fn.where(x > 0, dy, fn.where(x < 0, -dy, 0.0))


class Sign(Stepwise):
    """The sign of x: −1, 0 or 1, and NaN for NaN."""

    type = "sign"

    def forward(self, x: Expr) -> Expr:
        return fn.sign(x)


class Round(Stepwise):
    """Round to the nearest integer, with halves going away from zero."""

    type = "round"

    def forward(self, x: Expr) -> Expr:
        whole = fn.trunc(x)
        return fn.where(abs(x - whole) >= 0.5, whole + fn.copysign(1.0, x), whole)


class Ceil(Stepwise):
    type = "ceil"

    def forward(self, x: Expr) -> Expr:
        return fn.ceil(x)


class Floor(Stepwise):
    type = "floor"

    def forward(self, x: Expr) -> Expr:
        return fn.floor(x)


class Reciprocal(Operator):
    type = "reciprocal"

    def forward(self, x: Expr) -> Expr:
        return 1 / x

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return fn.where(dy == 0, 0.0, -dy / x / x)


class SafeReciprocal(Operator):
    """The reciprocal 1/x, or 0 where that is infinite. A NaN is passed on."""

    type = "safe reciprocal"

    def forward(self, x: Expr) -> Expr:
        return fn.where(fn.isinf(1 / x), 0.0, 1 / x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return fn.where(fn.isinf(1 / x), 0.0, -dy * (1 / x) * (1 / x))


class Square(Operator):
    type = "square"

    def forward(self, x: Expr) -> Expr:
        return x * x

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return 2 * x * dy


class Sqrt(Operator):
    type = "square root"

    def forward(self, x: Expr) -> Expr:
        return fn.sqrt(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy / (2 * fn.sqrt(x))


class Rsqrt(Operator):
    type = "reciprocal square root"

    def forward(self, x: Expr) -> Expr:
        return 1 / fn.sqrt(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return -0.5 * dy / x / fn.sqrt(x)


class Exp(Operator):
    type = "exponential"

    def forward(self, x: Expr) -> Expr:
        return fn.exp(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy * fn.exp(x)

    def backward_from_output(self, y: Expr, dy: Expr) -> Expr:
        return dy * y


class Expm1(Operator):
    type = "expm1"

    def forward(self, x: Expr) -> Expr:
        return fn.expm1(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy * fn.exp(x)


class Log(Operator):
    type = "natural logarithm"

    def forward(self, x: Expr) -> Expr:
        return fn.log(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy / x


class Log1p(Operator):
    type = "log1p"

    def forward(self, x: Expr) -> Expr:
        return fn.log1p(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy / (1 + x)


class Erf(Operator):
    type = "error function"

    def forward(self, x: Expr) -> Expr:
        return fn.erf(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy * (2 / math.sqrt(math.pi)) * fn.exp(-x * x)


class ErfInv(Operator):
    """The inverse error function. From |x| = 1 on it is ±inf, with no gradient."""

    type = "inverse error function"

    def forward(self, x: Expr) -> Expr:
        return fn.erfinv(fn.clip(x, -1.0, 1.0))

    def backward(self, x: Expr, dy: Expr) -> Expr:
        y = fn.erfinv(x)
        return fn.where(abs(x) >= 1, 0.0, dy * (math.sqrt(math.pi) / 2) * fn.exp(y * y))
