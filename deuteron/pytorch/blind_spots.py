"""What `torch.export` stumbles over, or leaves out without a word, and what we do about each."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import CheckpointFunction

from layers.graph import after_dependencies

_RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


class LeftOut(ValueError):
    """The module does something that its export would not."""


class _Traceable(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A context in which calls that an export would miss are rewritten, or else refused."""

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if call == torch.Tensor.data.__get__:
            return args[0].detach()
        if call == torch.Tensor.data.__set__:
            raise LeftOut("the module assigns to a tensor's .data; compute a new tensor instead")
        if call is torch.Tensor.register_hook:
            raise LeftOut("hooks on gradients cannot be imported; remove the call of register_hook")
        if call in (torch.take_along_dim, torch.Tensor.take_along_dim):
            return _take_along(*args, **kwargs)
        if call in _RECURRENT and isinstance(args[3], bool) and args[5]:  # not packed, and drops
            return _layer_by_layer(call, *args)
        if torch.is_tensor(kwargs.get("out")):
            return kwargs.pop("out").copy_(call(*args, **kwargs))
        return call(*args, **kwargs)


def _length(x: Any, builtin: Any = len) -> Any:
    """Do as `len`, which itself would turn the batch's symbol into a number."""
    return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else builtin(x)


def _take_along(input: Any, indices: Any, dim: int | None = None) -> Any:
    """Do as `take_along_dim`, which itself would fix the batch size."""
    if dim is None:
        return input.flatten()[indices.flatten()]
    shape = list(torch.broadcast_shapes(*(x.narrow(dim, 0, 1).shape for x in (input, indices))))
    shape[dim] = -1
    return input.expand(shape).gather(dim, indices.expand(shape) % input.shape[dim])


def _layer_by_layer(call: Any, x: Any, start: Any, weights: Any, *rest: Any) -> tuple[Any, ...]:
    """Run stacked recurrent layers. PyTorch's unrolling of them forgets the dropout in between."""
    has_biases, count, p, train, *layout = rest
    each, ends = len(weights) // count, []
    for k in range(count):
        x = torch.dropout(x, p, train) if k else x
        state = tree_map(lambda h, k=k: h.chunk(count)[k], start)
        own = weights[k * each : (k + 1) * each]
        x, *end = call(x, state, own, has_biases, 1, 0.0, train, *layout)
        ends.append(end)
    return x, *map(torch.cat, zip(*ends, strict=True))


@contextlib.contextmanager
def without_shortcuts() -> Iterator[None]:
    """Switch off what changes no result, but reads values or sizes, or hides gradients."""
    with (
        torch.backends.opt_einsum.flags(enabled=False),  # whose plan is for one batch size
        patch.object(torch.distributions.Distribution, "_validate_args", False),
        patch.object(CheckpointFunction, "apply", lambda run, keeps_rng, *args: run(*args)),
        patch(
            "torch.nn.modules.transformer._detect_is_causal_mask",
            lambda mask, is_causal=None, size=None: bool(is_causal),
        ),
    ):
        yield


@contextlib.contextmanager
def warning_of_other_randomness() -> Iterator[None]:
    def states() -> Any:
        numpys: Any = np.random.get_state()
        return random.getstate(), numpys[1].tobytes(), numpys[2:]

    before = states()
    yield
    if states() != before:
        warnings.warn(
            "the module draws from Python's or NumPy's random numbers, and the imported model "
            "repeats one draw for ever; use torch.rand with a batch axis, and torch.where",
            stacklevel=1,
        )


class Watch:
    """What the module did in its export, beyond what the export holds."""

    def __init__(self) -> None:
        self.follows_len = False  # which slows the export
        self._assigned: set[str] = set()  # attributes
        self._functions: set[str] = set()  # with a backward of their own

    def call(self, module: Any, forward: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        before = _attributes(module)
        length = _length if self.follows_len else len
        with _Traceable(), patch("builtins.len", length):
            results = forward()
        self._assigned |= {k for k, x in _attributes(module).items() if x is not before.get(k)}
        self._functions |= _own_backwards(results.values())
        return results

    def check(self, caller: Any, program: Any, tensors: dict[str, Any]) -> None:
        """Run the module itself, if the export may differ from it."""
        assigned, functions = set(self._assigned), set(self._functions)
        if assigned:
            _check_stateless(caller, tensors, assigned)
        if functions and caller.module.training:
            _check_gradients(caller, program, tensors, functions)


def _attributes(module: Any) -> dict[str, Any]:
    """Return what the module and its parts hold, by name."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in (vars(part) | part._buffers).items()
    }


def _check_stateless(caller: Any, tensors: dict[str, Any], assigned: set[str]) -> None:
    """Refuse a module that assigns these attributes, if a later call or a checkpoint shows them."""
    if not (kept := assigned & caller.module.state_dict().keys()):
        with _restoring(caller), torch.no_grad():
            first, second = (_flat(_called(caller, tensors)) for _ in range(2))
        if first.shape == second.shape and first.allclose(second, equal_nan=True):
            return
    raise LeftOut(
        f"the module keeps state from call to call, in {' or '.join(sorted(kept or assigned))}; "
        "take it as an input and return it, or make it a constant"
    )


def _own_backwards(results: Any) -> set[str]:
    """Name the `autograd.Function`s that these tensors came through. An export has only forward."""

    def earlier(node: Any) -> list[Any]:
        return [x for x, _ in node.next_functions if x]

    nodes = after_dependencies([y.grad_fn for y in results if y.grad_fn], earlier)
    return {x._forward_cls.__name__ for x in nodes if hasattr(x, "_forward_cls")}


def _check_gradients(caller: Any, program: Any, tensors: dict[str, Any], names: set[str]) -> None:
    """Refuse these functions, unless the export has the module's gradients on the example."""
    trained = [p for p in caller.parameters() if p.requires_grad]
    if not trained:
        return
    own, traced = (_gradients(module, tensors, trained) for module in (caller, program.module()))
    if (own - traced).norm() > 1e-3 * own.norm():
        raise LeftOut(
            f"the backward of {' or '.join(sorted(names))} is not the derivative of its forward, "
            "and cannot be imported. Write it with detach: (y - s * x).detach() + s * x has the "
            "value y and the slope s"
        )


def _gradients(module: Any, tensors: dict[str, Any], trained: list[Any]) -> Any:
    with _restoring(module):
        y = _flat(_called(module, tensors))
    total = y @ torch.arange(len(y), device=y.device).sin().double() + 0 * trained[0].sum()
    return _flat(torch.autograd.grad(total, trained, materialize_grads=True))


def _called(module: Any, tensors: dict[str, Any]) -> Any:
    """Call the module, and put back all generators, so that the next call draws the same."""
    with torch.random.fork_rng(), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        return module({name: x.clone() for name, x in tensors.items()}).values()


def _flat(tensors: Any) -> Any:
    return torch.cat([x.flatten().double() for x in tensors])


@contextlib.contextmanager
def _restoring(module: Any) -> Iterator[None]:
    """Let the module run on copies of its buffers, and undo what it assigns."""
    with contextlib.ExitStack() as stack:
        for part in module.modules():
            copies = {name: x.clone() for name, x in part._buffers.items() if x is not None}
            stack.enter_context(patch.dict(part._buffers, copies))
            stack.enter_context(patch.dict(vars(part)))
        yield
