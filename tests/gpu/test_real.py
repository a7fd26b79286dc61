"""What needs the real libraries, or would take the emulation too long."""

import json
from pathlib import Path

import numpy as np

from dnnlib import kernels, softmax
from dnnlib.cudnn import library
from tests.gpu import cudnn_header
from tests.gpu.support import conforms, random
from tests.support import jobs


def test_the_bindings_agree_with_the_installed_headers():
    folder = (
        Path(library.handle()._name).parents[1] / "include"
        if "/" in library.handle()._name
        else "/usr/include"
    )
    assert "agree" in cudnn_header.check(folder)


def test_a_full_gpu(gpu_backend, rng):
    """A race shows only when many blocks run at once."""
    x, y, dy, scale, dscale = random(rng, "f4", *[(4096, 1, 4096)] * 3, *[(1, 1, 4096)] * 2)
    statistics = [np.zeros((4096, 1, 1)) for _ in range(2)]
    conforms(lambda x, y: softmax.forward(x, y, [2]), x, y)
    conforms(lambda *a: kernels.layer_norm_forward(1e-5, *a), x, scale, None, y, *statistics)
    arrays = x, dy, scale, *statistics, y, dscale, None
    conforms(lambda *a: kernels.layer_norm_backward(1e-5, *a), *arrays, tolerance=1e-3)


def test_the_command_learns_the_digits_on_two_ranks(tmp_path):
    done = jobs.deuteron("train", "-n", 2, "--json", tmp_path / "out.json")
    assert "cudnn backend" in done.stdout, done.stderr
    assert json.loads((tmp_path / "out.json").read_text())["test_accuracy"] >= 0.95
