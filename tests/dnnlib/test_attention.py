import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnlib
from dnnlib.kernels import attention_backward, attention_forward
from dnnlib.kernels.attention import Options, random_states
from tests.layers.references import attention


def forward(options, q, k, v, mask=None, states=None, backend=None):
    y = np.full((*q.shape[:3], v.shape[3]), np.nan, q.dtype)
    attention_forward(options, q, k, v, mask, states, y, backend=backend)
    return y


@pytest.mark.parametrize("keep_prob", [1, 0.7])
@pytest.mark.parametrize(
    ("queries", "keys", "causal", "mask_rows"),
    [(150, 150, True, None), (64, 64, True, 1), (70, 9, False, 70), (1, 131, False, None)],
)
def test_values_and_gradients_over_several_tiles(
    backend, rng, queries, keys, causal, mask_rows, keep_prob
):
    shapes = (2, queries, 3, 5), (2, keys, 3, 5), (2, keys, 3, 4), (2, queries, 3, 4)
    *exact, dy = (rng.normal(size=shape) for shape in shapes)
    mask = mask_rows and rng.integers(0, 2, (2, mask_rows, keys)).astype(float)
    states = random_states((1, 2, 3), np.arange(2), np.arange(3)) if keep_prob < 1 else None
    options = Options(0.5, causal, keep_prob)

    def expected(*qkv):
        if states is None:
            return attention(*qkv, mask, causal, 0.5)
        return forward(options, *qkv, mask, states, "numpy")

    q, k, v = (x.astype(np.float32) for x in exact)
    given = options, q, k, v, mask if mask is None else mask.astype(np.float32), states
    assert_allclose(forward(*given), expected(*exact), atol=1e-5)
    gradients = [np.full_like(x, np.nan) for x in (q, k, v)]
    attention_backward(*given, dy.astype(np.float32), *gradients)
    for which, gradient in enumerate(gradients):
        step = 1e-6 * rng.normal(size=gradient.shape)
        up, down = (
            expected(*(x + s * step if n == which else x for n, x in enumerate(exact)))
            for s in (1, -1)
        )
        assert (gradient * step).sum() == pytest.approx(
            ((up - down) * dy).sum() / 2, rel=1e-4, abs=1e-10
        )


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    ("queries", "keys", "causal", "own", "bias_dims"),
    [
        (70, 70, True, slice(0, 9), None),
        (40, 300, False, slice(2, 5), (1, 1)),
        (70, 33, True, slice(4, 9), (9, 70)),
        (35, 81, True, slice(0, 9), (1, 35)),
    ],
)
def test_groups_and_a_bias(backend, rng, threads, queries, keys, causal, own, bias_dims):
    """A rank has its `own` of 9 heads in 3 groups, and the threads' parts cut through those."""
    q, dy = rng.normal(size=(2, queries, 9, 20)), rng.normal(size=(2, queries, 9, 33))
    k, v = rng.normal(size=(2, keys, 3, 20)), rng.normal(size=(2, keys, 3, 33))
    bias = rng.normal(size=(2, *(bias_dims or (1, 1)), keys)) * bool(bias_dims)
    if bias_dims:
        bias[rng.random(bias.shape) < 0.3] = -np.inf
    scores = np.broadcast_to(bias, (2, 9, queries, keys))
    options = Options(0.3, causal, 1, (own.start, 9 - own.stop))

    def expected(q, k, v, scores):
        return attention(q, k, v, None, causal, 0.3, scores)[:, :, own]

    parts = q[:, :, own], k, v, dy[:, :, own], bias[:, own] if bias.shape[1] > 1 else bias
    *qkv, signal, own_bias = (np.ascontiguousarray(x, np.float32) for x in parts)
    y, *gradients = (np.full(x.shape, np.nan, "f4") for x in (signal, *qkv, scores[:, own]))
    given, before = (options, *qkv, None, None), dnnlib.num_threads()
    dnnlib.set_num_threads(threads)
    try:
        attention_forward(*given, y, own_bias if bias_dims else None)
        attention_backward(*given, signal, *gradients[:3], own_bias, gradients[3])
    finally:
        dnnlib.set_num_threads(before)
    assert_allclose(y, expected(q, k, v, scores), atol=1e-5)
    exact, places = [q, k, v, scores], [np.s_[:, :, own], ..., ..., np.s_[:, own]]
    for which, gradient in enumerate(gradients):
        step = 1e-6 * rng.normal(size=exact[which].shape)
        up, down = (
            expected(*(x + s * step if n == which else x for n, x in enumerate(exact)))
            for s in (1, -1)
        )
        slope = ((up - down) * dy[:, :, own]).sum() / 2
        assert (gradient * step[places[which]]).sum() == pytest.approx(slope, rel=1e-4, abs=1e-10)


def test_dropout_keeps_its_share_of_the_probabilities_and_rescales_them(backend):
    zeros, identity = np.zeros((2, 100, 2, 1), np.float32), np.eye(100, dtype=np.float32)
    v = np.ascontiguousarray(np.broadcast_to(identity[None, :, None], (2, 100, 2, 100)))
    states = random_states((7,), np.arange(2), np.arange(2))
    shares = forward(Options(1, False, 0.8), zeros, zeros, v, None, states) * 100
    assert_allclose(np.unique(shares.round(4)), [0, 1.25])
    assert (shares > 0).mean() == pytest.approx(0.8, abs=0.01)
    for axis in range(4):
        assert np.diff(shares > 0, axis=axis).mean() == pytest.approx(2 * 0.8 * 0.2, abs=0.015)


def test_the_whole_score_matrix_is_never_stored(backend):
    x, options = np.ones((1, 2048, 1, 2), np.float32), Options(1, True, 1)
    arguments = options, x, x, x, None, None, x, *(np.empty_like(x) for _ in range(3))
    attention_backward(*arguments)  # compiles
    tracemalloc.start()
    attention_backward(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2048**2 * 4 / 4 + dnnlib.num_threads() * 2**20
