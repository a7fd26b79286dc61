"""Entry-wise losses and metrics of a prediction a and a target b."""

from __future__ import annotations

from dnnlib import fn
from dnnlib.expression import Expr
from operators.activations import softplus
from operators.operator import Operator, Stepwise


class BinaryCrossEntropy(Operator):
    """−b·ln a − (1 − b)·ln(1 − a), leaving out a term whose weight is not positive."""

    type = "binary cross entropy"

    def forward(self, a: Expr, b: Expr) -> Expr:
        return fn.where(b > 0, -b * fn.log(a), 0.0) - fn.where(b < 1, (1 - b) * fn.log1p(-a), 0.0)

    def backward(self, a: Expr, b: Expr, dy: Expr) -> tuple[Expr, Expr]:
        da = fn.where(b > 0, -b / a, 0.0) + fn.where(b < 1, (1 - b) / (1 - a), 0.0)
        db = fn.where(b > 0, -fn.log(a), 0.0) + fn.where(b < 1, fn.log1p(-a), 0.0)
        return fn.where(dy == 0, 0.0, dy * da), fn.where(dy == 0, 0.0, dy * db)


class SigmoidBinaryCrossEntropy(Operator):
    """softplus(a) − a·z, for a logit a and z = b clipped to [0, 1]."""

    type = "sigmoid binary cross entropy"

    def forward(self, a: Expr, b: Expr) -> Expr:
        z = fn.clip(b, 0.0, 1.0)
        return fn.where(a > 0, 1 - z, -z) * a + softplus(-abs(a))

    def backward(self, a: Expr, b: Expr, dy: Expr) -> tuple[Expr, Expr]:
        z, small = fn.clip(b, 0.0, 1.0), fn.sigmoid(-abs(a))
        da = fn.where(a > 0, (1 - z) - small, small - z)
        return dy * da, fn.where((b < 0) | (b > 1), 0.0, -dy * a)


class BooleanAccuracy(Stepwise):
    type = "Boolean accuracy"

    def forward(self, a: Expr, b: Expr) -> Expr:
        return (a >= 0.5) == (b >= 0.5)


class BooleanFalseNegative(Stepwise):
    type = "Boolean false negative rate"

    def forward(self, a: Expr, b: Expr) -> Expr:
        return (a < 0.5) & (b >= 0.5)


class BooleanFalsePositive(Stepwise):
    type = "Boolean false positive rate"

    def forward(self, a: Expr, b: Expr) -> Expr:
        return (a >= 0.5) & (b < 0.5)
