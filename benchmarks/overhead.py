"""What Python costs: for each layer of a step, and for importing the package."""

import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.harness import Contender, Work, compare, report_ratio

LAYERS, WIDTH = 200, 4  # so narrow that nearly all the time is overhead
IMPORT = "import sys, deuteron; sys.exit('numba' in sys.modules or 'mpi4py.MPI' in sys.modules)"


def deuteron_step():
    import deuteron as lbann

    h = lbann.Input(data_field="samples", dims=WIDTH)
    for _ in range(LAYERS // 2):
        h = lbann.Relu(lbann.FullyConnected(h, num_neurons=WIDTH, has_bias=True))
    model = lbann.Model(objective_function=lbann.L2Norm2(h))
    model.setup(2, optimizer=lbann.Adam(1e-6))
    batch = {"samples": np.ones((2, WIDTH), np.float32)}
    return Work(lambda: model.train_step(batch))


def torch_step():
    import torch
    from torch import nn

    pairs = ((nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(LAYERS // 2))
    net, x = nn.Sequential(*(layer for pair in pairs for layer in pair)), torch.ones(2, WIDTH)
    adam = torch.optim.Adam(net.parameters(), 1e-6, fused=True)

    def step():
        adam.zero_grad()
        net(x).square().sum().backward()
        adam.step()

    return Work(step)


def new_process(code):
    """With cached bytecode, as pip leaves it."""
    folder = tempfile.TemporaryDirectory()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-X", f"pycache_prefix={folder.name}", "-c", code]
    return Work(lambda keep_alive=folder: subprocess.run(command, check=True))


def main():
    contenders = [
        Contender("Deuteron", deuteron_step, threads=1),
        Contender("PyTorch", torch_step, threads=1),
    ]
    results = compare(f"A step of {LAYERS} tiny layers, with the update", contenders)
    report_ratio("µs per layer and pass", results["Deuteron"].seconds * 1e6 / 2 / LAYERS, at_most=5)

    programs = {"import deuteron": IMPORT, "import numpy": "import numpy"}
    contenders = [Contender(name, new_process, {"code": code}) for name, code in programs.items()]
    results = compare("A new Python process", contenders)
    report_ratio("seconds, without Numba or MPI", results["import deuteron"].seconds, at_most=0.4)
