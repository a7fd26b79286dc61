"""Every operator against LBANN's formula in float64, at ordinary and at awkward points."""

import itertools
import math
import statistics

import numpy as np
import pytest
from numpy import exp, log, sqrt, where

import layers
import operators
from operators import BackpropRequirements, Operator

C, S, ALPHA = 0.5, 1.0507009873554805, 1.6732632423543772
erf = np.vectorize(math.erf)
normal_cdf = np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2)


@np.vectorize
def erfinv(x):
    if not abs(x) < 1:
        return x * math.inf
    if abs(x) < 1e-8:
        return x * math.sqrt(math.pi) / 2
    return math.copysign(statistics.NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2), x)


def sigmoid(x):
    return exp(-np.logaddexp(0, -x))


def silu(x):
    return x.clip(-1e30) * sigmoid(x)


def silu_slope(x):
    return sigmoid(x) * (1 + x.clip(-1e30, 1e30) * sigmoid(-x))


def true(x):
    return x.astype(bool)


def wins(a, b):
    return (a > b) + (a == b) / 2


def if_safe(a, b, value):
    return where(np.isfinite(a) & np.isfinite(b) & ~np.isfinite(a / b), 0, value)


def gelu_slope(x):
    k = math.sqrt(2 / math.pi)
    u = k * (x + 0.044715 * x**3)
    bump = x * k * (1 + 3 * 0.044715 * x**2) / np.cosh(u) ** 2 / 2
    return sigmoid(2 * u) + where(abs(x) > 100, 0, bump)


