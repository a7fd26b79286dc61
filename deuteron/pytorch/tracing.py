"""Exporting a module for any batch size, once as it trains and once as it evaluates."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind

from deuteron.pytorch import blind_spots
from deuteron.pytorch.sizes import MANY

PREFIX = "module."
"""What the export puts before the names of the module's parts."""


def by_keyword(module: Any, example: Any) -> Any:
    """Name the parts of a tuple after `forward`'s parameters. One alone is the example itself."""
    if not isinstance(example, tuple | list) or not example:
        return example
    if len(example) == 1:
        return example[0]
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    if len(example) > len(names):
        raise TypeError(
            f"the example has {len(example)} parts, but forward names only {names}; leave out "
            "the labels, and pass further inputs in a dict by keyword"
        )
    return dict(zip(names, example, strict=False))


def example_fields(example: Any) -> dict[str, Any]:
    """Return each field's tensor with `MANY` samples. Other keywords are fixed options."""
    fields = dict(example) if isinstance(example, Mapping) else {"samples": example}
    fields = {k: torch.tensor(x) if isinstance(x, np.ndarray) else x for k, x in fields.items()}
    tensors = {name: x for name, x in fields.items() if isinstance(x, torch.Tensor)}
    if not tensors:
        raise TypeError(
            "the example must be a tensor with a batch axis, or a tuple or dict of such tensors "
            f"for forward's arguments, not a {type(example).__name__} without any"
        )
    for name in fields.keys() - tensors.keys():
        if any(_named_tensors(fields[name], name)):
            raise TypeError(
                f"the example's {name} holds tensors, which would become constants; wrap the "
                "module in one that takes each as an argument"
            )
    counts = {name: len(x) if x.ndim and x.numel() else 0 for name, x in tensors.items()}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        shapes = ", ".join(f"{name} has {tuple(x.shape)}" for name, x in tensors.items())
        raise ValueError(
            f"each tensor of the example needs the same batch axis first, but {shapes}; let the "
            "module keep what all samples share, such as a causal mask, as a buffer"
        )
    return fields | {k: x.detach()[:1].repeat_interleave(MANY, 0) for k, x in tensors.items()}


class _Caller(torch.nn.Module):  # type: ignore[misc]
    """A module that calls the user's, and returns the tensors of its result as a flat list."""

    def __init__(self, module: Any, fields: dict[str, Any], by_keyword: bool) -> None:
        super().__init__()
        self.module, self._by_keyword = module, by_keyword
        self._options = {k: x for k, x in fields.items() if not isinstance(x, torch.Tensor)}
        self.watch = blind_spots.Watch()

    def forward(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return self.watch.call(self.module, partial(self._results, tensors))

    def _results(self, tensors: dict[str, Any]) -> dict[str, Any]:
        if self._by_keyword:
            return dict(_named_tensors(self.module(**tensors, **self._options), "output"))
        return dict(_named_tensors(self.module(tensors["samples"]), "output"))


def _named_tensors(result: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(result, torch.Tensor):
        yield name, result
    elif isinstance(result, Mapping | list | tuple):
        keys = result if isinstance(result, Mapping) else getattr(result, "_fields", None)
        values = result.values() if isinstance(result, Mapping) else result
        for key, value in zip(keys or range(len(result)), values, strict=True):
            yield from _named_tensors(value, f"{name}.{key}")


def exported(module: Any, fields: dict[str, Any], by_keyword: bool) -> tuple[Any, Any]:
    """Export both modes. Parts that are in `eval()` within a training module stay so."""
    caller, modes = _Caller(module, fields, by_keyword), {m: m.training for m in module.modules()}
    try:
        with blind_spots.without_shortcuts(), blind_spots.warning_of_other_randomness():
            if not module.training:
                module.train()
            training, sums = _export(caller, fields), _sums(module)
            module.eval()
            if _sums(module) != sums:
                raise ValueError(
                    "the module changes its weights in eval(), as when it merges an adapter; "
                    "switch that off"
                )
            return training, _export(caller, fields)
    finally:
        module.train(modes[module])
        for part, mode in modes.items():
            part.training = mode


def _sums(module: Any) -> list[str]:
    return [repr(p.detach().sum().item()) for p in module.parameters()]  # so that NaN equals NaN


def _export(caller: Any, fields: dict[str, Any]) -> Any:
    tensors = {name: x for name, x in fields.items() if isinstance(x, torch.Tensor)}
    caller.watch = watch = blind_spots.Watch()
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")  # PyTorch warns of its own recurrent layers
        for watch.follows_len in (False, True):
            if _takes_any_batch(program := _traced(caller, tensors)):
                watch.check(caller, program, tensors)
                return program
    raise ValueError(
        "the module works for some batch sizes only, or the example has no batch axis first; "
        "take the batch size from x.shape[0] or -1, and never branch or loop on it"
    )


def _traced(caller: Any, tensors: dict[str, Any]) -> Any:
    shapes = {name: {0: torch.export.Dim.AUTO} for name in tensors}
    try:
        return torch.export.export(caller, (tensors,), dynamic_shapes=(shapes,))
    except blind_spots.LeftOut:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ValueError(
            f"torch.export cannot trace the module: {cause}. Check that the example has a "
            "batch axis first, and that the module runs on it and never branches on values"
        ) from error


def _takes_any_batch(program: Any) -> bool:
    inputs = zip(program.graph_signature.input_specs, program.graph.nodes, strict=False)
    counts = [n.meta["val"].shape[0] for spec, n in inputs if spec.kind is InputKind.USER_INPUT]
    symbols = (count.node.expr if isinstance(count, torch.SymInt) else count for count in counts)
    ranges = map(program.range_constraints.get, symbols)
    return all(r is not None and r.lower <= 2 and r.upper >= 2**15 for r in ranges)
