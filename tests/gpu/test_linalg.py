import numpy as np

from distmat import DistMatrix, Grid, linalg
from distmat.testing import assert_close
from tests.support.linalg import random


def test_matrices_on_a_gpu_are_factored_and_their_results_stay_there():
    h = (x := random((9, 9))) @ x.T + np.eye(9)
    a = DistMatrix.from_numpy(h - np.eye(9), Grid(), backend="cuda")
    linalg.shift_diagonal(a, 1)
    results = {
        "cholesky": (np.linalg.cholesky(a), np.linalg.cholesky(h)),
        "solve": (np.linalg.solve(a, x), np.linalg.solve(h, x)),
        "inv": (np.linalg.inv(a), np.linalg.inv(h)),
        "pinv": (np.linalg.pinv(a), np.linalg.inv(h)),
        "lstsq": (np.linalg.lstsq(a, x)[0], np.linalg.solve(h, x)),
        "qr": (np.linalg.qr(a).R, np.linalg.qr(h).R),
        "eigh": (abs(np.linalg.eigh(a)[1]), abs(np.linalg.eigh(h)[1])),
        "diag": (np.diag(np.diag(np.tril(a))), np.diag(np.diag(h))),
    }
    for name, (found, expected) in results.items():
        assert found.backend is a.backend, name
        assert_close(found.to_numpy(), expected)
    linalg.cholesky("upper", a)
    assert_close(np.triu(a.to_numpy()), np.linalg.cholesky(h).T)
