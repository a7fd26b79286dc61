"""Hard matrices, and errors in units of rounding."""

import numpy as np

from distmat import DistMatrix

GRIDS = [(2, 3), (1, 1), (1, 3), (2, 2)]
DTYPES = [np.complex128, np.float64, np.float32, np.complex64]


def random(shape, dtype=np.float64, seed=0):
    parts = np.random.default_rng([seed, *shape]).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def adjoint(x):
    return x.conj().T


def with_spectrum(values, shape, dtype, hermitian=False):
    """A matrix with these singular values, or eigenvalues."""
    wide = np.result_type(dtype, float)
    u, v = (np.linalg.qr(random((n, len(values)), wide, k)).Q for k, n in enumerate(shape))
    if not hermitian:
        return (u * values @ adjoint(v)).astype(dtype)
    half = u * values @ adjoint(u) / 2
    return (half + adjoint(half)).astype(dtype)


def spectra(n, dtype):
    eps = np.finfo(dtype).eps
    return {
        "graded": np.geomspace(1, 1e-12 if eps < 1e-10 else 1e-4, n),
        "deficient": np.linspace(2, 1, n) * (np.arange(n) < n // 3),
        "clustered": np.arange(n) % 3 + 1 + 10 * eps * np.arange(n),
    }


def spread(grid, x, *dist, **options):
    return DistMatrix.from_numpy(x, grid, *dist, **options)


def whole(result):
    if isinstance(result, tuple):
        return tuple(map(whole, result))
    return result.to_numpy() if hasattr(result, "to_numpy") else result


def wide(x):
    return x.astype(np.result_type(x.dtype, float))


def residual(a, *factors):
    """‖A − the product‖ / ‖A‖, in double precision."""
    found = np.linalg.multi_dot([*map(wide, factors), np.eye(a.shape[1])])
    return np.linalg.norm(a - found) / (np.linalg.norm(wide(a)) or 1)


def skewness(q):
    """How far the columns are from orthonormal."""
    return residual(np.eye(q.shape[1]), adjoint(q), q)


def assert_as_good(ours, lapacks, dtype):
    """A small multiple of LAPACK's error, which may be below one rounding by luck."""
    assert ours <= 4 * max(lapacks, np.finfo(dtype).eps)
