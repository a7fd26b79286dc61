"""Recurrent cells. Whole sequences are unrolled from PyTorch's own definitions."""

from __future__ import annotations

from typing import Any

from deuteron import api as lbann
from deuteron.pytorch.converters.entrywise import sigmoid
from deuteron.pytorch.converters.products import product
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.converters.views import sliced
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.tensors import Tensor, entrywise


def _gates(x: Tensor, h: Tensor, *weights: Any) -> list[list[Tensor]]:
    """Return each gate's term from the input, and each gate's from the state."""
    n, sides = h.shape[-1], zip((x, h), weights[:2], weights[2:], strict=True)
    terms = (product(source, w.swapped(0, 1), bias) for source, w, bias in sides)
    return [[sliced(y, -1, slice(k, k + n)) for k in range(0, y.shape[-1], n)] for y in terms]


@converts("lstm_cell")
def _lstm_cell(call: Operation, x: Tensor, state: Any, *weights: Any) -> tuple[Tensor, Tensor]:
    pairs = zip(*_gates(x, state[0], *weights), strict=True)
    i, f, g, o = (entrywise(lambda a, b: a + b, *pair) for pair in pairs)
    c = entrywise(lambda i, f, g, c: sigmoid(f) * c + sigmoid(i) * lbann.Tanh(g), i, f, g, state[1])
    return entrywise(lambda o, c: sigmoid(o) * lbann.Tanh(c), o, c), c


@converts("gru_cell")
def _gru_cell(call: Operation, x: Tensor, h: Tensor, *weights: Any) -> Tensor:
    def new_state(h: Any, *terms: Any) -> Any:
        reset, update = (sigmoid(terms[k] + terms[3 + k]) for k in (0, 1))
        new = lbann.Tanh(terms[2] + reset * terms[5])
        return new + update * (h - new)

    of_input, of_state = _gates(x, h, *weights)
    return entrywise(new_state, h, *of_input, *of_state)
