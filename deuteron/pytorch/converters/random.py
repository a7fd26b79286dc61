"""Random operations, and values that depend on the mode. The numbers are ours, not PyTorch's."""

from __future__ import annotations

from typing import Any

from deuteron import api as lbann
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.sizes import Unsupported, batch_axes
from deuteron.pytorch.tensors import Origin, Tensor, entrywise


def _noise(call: Operation, kind: Any) -> Tensor:
    if not batch_axes(call.fake):
        raise Unsupported("layers draw random numbers for each sample, and this has no batch axis")
    return Tensor.of(kind(neuron_dims=[n for n in call.shape if n > 1] or 1), call.shape)


@converts("rand rand_like", sized=True)
def _rand(call: Operation, *rest: Any, generator: Any = None) -> Tensor:
    return _noise(call, lbann.Uniform)


@converts("randn randn_like", sized=True)
def _randn(call: Operation, *rest: Any, generator: Any = None) -> Tensor:
    return _noise(call, lbann.Gaussian)


@converts("randint randint_like", sized=True)
def _randint(call: Operation, *args: Any, generator: Any = None) -> Tensor:
    low, high = (0, *(x for x in args if isinstance(x, int)))[-2:]
    noise = _noise(call, lbann.Uniform)
    return entrywise(lambda u: lbann.Floor(u * (high - low)) + low, noise)


@converts("uniform")
def _uniform(call: Operation, x: Tensor, low: float, high: float, generator: Any = None) -> Tensor:
    return entrywise(lambda u: low + (high - low) * u, _noise(call, lbann.Uniform))


@converts("normal", sized=True)
def _normal(call: Operation, *args: Any, generator: Any = None) -> Tensor:
    mean, deviation = args[1:] if isinstance(args[0], Tensor) and args[2:] else args[:2]
    return entrywise(lambda z, m, s: m + s * z, _noise(call, lbann.Gaussian), mean, deviation)


@converts("bernoulli")
def _bernoulli(call: Operation, *args: Any, generator: Any = None) -> Tensor:
    return entrywise(lambda u, p: u < p, _noise(call, lbann.Uniform), args[-1])


@converts("dropout")
def dropout(call: Operation, x: Tensor, p: float, train: bool) -> Tensor:
    if not (train and p):
        return x
    if call.in_evaluation_too:
        y = Tensor.of(x.layer(x.size) * _mask(call, x.size, p), x.shape)
        y.origin = Origin("dropout in both modes")
        return y
    return Tensor.of(lbann.Dropout(x.layer(), keep_prob=1 - p), x.shape)


@converts("feature_dropout")
def _drop_channels(call: Operation, x: Tensor, p: float, train: bool) -> Tensor:
    if not (train and p):
        return x
    mask = Tensor.of(_mask(call, x.shape[0] * x.shape[1], p), (*x.shape[:2], *[1] * (x.ndim - 2)))
    return entrywise(lambda x, mask: x * mask, x, mask)


def _mask(call: Operation, size: int, p: float) -> Any:
    if call.in_evaluation_too:
        return (lbann.Uniform(neuron_dims=size) >= p) * (1 / (1 - p) if p < 1 else 0)
    return lbann.Dropout(lbann.Constant(value=1, num_neurons=size), keep_prob=1 - p)


@converts("alpha_dropout")
def _alpha_dropout(call: Operation, x: Tensor, p: float, train: bool) -> Any:
    if train and p and call.in_evaluation_too:
        raise Unsupported("alpha dropout is supported in training only")
    return lbann.SeluDropout(x.layer(), keep_prob=1 - p) if train and p else x


@converts("switch")
def _switch(call: Operation, training: Tensor, evaluation: Tensor) -> Any:
    if training.origin.name == "dropout" and evaluation.is_same(training.origin.args[0]):
        return training
    if training.is_same(evaluation):
        return training
    if training.shape != evaluation.shape:
        raise Unsupported("its shape differs between training and evaluation")
    return lbann.TrainingSwitch(training.layer(), evaluation.layer(*training.dims))
