"""From a module's two exports to a model, with its inputs, its weights and its loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export.graph_signature import InputKind

import layers
from deuteron.model import Model
from deuteron.pytorch.conversion import Conversion
from deuteron.pytorch.narrowing import narrow
from deuteron.pytorch.objectives import check_loss, objective
from deuteron.pytorch.operations import Listing, Operation, given, merged
from deuteron.pytorch.parameters import Parameter, StoredTwoWays
from deuteron.pytorch.sizes import BatchAxis, Known
from deuteron.pytorch.tensors import Tensor
from deuteron.pytorch.tracing import PREFIX, by_keyword, example_fields, exported
from layers import Layer
from layers.graph import after_dependencies

_COUNTER = "num_batches_tracked"  # which load_state_dict does not miss


def imported(
    module: Any, example: Any, loss: Any, users: Mapping[Any, Callable[..., Any]]
) -> Model:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, not {module!r}")
    check_loss(loss)
    module = getattr(module, "_orig_mod", module)  # within torch.compile's wrapper
    example = by_keyword(module, example)
    fields, flat = example_fields(example), set[str]()
    programs = exported(module, fields, isinstance(example, Mapping))
    while True:
        try:
            graph = _Graph(module, fields, programs, flat, users)
            break
        except StoredTwoWays as conflict:
            flat.add(conflict.args[0])
    total, metrics = objective(loss, graph.outputs, graph.main, graph.unused)
    model = Model(1, graph.ends(), objective_function=total, metrics=metrics)
    if whole := {k: str(x.dtype)[6:] for k, x in graph.fields.items() if not x.is_floating_point()}:
        model.data_info["field_dtypes"] = whole  # for an export to take the same
    if scalars := [name for name, x in graph.fields.items() if x.ndim == 1]:
        model.data_info["scalar_fields"] = scalars
    model.data_info["outputs"] = ["output"]
    if graph.tied:
        model.data_info["tied"] = graph.tied
    return model


class _Graph:
    """The layers of a module. The parameters named in `flat` are kept as plain vectors."""

    def __init__(
        self, module: Any, fields: dict[str, Any], programs: Any, flat: set[str], users: Any
    ) -> None:
        self._conversion = conversion = Conversion(users)
        self.unused = conversion.unused
        self._parameters: dict[int, Parameter] = {}  # by the id of the tensor
        self._sources: dict[Any, Operation] = {}
        self._state, self.tied = module.state_dict(keep_vars=True), dict[str, str]()
        for name, tensor in self._state.items():
            if torch.is_tensor(tensor) and tensor.numel() and not name.endswith(_COUNTER):
                first = self._parameters.setdefault(
                    id(tensor), Parameter(name, tensor, name in flat)
                )
                self.tied |= {name: first.name} if first.name != name else {}
        self.fields = {name: x for name, x in fields.items() if torch.is_tensor(x)}
        (training, results), (evaluation, others) = map(self._listed, programs)
        join = merged(training, evaluation)
        if not others:
            raise ValueError("the module must return a tensor, or a tuple or dict that holds some")
        main = "output.logits" if "output.logits" in others else next(iter(others))
        if main not in results:  # such as the first of a tuple, in training alone
            results[main] = results.pop(next(iter(results)))
        self.main = results[main]
        ends: dict[str, Any] = {}
        for name in dict.fromkeys([main, *others, *results]):
            call = results.get(name) or others[name]
            ends[name] = conversion.result(join(call, others.get(name, call)))
        unread = (x for x in training.operations if x.updated and not conversion.has(x))
        statistics = [conversion.result(call) for call in unread]  # which must still be kept up
        if conversion.failures:
            raise NotImplementedError(conversion.report())
        self.outputs: list[Layer] = [
            layers.Identity(layer, name="output" if name == main else self.unused(name))
            for name, layer in ends.items()
        ]
        self._ends = [*self.outputs, *filter(None, statistics)]
        self._prune()
        narrow(self._ends, self.unused)

    def _listed(self, program: Any) -> tuple[Listing, dict[str, Operation]]:
        names = iter(self.fields)
        sources = [
            self._input(next(names))
            if spec.kind is InputKind.USER_INPUT
            else self._stored(program, spec.target)
            for spec in program.graph_signature.input_specs
        ]
        listing = Listing(program.graph_module, sources)
        targets = dict(zip(sources, program.graph_signature.input_specs, strict=True))
        for source, change in listing.changed:
            spec = targets[source]
            if spec.kind is not InputKind.USER_INPUT and not spec.target.endswith(_COUNTER):
                reason = f"it changes {spec.target.removeprefix(PREFIX)}, which only batch norm may"
                self._conversion.failures.append((change, reason))
        updated: set[Operation] = set()
        for call in listing.operations:
            for source in updated.intersection(call.inputs()).difference(call.updated):
                name = targets[source].target.removeprefix(PREFIX)
                reason = f"it reads {name} after batch norm's update; read a clone from before it"
                self._conversion.failures.append((call, reason))
            updated.update(x for x in call.updated if x in targets)
        keys = program.call_spec.out_spec.context
        return listing, dict(zip(keys, listing.outputs, strict=True))

    def _input(self, name: str) -> Operation:
        if name not in self._sources:
            example = self.fields[name]
            layer = layers.Input(data_field=name, dims=example.shape[1:] or 1)
            layer.name = self.unused(name)
            self._conversion.named.add(layer)
            tensor = Tensor.of(layer, (1, *example.shape[1:]))
            tensor = replace(tensor, batch=BatchAxis(0), dtype=example.dtype)
            self._sources[name] = Operation(given, (tensor,), None)
        return self._sources[name]

    def _stored(self, program: Any, target: str) -> Operation:
        """Stand for a tensor of the `state_dict` by weights, and for any other by its values."""
        tensor = self._state.get(target.removeprefix(PREFIX))
        if (parameter := self._parameters.get(id(tensor))) is None:
            values = (program.constants[target] if tensor is None else tensor).detach()
            return Operation(given, (Known(values, values),), None)
        value = replace(Tensor.of(parameter, parameter.shape), dtype=tensor.dtype)
        return self._sources.setdefault(parameter, Operation(given, (value,), None))

    def _prune(self) -> None:
        """Drop the layers that a fused layer has replaced, and those that nothing reads."""
        needed = dict.fromkeys(after_dependencies(self._ends))
        for layer in needed:
            layer.children = [child for child in layer.children if child in needed]
        self._used = {weights.name for layer in needed for weights in layer.weights}

    def ends(self) -> list[Layer]:
        """List the outputs, and a frozen layer for each tensor that only the `state_dict` needs."""
        unused = [p for p in self._parameters.values() if p.name not in self._used]
        kept = (
            layers.WeightsLayer(
                dims=p.shape or 1,
                weights=Parameter(p.name, p.tensor).weights(),
                name=self.unused(p.name),
                freeze=True,
            )
            for p in unused
        )
        return [*self._ends, *kept]
