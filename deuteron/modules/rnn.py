"""Recurrent cells. Each call is one time step: `output, state = cell(x, state)`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import layers
from deuteron.modules.base import ChannelwiseFullyConnectedModule, FullyConnectedModule
from deuteron.modules.building import Builder
from deuteron.modules.module import GivenWeights, Module, Named
from layers import Layer
from operators.declared.arguments import checked_count

State = TypeVar("State")


class _Cell(Named, Module[tuple[Layer, State]]):
    """A recurrent cell. Each product has a matrix and a bias, within ±1/√size as in PyTorch."""

    def __init__(
        self,
        products: tuple[str, ...],
        size: int,
        bias: bool,
        weights: GivenWeights,
        name: str | None,
        data_layout: str,
    ) -> None:
        super().__init__(name)
        self.data_layout, self.step = data_layout, 0
        kinds = ("matrix", "bias") if bias else ("matrix",)
        with self._checking():
            self.size = checked_count("size", size, least=1)
            bound = 1 / math.sqrt(size)
            wanted = {
                product + kind: layers.UniformInitializer(min=-bound, max=bound)
                for product in products
                for kind in kinds
            }
            self.weights = self._weights(weights, wanted)

    def _next_step(self) -> tuple[Builder, str]:
        self.step += 1
        return Builder(data_layout=self.data_layout), f"{self.name}_step{self.step}"


class LSTMCell(_Cell[tuple[Layer, Layer]], prefix="lstmcell"):
    """Long short-term memory. The state is the pair (h, c), each [size], and the output is h::

        g, f, i, o = W·[x; h] + b
        c ← σ(f)·c + σ(i)·tanh(g)
        h ← σ(o)·tanh(c)

    The weights are `<name>_matrix` [4·size, inputs + size] and `<name>_bias` [4·size]. PyTorch
    orders their rows i, f, g, o instead.
    """

    def __init__(
        self,
        size: int,
        bias: bool = True,
        weights: GivenWeights = (),
        name: str | None = None,
        data_layout: str = "data_parallel",
    ) -> None:
        super().__init__(("",), size, bias, weights, name, data_layout)
        self.fc = FullyConnectedModule(
            4 * size, bias, weights=self.weights, name=f"{self.name}_fc", data_layout=data_layout
        )

    def forward(
        self, x: Layer, prev_state: tuple[Layer, Layer]
    ) -> tuple[Layer, tuple[Layer, Layer]]:
        with self._checking():
            if isinstance(prev_state, Layer) or len(prev_state) != 2:
                raise TypeError(f"its state is a pair of layers (output, cell), not {prev_state!r}")
        h, c = prev_state
        new, name = self._next_step()
        stacked = self.fc(new.Concatenation(x, h, axis=0, name=f"{name}_input"))
        g, f, i, o = new.split(stacked, 4, self.size, axis=0, name=f"{name}_fc_slice")
        g = new.Tanh(g, name=f"{name}_cell_update")
        f = new.Sigmoid(f, name=f"{name}_forget_gate")
        i = new.Sigmoid(i, name=f"{name}_input_gate")
        o = new.Sigmoid(o, name=f"{name}_output_gate")
        c = new.Add(new.Multiply(f, c), new.Multiply(i, g), name=f"{name}_cell")
        h = new.Multiply(o, new.Tanh(c), name=name)
        return h, (h, c)


class _GatedCell(_Cell[Layer], prefix="gru"):
    def _make_products(self, kind: Callable[..., Module[Layer]], **options: Any) -> None:
        size, half, name = 3 * self.size, len(self.weights) // 2, self.name
        self.ih_fc = kind(size, weights=self.weights[:half], name=f"{name}_ih_fc", **options)
        self.hh_fc = kind(size, weights=self.weights[half:], name=f"{name}_hh_fc", **options)

    def _advance(self, x: Layer, h: Layer, axis: int) -> tuple[Layer, Layer]:
        new, name = self._next_step()
        x_r, x_z, x_n = new.split(self.ih_fc(x), 3, self.size, axis, f"{name}_fc1_slice")
        h_r, h_z, h_n = new.split(self.hh_fc(h), 3, self.size, axis, f"{name}_fc2_slice")
        r = new.Sigmoid(new.Add(x_r, h_r), name=f"{name}_reset_gate")
        z = new.Sigmoid(new.Add(x_z, h_z), name=f"{name}_update_gate")
        n = new.Tanh(new.Add(x_n, new.Multiply(r, h_n)), name=f"{name}_new_gate")
        h = new.Add(n, new.Multiply(z, new.Subtract(h, n)), name=f"{name}_output")
        return h, h


class GRU(_GatedCell):
    """A gated recurrent unit, as PyTorch's GRUCell. Both the output and the state are h [size]::

        x_r, x_z, x_n = W_ih·x + b_ih
        h_r, h_z, h_n = W_hh·h + b_hh
        r = σ(x_r + h_r),  z = σ(x_z + h_z),  n = tanh(x_n + r·h_n)
        h ← n + z·(h − n)

    The weights are `<name>_ih_matrix`, `_ih_bias`, `_hh_matrix` and `_hh_bias`, with 3·size rows
    each. Without `bias` they are the two matrices.
    """

    def __init__(
        self,
        size: int,
        bias: bool = True,
        weights: GivenWeights = (),
        name: str | None = None,
        data_layout: str = "data_parallel",
    ) -> None:
        super().__init__(("ih_", "hh_"), size, bias, weights, name, data_layout)
        self._make_products(FullyConnectedModule, bias=bias, data_layout=data_layout)

    def forward(self, x: Layer, prev_state: Layer) -> tuple[Layer, Layer]:
        return self._advance(x, prev_state, axis=0)


class ChannelwiseGRU(_GatedCell):
    """A `GRU` on each row of x [num_channels, …], with the state [num_channels, size].

    All rows share one GRU's weights.
    """

    def __init__(
        self,
        num_channels: int,
        size: int,
        bias: bool = True,
        weights: GivenWeights = (),
        name: str | None = None,
    ) -> None:
        super().__init__(("ih_", "hh_"), size, bias, weights, name, "data_parallel")
        with self._checking():
            self.num_channels = checked_count("num_channels", num_channels, least=1)
        self._make_products(ChannelwiseFullyConnectedModule, bias=bias)

    def forward(self, x: Layer, prev_state: Layer) -> tuple[Layer, Layer]:
        h = layers.Reshape(prev_state, dims=(self.num_channels, self.size))
        return self._advance(x, h, axis=1)
