"""Softmax through oneDNN's primitive."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from dnnlib.backend import Task
from dnnlib.onednn import primitive
from dnnlib.onednn.primitive import DIFF_DST, DIFF_SRC, DST, FORWARD_TRAINING, SRC, Handle
from dnnlib.placeholder import Array
from dnnlib.threads import num_threads

_ACCURATE, _LOG = 0x30000, 0x30001  # from dnnl_types.h


def prepare_forward(alpha: float, x: Array, beta: float, y: Array, alg: str) -> Task | None:
    desc, forward, _ = _primitives(x.shape, alg == "log", num_threads())
    return primitive.bind(forward, {SRC: (desc, x), DST: (desc, y)})


def prepare_backward(
    alpha: float, y: Array, dy: Array, beta: float, dx: Array, alg: str
) -> Task | None:
    desc, _, backward = _primitives(y.shape, alg == "log", num_threads())
    return primitive.bind(backward, {DST: (desc, y), DIFF_DST: (desc, dy), DIFF_SRC: (desc, dx)})


@lru_cache(maxsize=256)
def _primitives(shape: tuple[int, ...], log: bool, threads: int) -> tuple[Handle, Handle, Handle]:
    desc, alg = primitive.memory_desc((shape[0] * shape[1], shape[2])), _LOG if log else _ACCURATE
    forward = primitive.primitive_desc("softmax_forward", FORWARD_TRAINING, alg, desc, desc, 1)
    backward = primitive.primitive_desc("softmax_backward", alg, desc, desc, desc, 1, forward)
    return desc, primitive.primitive(forward), primitive.primitive(backward)
