"""Softmax, layer norm, GELU and a chain of five operators, beside PyTorch, JAX and a plain copy.

Arrays are (samples, features) in C order, which is our features × samples matrix transposed.
A backward pass gets what its forward pass keeps. Ours run as they do in a recorded step.
"""

import itertools

import numpy as np

from benchmarks import peers
from benchmarks.harness import Contender, Work, checked, compare, fastest, report_ratio

SMALL, LARGE = (512, 1024), (4096, 4096)
NAMES = ["softmax", "layer norm", "GELU", "chain"]


def problem(shape):
    """x and dy, the softmax of x, and a scale and bias for the layer norm."""
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, *shape), np.float32)
    y = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
    return x, dy, y, *rng.standard_normal((2, shape[1]), np.float32)


def recorded_once(call):
    from dnnlib.recording.program import Plan, Program
    from dnnlib.recording.tape import Recording

    with Recording() as recording:
        call()
    return Program(Plan(recording))


def deuteron_kernel(name, backward, shape, recorded=True):
    import dnnlib
    import operators
    from distmat import MC, MR, STAR, DistMatrix, Grid
    from layers import LayerNormalization

    grid, arrays = Grid(), problem(shape)
    x, dy, y = (DistMatrix.from_numpy(array.T, grid) for array in arrays[:3])
    scale, bias = (DistMatrix.from_numpy(array[:, None], grid, (MC, STAR)) for array in arrays[3:])
    out, dscale, dbias, stats = x.like(), scale.like(), scale.like(), DistMatrix(grid, (STAR, MR))
    d, norm = dnnlib.get_backend().TensorDescriptor(np.float32, shape), LayerNormalization()
    norm.forward(x, stats, out, scale, bias)
    chain = [
        operators.Scale(0.5),
        operators.AddConstant(0.25),
        operators.Tanh(),
        operators.Square(),
    ]
    ops = [operators.Gelu()] if name == "GELU" else [*chain, operators.ConstantSubtract(1)]

    values = [x, *(x.like() for _ in ops[1:])]
    for k, op in enumerate(ops[:-1]):
        op.fp_compute([values[k]], [values[k + 1]])

    def through_operators():
        flow = [dy if backward else x, *(x.like() for _ in ops[1:]), out]
        for k, (source, target) in enumerate(itertools.pairwise(flow)):
            if backward:
                kept = values[len(values) - k :][:1]
                ops[-1 - k].bp_compute([values[-1 - k]], [source], [target], kept)
            else:
                ops[k].fp_compute([source], [target])

    call = {
        ("softmax", False): lambda: dnnlib.softmax_forward(1, d, x.local, 0, d, out.local),
        ("softmax", True): lambda: dnnlib.softmax_backward(
            1, d, y.local, d, dy.local, 0, d, out.local
        ),
        ("layer norm", False): lambda: norm.forward(x, stats, out, scale, bias),
        ("layer norm", True): lambda: norm.backward(x, dy, stats, out, scale, dscale, dbias),
    }.get((name, backward), through_operators)
    return checked(recorded_once(call) if recorded else call, lambda _: out.local.T)


def torch_kernel(name, backward, shape):
    import torch

    aten, width = torch.ops.aten, shape[1:]
    x, dy, y, scale, bias = map(torch.from_numpy, problem(shape))
    out = torch.empty_like(x)
    _, mean, rstd = aten.native_layer_norm(x, width, scale, bias, 1e-5)
    tanh = torch.tanh(0.5 * x + 0.25)

    def chain():
        return torch.mul(x, 0.5, out=out).add_(0.25).tanh_().square_().neg_().add_(1)

    def chain_backward():
        torch.mul(dy, -2, out=out).mul_(tanh)
        return aten.tanh_backward.grad_input(out, tanh, grad_input=out).mul_(0.5)

    calls = {
        "softmax": (
            lambda: aten._softmax.out(x, 1, False, out=out),
            lambda: aten._softmax_backward_data.out(dy, y, 1, y.dtype, grad_input=out),
        ),
        "layer norm": (  # its out= form computes into a new tensor, and then copies that
            lambda: aten.native_layer_norm(x, width, scale, bias, 1e-5)[0],
            lambda: aten.native_layer_norm_backward(
                dy, x, width, mean, rstd, scale, bias, [True] * 3
            )[0],
        ),
        "GELU": (
            lambda: aten.gelu.out(x, approximate="tanh", out=out),
            lambda: aten.gelu_backward.grad_input(dy, x, approximate="tanh", grad_input=out),
        ),
        "chain": (chain, chain_backward),
    }
    return checked(calls[name][backward], np.asarray)


def jax_kernel(name, backward, shape):
    import jax
    import jax.numpy as jnp

    x, dy, y, scale, bias = map(peers.jax_placer(1), problem(shape))
    y = jnp.tanh(0.5 * x + 0.25) if name == "chain" else y
    function = {
        "softmax": lambda x, scale, bias: jax.nn.softmax(x),
        "layer norm": lambda x, scale, bias: jax.nn.standardize(x, epsilon=1e-5) * scale + bias,
        "GELU": lambda x, scale, bias: jax.nn.gelu(x, approximate=True),
        "chain": lambda x, scale, bias: 1 - jnp.tanh(0.5 * x + 0.25) ** 2,
    }[name]

    def work(out, x, dy, y, scale, bias):
        if not backward:
            return (function(x, scale, bias),)
        if name == "softmax":
            return (y * (dy - (y * dy).sum(axis=1, keepdims=True)),)
        if name == "chain":  # y is what it keeps, the tanh
            return (-dy * y * (1 - y * y),)
        return jax.vjp(function, x, scale, bias)[1](dy)

    # Donating the last result is JAX's way to say out=.
    jitted, results = jax.jit(work, donate_argnums=0, keep_unused=True), [jnp.zeros_like(x)]

    def call():
        results[:] = jax.block_until_ready(jitted(results[0], x, dy, y, scale, bias))

    return checked(call, lambda _: np.array(results[0]))


def plain_copy(name, backward, shape):
    """As many bytes as our kernel reads and writes, on all threads."""
    import dnnlib

    arrays = 3 if backward else 2
    source, target = (dnnlib.empty((shape[1], shape[0] * arrays // 2), "f4") for _ in "ab")
    source[...] = 1
    return Work(recorded_once(lambda: dnnlib.copy(source, target)))


def main():
    for shape in (SMALL, LARGE):
        for name in NAMES:
            for backward in (False, True):
                options = {"name": name, "backward": backward, "shape": shape}
                contenders = [
                    Contender("Deuteron", deuteron_kernel, options),
                    Contender("PyTorch", torch_kernel, options),
                    Contender("JAX", jax_kernel, options),
                    Contender("Copy", plain_copy, options),
                ]
                if shape == SMALL and name != "chain":  # which fuses only in a recording
                    direct = options | {"recorded": False}
                    contenders += [Contender("Deuteron, called directly", deuteron_kernel, direct)]
                title = f"{name}, {'backward' if backward else 'forward'}, {shape[0]}×{shape[1]}"
                results = compare(title, contenders, rtol=1e-4, seconds_per_round=0.05)
                ours = results["Deuteron"].seconds
                report_ratio("faster peer / ours", fastest(results, "PyTorch", "JAX") / ours, 1)
                if shape == LARGE:
                    report_ratio("ours / copy", ours / results["Copy"].seconds, at_most=1.5)
