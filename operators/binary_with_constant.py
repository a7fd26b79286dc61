"""Binary operators whose second input is a constant, as in LBANN's `binary_with_constant.hpp`.

The constant is an argument of the compiled loop, so all its values share one kernel.
"""

from __future__ import annotations

import math
from typing import Any

from dnnlib import fn
from dnnlib.expression import Expr
from operators.binary import if_greater
from operators.operator import Operator, Stepwise


class _WithConstant(Operator):
    constant: float = 0.0


class AddConstant(_WithConstant):
    type = "add constant"

    def forward(self, x: Expr) -> Expr:
        return x + self.constant

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy


class Scale(_WithConstant):
    type = "scale"

    def forward(self, x: Expr) -> Expr:
        return self.constant * x

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return self.constant * dy


class SubtractConstant(_WithConstant):
    type = "subtract constant"

    def forward(self, x: Expr) -> Expr:
        return x - self.constant

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy


class ConstantSubtract(_WithConstant):
    type = "subtract from constant"

    def forward(self, x: Expr) -> Expr:
        return self.constant - x

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return -dy


class DivideConstant(_WithConstant):
    type = "divide by constant"

    def forward(self, x: Expr) -> Expr:
        return x / self.constant

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy / self.constant


class PowConstant(_WithConstant):
    """The power xᶜ. A small whole exponent multiplies, and so has a kernel of its own."""

    type = "power with constant"

    def forward(self, x: Expr) -> Any:
        return _power(x, self.constant)

    def backward(self, x: Expr, dy: Expr) -> Any:
        return dy * self.constant * _power(x, self.constant - 1) if self.constant else 0.0


def _power(x: Expr, exponent: float) -> Any:
    if abs(exponent) == 0.5:
        root = fn.sqrt(x)
    elif abs(exponent) in (1, 2, 3, 4):
        root = math.prod([x] * (int(abs(exponent)) - 1), start=x)
    else:
        return x**exponent if exponent else 1.0
    return root if exponent > 0 else 1 / root


class MaxConstant(_WithConstant):
    type = "max constant"

    def forward(self, x: Expr) -> Expr:
        return fn.maximum(x, self.constant)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return if_greater(x, self.constant, dy)


class MinConstant(_WithConstant):
    type = "min constant"

    def forward(self, x: Expr) -> Expr:
        return fn.minimum(x, self.constant)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return if_greater(self.constant, x, dy)


class EqualConstant(_WithConstant, Stepwise):
    type = "equals constant"

    def forward(self, x: Expr) -> Expr:
        return x == self.constant


class NotEqualConstant(_WithConstant, Stepwise):
    type = "not equals constant"

    def forward(self, x: Expr) -> Expr:
        return x != self.constant


class LessEqualConstant(_WithConstant, Stepwise):
    type = "less-equals constant"

    def forward(self, x: Expr) -> Expr:
        return x <= self.constant


class LessConstant(_WithConstant, Stepwise):
    type = "less than constant"

    def forward(self, x: Expr) -> Expr:
        return x < self.constant


class GreaterEqualConstant(_WithConstant, Stepwise):
    type = "greater-equals constant"

    def forward(self, x: Expr) -> Expr:
        return x >= self.constant


class GreaterConstant(_WithConstant, Stepwise):
    type = "greater than constant"

    def forward(self, x: Expr) -> Expr:
        return x > self.constant
