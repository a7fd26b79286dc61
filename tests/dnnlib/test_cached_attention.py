import numpy as np
import pytest
from numpy.testing import assert_allclose

from dnnlib.kernels.cached_attention import attend_to_cache, extend_cache
from tests.layers.references import attention


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("tokens", [1, 5, 65])
def test_new_tokens_see_those_before_them(backend, monkeypatch, rng, dtype, tolerance, tokens):
    monkeypatch.setattr("dnnlib.core.threads._count", 3)
    shapes = (2, 90, 6, 20), (2, 90, 2, 20), (2, 90, 2, 35)
    q, k, v = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    keys, values = (np.full(x.swapaxes(1, 2).shape, np.nan, dtype) for x in (k, v))
    keys[0, :, :22], values[0, :, :22] = k[0, :22].swapaxes(0, 1), v[0, :22].swapaxes(0, 1)
    positions = np.array([[22], [0]]) + np.arange(tokens)
    new, y = (np.arange(2)[:, None], positions), np.empty((2, tokens, 6, 35), dtype)
    extend_cache(k[new], v[new], positions, keys, values)
    attend_to_cache(0.3, q[new], positions, keys, values, y)
    expected = attention(q.astype(float), k, v, causal=True, scale=0.3)
    assert_allclose(y, expected[new], atol=tolerance)
