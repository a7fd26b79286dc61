import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal

from operators import (
    Scale,
    apply_binary_backprop_operator,
    apply_ternary_backprop_operator,
    entrywise_zip_into,
    fn,
)


def matrices(rng, shape, dtypes, strided):
    """Each inside a frame of 7s if strided, and those frames."""
    frames = [np.full((shape[0] + 2 * strided, shape[1] + 2), 7, d, order="F") for d in dtypes]
    inside = [frame[1:-1, 1:-1] if strided else frame[:, 1:-1] for frame in frames]
    for matrix in inside:
        matrix[...] = rng.integers(0, 6, shape)
    return inside, frames


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("shape", [(0, 3), (5, 1), (301, 203)])
def test_helpers_with_mixed_dtypes_stay_inside_their_matrices(backend, rng, shape, strided):
    dtypes = ["f4", "i4", "?", "f8", "f8", "f4", "i8"]
    (a, b, c, dy, x, y, z), frames = matrices(rng, shape, dtypes, strided)
    entrywise_zip_into(lambda a, b: fn.where(a > b, a, 2 * b), a, b, out=x)
    assert_array_equal(x, np.where(a > b, a, 2 * b))
    entrywise_zip_into(lambda a, b, c: np.where(c, np.hypot(a, b), b / 4), a, b, c, out=y)
    assert_allclose(y, np.where(c, np.hypot(a, b), b / 4), rtol=1e-6)
    apply_binary_backprop_operator(lambda a, b, dy: (dy * b, dy * a), a, b, dy, x, y)
    assert_array_equal([x, y], [dy * b, dy * a])
    expected = [dy * b, dy + a, c * 1]
    apply_ternary_backprop_operator(lambda a, b, c, dy: (dy * b, dy + a, c), a, b, c, dy, dy, y, z)
    assert_array_equal([dy, y, z], expected)
    assert all((frame == 7).sum() >= frame.size - a.size for frame in frames if frame.dtype != bool)


def test_mistakes_say_what_to_do_and_write_nothing():
    a, out, frozen = np.ones((4, 3)), np.zeros((5, 3)), np.broadcast_to(0.0, (4, 3))
    mistakes = {
        "give all matrices one shape": (np.add, a, a[:1], out[:4]),
        "read-only; pass a writable": (np.add, a, a, frozen),
        "pass the very same view": (np.add, a, out[1:], out[:4]),
        "entries of the output overlap": (np.add, a, a, as_strided(out, (4, 3), (8, 8))),
        "fn.where": (lambda a, b: a if a > b else b, a, a, out[:4]),
        "functions of `fn` in place": (lambda a, b: math.exp(a), a, a, out[:4]),
        "cannot be traced on 2": (lambda a, b: a.sum(), a, a, out[:4]),
        "must take one entry of each": (lambda a: a, a, a, out[:4]),
        "return a value": (lambda a, b: None, a, a, out[:4]),
        "return one value for each": (lambda a, b: (a, b), a, a, out[:4]),
        "pass NumPy arrays": (np.add, a, a.tolist(), out[:4]),
    }
    for remedy, (*arguments, target) in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=remedy):
            entrywise_zip_into(*arguments, out=target)
    with pytest.raises(ValueError, match="two outputs overlap"):
        apply_binary_backprop_operator(lambda a, b, dy: (a, b), a, a, a, out[1:], out[:4])
    assert not out.any()


def test_a_repeated_call_follows_its_constants_and_the_order_of_its_operands():
    a, b, out = np.ones((2, 2)), np.full((2, 2), 3.0), np.empty((2, 2))
    op = Scale()
    for constant in (0.0, -0.0, 2.0):
        op.constant = constant
        op.fp_compute_local([a], [out])
        assert out.tobytes() == (constant * a).tobytes()
        entrywise_zip_into(lambda a, b, c=constant: c * a, a, b, out=out)
        assert out.tobytes() == (constant * a).tobytes()
    for function in (lambda a, b: a - b, lambda a, b: b - a):
        entrywise_zip_into(function, a, b, out=out)
        assert_array_equal(out, function(a, b))


def test_integer_division_at_its_edges(backend):
    a, b = np.array([[-(2**63), 7, -7, 7]]), np.array([[-1, 0, 2, -1]])
    for function in (np.floor_divide, np.remainder):
        entrywise_zip_into(function, a, b, out=(out := np.empty_like(a)))
        with np.errstate(all="ignore"):
            assert_array_equal(out, function(a, b))
