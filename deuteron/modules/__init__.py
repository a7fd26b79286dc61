"""Patterns of layers that can be added to a graph many times (`lbann.modules`).

Reading order: `module` is the idea, and `base` wraps single layers in it. `rnn`, `transformer`
and `subgraph` compose many layers with the help of `building`. `activations` and `transformations`
hold patterns that have nothing to train, and so are plain functions.
"""

from deuteron.modules import subgraph
from deuteron.modules.activations import Gelu, Gelu_approx, Silu
from deuteron.modules.base import (
    ChannelwiseFullyConnectedModule,
    Convolution2dModule,
    Convolution3dModule,
    ConvolutionModule,
    FullyConnectedModule,
)
from deuteron.modules.module import Module
from deuteron.modules.rnn import GRU, ChannelwiseGRU, LSTMCell
from deuteron.modules.transformations import Cumsum, PeriodicPadding2D, PeriodicPadding3D, Permute
from deuteron.modules.transformer import MultiheadAttention

__all__ = [
    "GRU",
    "ChannelwiseFullyConnectedModule",
    "ChannelwiseGRU",
    "Convolution2dModule",
    "Convolution3dModule",
    "ConvolutionModule",
    "Cumsum",
    "FullyConnectedModule",
    "Gelu",
    "Gelu_approx",
    "LSTMCell",
    "Module",
    "MultiheadAttention",
    "PeriodicPadding2D",
    "PeriodicPadding3D",
    "Permute",
    "Silu",
    "subgraph",
]
