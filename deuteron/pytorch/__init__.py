"""PyTorch modules as ordinary models. PyTorch is loaded only when one is imported.

Reading order: `tracing` exports a module, minding the export's `blind_spots`, and `operations`
lists what it does in either mode. `conversion` follows that list, with a `tensors.Tensor` of layers
in place of each of PyTorch's tensors, and hands each operation to one of the `converters`.
`parameters` become weights, and `assembly` makes the model, with one of the `objectives`.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar

from deuteron.model import Model

__all__ = ["from_torch", "register_converter"]

Function = TypeVar("Function", bound=Callable[..., Any])

_users_converters: dict[Any, Callable[..., Any]] = {}


def from_torch(module: Any, example: Any, loss: str | Callable[..., Any] | None = None) -> Model:
    """Make a model of our layers that computes what a `torch.nn.Module` does, for any batch size.

    `example` is a tensor with a batch axis first, which becomes the field "samples", or a tuple or
    dict of such tensors, which become fields with the names of `forward`'s parameters. The result
    is the layer "output". `loss` is "cross_entropy" against the field "labels", "mse" against
    "responses", or a function from the results' layers to the objective.

    The weights are copies, under the names of the module's `state_dict`. The model behaves like
    `module.train()` in training, and like `module.eval()` otherwise. The module is not changed.
    """
    if importlib.util.find_spec("torch") is None:
        raise ImportError('from_torch needs PyTorch; install the extra with pip install ".[torch]"')
    from deuteron.pytorch.assembly import imported

    return imported(module, example, loss, _users_converters)


def register_converter(operation: Any) -> Callable[[Function], Function]:
    """Decorate a function that builds the layers for an operation, such as `torch.ops.aten.hypot`.

    It gets the operation's arguments in the order of its schema, with a layer of one sample in
    place of each tensor. It returns a layer, or one for each result.
    """
    if not type(operation).__module__.startswith("torch._ops"):
        raise TypeError(
            f"a converter is for an operation such as torch.ops.aten.hypot, not for {operation!r}; "
            "the error of from_torch names those that a module needs"
        )

    def register(function: Function) -> Function:
        _users_converters[operation] = function
        return function

    return register