def mod_slopes(a, b):
    quotient = np.copysign(abs(a) // abs(b), a / b)
    return 1, -where(np.isfinite(quotient), quotient, a / b)


def verdict(rule):
    return lambda a, b: where(np.isnan(a) | np.isnan(b), np.nan, rule(a >= 0.5, b >= 0.5))


def bce_slopes(a, b):
    da = where(b > 0, -b / a, 0) + where(b < 1, (1 - b) / (1 - a), 0)
    return da, where(b > 0, -log(a), 0) + where(b < 1, np.log1p(-a), 0)


def logit_bce(a, b):
    z = b.clip(0, 1)
    return where(a > 0, np.logaddexp(0, -a) + a * (1 - z), np.logaddexp(0, a) - a * z)


def logit_bce_slopes(a, b):
    z = b.clip(0, 1)
    return (1 - z) * sigmoid(a) - z * sigmoid(-a), where((b < 0) | (b > 1), 0, -a)


# name: the type string, the function, and its derivatives unless they are 0
TABLE = {
    "LogicalNot": ("logical not", lambda x: ~true(x)),
    "Negative": ("negative", lambda x: -x, lambda x: -1),
    "Abs": ("abs", abs, lambda x: np.nan_to_num(np.sign(x))),
    "Sign": ("sign", np.sign),
    "Round": ("round", lambda x: np.copysign(np.floor(abs(x)) + (abs(x) % 1 >= 0.5), x)),
    "Ceil": ("ceil", np.ceil),
    "Floor": ("floor", np.floor),
    "Reciprocal": ("reciprocal", lambda x: 1 / x, lambda x: -1 / x**2),
    "SafeReciprocal": (
        "safe reciprocal",
        lambda x: if_safe(1, x, 1 / x),
        lambda x: if_safe(1, x, -1 / x**2),
    ),
    "Square": ("square", np.square, lambda x: 2 * x),
    "Sqrt": ("square root", sqrt, lambda x: 1 / (2 * sqrt(x))),
    "Rsqrt": ("reciprocal square root", lambda x: 1 / sqrt(x), lambda x: -1 / (2 * x * sqrt(x))),
    "Exp": ("exponential", exp, exp),
    "Expm1": ("expm1", np.expm1, exp),
    "Log": ("natural logarithm", log, lambda x: 1 / x),
    "Log1p": ("log1p", np.log1p, lambda x: 1 / (1 + x)),
    "Cos": ("cosine", np.cos, lambda x: -np.sin(x)),
    "Sin": ("sine", np.sin, np.cos),
    "Tan": ("tangent", np.tan, lambda x: 1 + np.tan(x) ** 2),
    "Acos": ("arccosine", np.arccos, lambda x: -1 / sqrt(1 - x**2)),
    "Asin": ("arcsine", np.arcsin, lambda x: 1 / sqrt(1 - x**2)),
    "Atan": ("arctangent", np.arctan, lambda x: 1 / (1 + x**2)),
    "Cosh": ("hyperbolic cosine", np.cosh, np.sinh),
    "Sinh": ("hyperbolic sine", np.sinh, np.cosh),
    "Tanh": ("hyperbolic tangent", np.tanh, lambda x: 1 / np.cosh(x) ** 2),
    "Acosh": ("hyperbolic arccosine", np.arccosh, lambda x: 1 / sqrt(x**2 - 1)),
    "Asinh": ("hyperbolic arcsine", np.arcsinh, lambda x: 1 / sqrt(1 + x**2)),
    "Atanh": ("hyperbolic arctangent", np.arctanh, lambda x: 1 / (1 - x**2)),
    "Erf": ("error function", erf, lambda x: 2 * exp(-(x**2)) / math.sqrt(math.pi)),
    "ErfInv": (
        "inverse error function",
        erfinv,
        lambda x: where(abs(x) >= 1, 0, math.sqrt(math.pi) * exp(erfinv(x) ** 2) / 2),
    ),
    "Gelu": (
        "gaussian error linear unit",
        lambda x: x.clip(-1e30) * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
        gelu_slope,
    ),
    "GeluErf": (
        "exact gaussian error linear unit",
        lambda x: x.clip(-1e30) * normal_cdf(x),
        lambda x: normal_cdf(x) + x.clip(-99, 99) * exp(-(x**2) / 2) / math.sqrt(2 * math.pi),
    ),
    "Silu": ("sigmoid linear unit", silu, silu_slope),
    "Swiglu": (
        "swish-gated linear unit",
        lambda a, b: silu(a) * b,
        lambda a, b: (silu_slope(a) * b, silu(a)),
    ),
    "Sigmoid": ("sigmoid", sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "LogSigmoid": ("log sigmoid", lambda x: -np.logaddexp(0, -x), lambda x: sigmoid(-x)),
    "Softplus": ("softplus", lambda x: np.logaddexp(0, x), sigmoid),
    "Softsign": (
        "softsign",
        lambda x: np.sign(x) / (1 + 1 / abs(x)),
        lambda x: 1 / (1 + abs(x)) ** 2,
    ),
    "Selu": (
        "SELU",
        lambda x: where(x > 0, S * x, S * ALPHA * np.expm1(x)),
        lambda x: where(x > 0, S, S * ALPHA * exp(x)),
    ),
    "Clamp": ("clamp", lambda x: x.clip(0, 1), lambda x: (x > 0) & (x < 1)),
    "Add": ("add", np.add, lambda a, b: (1, 1)),
    "Subtract": ("subtract", np.subtract, lambda a, b: (1, -1)),
    "Multiply": ("multiply", np.multiply, lambda a, b: (b, a)),
    "Divide": ("divide", np.divide, lambda a, b: (1 / b, -a / b**2)),
    "SafeDivide": (
        "safe divide",
        lambda a, b: if_safe(a, b, a / b),
        lambda a, b: (if_safe(a, b, 1 / b), if_safe(a, b, -a / b**2)),
    ),
    "Mod": ("modulo", np.fmod, mod_slopes),
    "Pow": (
        "power",
        np.power,
        lambda a, b: (where(b == 0, 0, b * a ** (b - 1)), where(a > 0, a**b * log(a), np.nan)),
    ),
    "SquaredDifference": (
        "squared difference",
        lambda a, b: (a - b) ** 2,
        lambda a, b: (2 * (a - b), 2 * (b - a)),
    ),
    "Max": ("maximum", np.maximum, lambda a, b: (wins(a, b), wins(b, a))),
    "Min": ("minimum", np.minimum, lambda a, b: (wins(b, a), wins(a, b))),
    "Equal": ("equal", np.equal),
    "NotEqual": ("not equal", np.not_equal),
    "Less": ("less than", np.less),
    "LessEqual": ("less than or equal", np.less_equal),
    "Greater": ("greater than", np.greater),
    "GreaterEqual": ("greater than or equal", np.greater_equal),
    "LogicalAnd": ("logical and", lambda a, b: true(a) & true(b)),
    "LogicalOr": ("logical or", lambda a, b: true(a) | true(b)),
    "LogicalXor": ("logical xor", lambda a, b: true(a) ^ true(b)),
    "AddConstant": ("add constant", lambda x: x + C, lambda x: 1),
    "SubtractConstant": ("subtract constant", lambda x: x - C, lambda x: 1),
    "ConstantSubtract": ("subtract from constant", lambda x: C - x, lambda x: -1),
    "Scale": ("scale", lambda x: C * x, lambda x: C),
    "DivideConstant": ("divide by constant", lambda x: x / C, lambda x: 1 / C),
    "PowConstant": ("power with constant", lambda x: x**C, lambda x: C / x ** (1 - C)),
    "MaxConstant": ("max constant", lambda x: np.maximum(x, C), lambda x: wins(x, C)),
    "MinConstant": ("min constant", lambda x: np.minimum(x, C), lambda x: wins(C, x)),
    "EqualConstant": ("equals constant", lambda x: x == C),
    "NotEqualConstant": ("not equals constant", lambda x: x != C),
    "LessConstant": ("less than constant", lambda x: x < C),
    "LessEqualConstant": ("less-equals constant", lambda x: x <= C),
    "GreaterConstant": ("greater than constant", lambda x: x > C),
    "GreaterEqualConstant": ("greater-equals constant", lambda x: x >= C),
    "Select": (
        "select",
        lambda p, a, b: where(abs(p) < 1e-5, a, b),
        lambda p, a, b: (0, abs(p) < 1e-5, ~(abs(p) < 1e-5)),
    ),
    "BinaryCrossEntropy": (
        "binary cross entropy",
        lambda a, b: where(b <= 0, 0, -b * log(a)) + where(b < 1, (b - 1) * np.log1p(-a), 0),
        bce_slopes,
    ),
    "SigmoidBinaryCrossEntropy": ("sigmoid binary cross entropy", logit_bce, logit_bce_slopes),
    "BooleanAccuracy": ("Boolean accuracy", verdict(lambda a, b: a == b)),
    "BooleanFalseNegative": ("Boolean false negative rate", verdict(lambda a, b: ~a & b)),
    "BooleanFalsePositive": ("Boolean false positive rate", verdict(lambda a, b: a & ~b)),
}
LINEAR = [
    "Negative",
    "Add",
    "Subtract",
    "AddConstant",
    "SubtractConstant",
    "ConstantSubtract",
    "DivideConstant",
    "Scale",
]

# Ties, zeros, the ends of domains, and points that overflow a careless formula.
AWKWARD = [
    0,
    2**-20,
    0.125,
    0.5 - 2**-25,
    0.5,
    0.75,
    1 - 2**-12,
    1,
    1.5,
    2,
    2.5,
    7,
    30,
    100,
    np.inf,
]
AWKWARD = np.array([*AWKWARD, *np.negative(AWKWARD), np.nan])


def make(name):
    kind = getattr(operators, name)
    return kind(constant=C) if "constant" in kind.arguments else kind()


def points(op, rng, dtype):
    values = np.append(AWKWARD, [1e25, -1e25]) if op.num_inputs == 1 else AWKWARD
    grid = np.array(list(itertools.product(values, repeat=op.num_inputs))).T
    ordinary = rng.uniform(-3, 3, (op.num_inputs, 200))
    return list(np.hstack([grid, ordinary]).astype(np.float32).astype(dtype)[:, :, None])


def test_the_table_is_complete_and_each_operator_is_a_layer():
    built_in = {name for name in operators.__all__ if name in Operator.registry}
    assert set(TABLE) == built_in
    assert all(issubclass(getattr(layers, name), layers.OperatorLayer) for name in TABLE)


@pytest.mark.parametrize("name", TABLE)
def test_type_string_and_requirements(name):
    assert make(name).type == TABLE[name][0]
    reads_inputs = len(TABLE[name]) == 3 and name not in LINEAR
    expected = (
        BackpropRequirements.ERROR_SIGNALS + reads_inputs * BackpropRequirements.PREV_ACTIVATIONS
    )
    assert make(name).backprop_requirements == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", TABLE)
@pytest.mark.sweep(every=7)
def test_value_and_gradient(name, dtype, backend, rng):
    op, (_, function, *derivative) = make(name), TABLE[name]
    inputs = points(op, rng, dtype)
    dy = rng.choice([-2.0, 0.5, 1.0], inputs[0].shape).astype(dtype)
    y, *gradients = (np.full_like(dy, 99) for _ in range(1 + op.num_inputs))
    op.fp_compute_local(inputs, [y])
    op.bp_compute_local(inputs, [dy], gradients)

    wide, epsilon = [x.astype(np.float64) for x in inputs], float(np.finfo(dtype).eps)
    with np.errstate(all="ignore"):
        expected = function(*wide)
        slopes = derivative[0](*wide) if derivative else (0,) * op.num_inputs
        slopes = slopes if isinstance(slopes, tuple) else (slopes,)
        if name == "Sigmoid":
            clipped = sigmoid(-abs(wide[0])) <= epsilon
            expected, slopes = expected.clip(epsilon, 1 - epsilon), [where(clipped, 0, slopes[0])]
        wanted = [np.asarray(expected, dtype), *((dy * s).astype(dtype) for s in slopes)]
    # Sums that cancel near a root keep their absolute error.
    cancels = name in (
        "Gelu",
        "GeluErf",
        "Silu",
        "Swiglu",
        "BinaryCrossEntropy",
        "SigmoidBinaryCrossEntropy",
    )
    atol = 8 * epsilon if cancels else np.finfo(dtype).tiny
    for found, reference in zip([y, *gradients], wanted, strict=True):
        np.testing.assert_allclose(found, reference, 3e-6 if dtype == "float32" else 1e-12, atol)


@pytest.mark.parametrize("name", TABLE)
def test_the_derivative_is_that_of_the_function(name, reference_backend, rng):
    op, h = make(name), 1e-6
    inputs = list(rng.uniform(0.05, 0.95, (op.num_inputs, 40, 1)) + (name == "Acosh"))
    op.bp_compute_local(inputs, [np.ones((40, 1))], gradients := list(np.empty_like(inputs)))
    for k, gradient in enumerate(gradients):
        above, below = np.empty((2, 40, 1))
        for y, step in ((above, h), (below, -h)):
            op.fp_compute_local([x + step * (j == k) for j, x in enumerate(inputs)], [y])
        np.testing.assert_allclose(gradient, (above - below) / (2 * h), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ["Reciprocal", "BinaryCrossEntropy"])
def test_no_error_signal_gives_no_gradient_even_at_a_pole(name):
    op, zero = make(name), np.zeros((1, 1))
    inputs = [zero, zero + 1][: op.num_inputs]
    op.bp_compute_local(inputs, [zero], gradients := list(np.ones_like(inputs)))
    assert not np.any(gradients)
