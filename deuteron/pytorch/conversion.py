"""Following a module's operations, and building the layers for each."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from deuteron.pytorch.converters import CONVERTERS, RANDOM, SHAPE_ONLY, SIZED
from deuteron.pytorch.operations import (
    Listing,
    Operation,
    found,
    given,
    is_in_place,
    mapped,
    switch,
)
from deuteron.pytorch.sizes import (
    BATCHES,
    SYMBOLS,
    BatchAxis,
    Known,
    MixesSamples,
    Unsupported,
    batch_axes,
    shape_at,
    value_at,
)
from deuteron.pytorch.tensors import Origin, Tensor, from_known, known_dims
from deuteron.pytorch.tracing import PREFIX
from layers import Layer
from layers.graph import after_dependencies
from layers.naming import as_list

_IDLE_KEYWORDS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_DEEPEST = 8  # decompositions within each other
_FAILED = object()


class Conversion:
    """The values of a graph's operations: a `Known`, a `Tensor`, or a list of those.

    An operation on constants runs in PyTorch. Any other goes to a user's converter or to ours, or
    else is replaced by the simpler operations that PyTorch defines it with.
    """

    def __init__(self, users: Mapping[Any, Callable[..., Any]]) -> None:
        self.failures: list[tuple[Operation, str]] = []
        self.named: set[Layer] = set()
        self._users, self._uses = users, Counter(["output"])
        self._values: dict[Operation, Any] = {}
        self._constants: dict[Known, Tensor] = {}

    def result(self, call: Operation) -> Layer | None:
        """Convert all that a result needs. If an operation fails, go on, to find the others too."""
        for needed in self._unconverted([call]):
            try:
                self._values[needed] = self._converted(needed, 0)
            except Unsupported as reason:
                self.failures.append((needed, str(reason)))
                self._values[needed] = _stand_in(needed.fake)
            self.name(found(Tensor, self._values[needed]), needed)
        if self.failures:
            return None
        try:
            tensor = self._tensor(call)
            if tensor.batch is None and isinstance(self._values[call], Known):
                raise Unsupported("a result depends on neither the input nor the weights")
            if tensor.batch and tensor.shape[tensor.batch.axis] > 1 and tensor.batch.axis:
                raise MixesSamples
            layer: Layer = tensor.layer()
        except Unsupported as reason:
            self.failures.append((call, str(reason)))
            return None
        self.name([Tensor.of(layer, ())], call)
        return layer

    def has(self, call: Operation) -> bool:
        """Whether a result has needed this operation."""
        return call in self._values

    def name(self, tensors: Iterable[Tensor], call: Operation) -> None:
        """Name new layers after their module. The last that one of PyTorch's own makes is its."""
        path, kind = call.module
        path = "_".join(f"{path}.".removeprefix(PREFIX).split()).rstrip(".")
        stem = path if path and kind.startswith("torch.nn.") else f"{path}.{call.name}".lstrip(".")
        ends = [x.source for x in tensors if isinstance(x.source, Layer)]
        for layer in after_dependencies(ends, lambda x: [] if x in self.named else x.parents):
            if layer not in self.named:
                self.named.add(layer)
                layer.name = self.unused(
                    stem if layer in ends else f"{stem}.{type(layer).__name__}"
                )

    def unused(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else self.unused(f"{name}:{self._uses[name]}")

    def report(self) -> str:
        lines = dict.fromkeys(
            f"- {getattr(call.target, 'overloadpacket', call.name)}: {reason}\n{_source_line(call)}"
            for call, reason in self.failures
        )
        return (
            f"from_torch cannot convert {len(lines)} operation(s) of this module. Rewrite them, or "
            "see deuteron.pytorch.register_converter.\n" + "\n".join(lines)
        )

    def _unconverted(self, results: list[Operation]) -> list[Operation]:
        needed = after_dependencies(results, lambda x: [] if x in self._values else x.inputs())
        return [call for call in needed if call not in self._values]

    def _converted(self, call: Operation, depth: int) -> Any:
        inputs = [self._values[x] for x in call.inputs()]
        if call.target is given:
            return call.args[0]
        if any(x is _FAILED for x in inputs):
            return _stand_in(call.fake)
        if call.target is operator.getitem:
            if (part := inputs[0][call.args[1]]) is None:
                raise Unsupported(f"only the first result of {call.args[0].name} is supported")
            return part
        if (known := self._folded(call)) is not None:
            return known
        packet = getattr(call.target, "overloadpacket", None)
        if users := self._users.get(call.target) or self._users.get(packet):
            return self._applied(call, _on_layers(users), idle=())
        if call.name in CONVERTERS and getattr(call.target, "namespace", "aten") in (
            "aten",
            "prims",
        ):
            result = self._applied(call, CONVERTERS[call.name], idle=_IDLE_KEYWORDS)
            if result is not NotImplemented:
                return result
        return self._decomposed(call, depth + 1)

    def _folded(self, call: Operation) -> Any:
        """Run an operation whose result is a constant, or return None."""
        if call.name in RANDOM or torch.Tag.nondeterministic_seeded in getattr(
            call.target, "tags", ()
        ):
            return None
        if isinstance(call.fake, torch.Tensor) and not math.prod(call.shape):
            return Known(*(_zeros(call.fake, n) for n in BATCHES))
        shape_only = call.args[SHAPE_ONLY[call.name]] if call.name in SHAPE_ONLY else None
        values = {x: self._values[x] for x in call.inputs()}
        if isinstance(shape_only, Operation) and call.inputs().count(shape_only) == 1:
            values[shape_only] = Known(*(_zeros(shape_only.fake, n) for n in BATCHES))
        if call.fake is None or not all(isinstance(x, Known) for x in values.values()):
            return None
        both = mapped(Operation, values.__getitem__, (call.args, call.kwargs))
        if call.target is switch:
            a, b = both[0]
            return a if all(torch.equal(a.at(n), b.at(n)) for n in BATCHES) else None
        results = []
        for n in BATCHES if any(x.one is not x.many for x in found(Known, both)) else BATCHES[:1]:
            args, kwargs = mapped(Known, partial(Known.at, batch_size=n), both)
            results.append(call.run(*args, **kwargs))
        one, many = results[0], results[-1]
        return list(map(Known, one, many)) if isinstance(one, list | tuple) else Known(one, many)

    def _tensor(self, call: Operation) -> Any:
        value = self._values[call]
        if isinstance(value, Known) and isinstance(value.one, torch.Tensor):
            if value not in self._constants:
                self._constants[value] = from_known(value, batch_axes(call.fake))
            return self._constants[value]
        return value

    def _applied(self, call: Operation, converter: Callable[..., Any], idle: Iterable[str]) -> Any:
        def plain(size: Known) -> Any:
            if size.one != size.many and call.name not in SIZED:
                raise MixesSamples
            return size.one

        kwargs = {name: value for name, value in call.kwargs.items() if name not in idle}
        args, kwargs = mapped(Operation, self._tensor, (call.args, kwargs))
        for fake in found(torch.Tensor, call.fake):
            batch_axes(fake)
        ready = replace(call, args=args)
        args, kwargs = mapped(Known, plain, (args, kwargs))
        result = converter(ready, *args, **kwargs)
        if result is NotImplemented:
            return result
        origin, inputs = Origin(call.name, args, kwargs), found(Tensor, (args, kwargs))
        if not isinstance(call.fake, list | tuple):
            return _placed(result, call.fake, inputs, origin)
        pairs = itertools.zip_longest(as_list(result), call.fake)
        return [None if x is None else _placed(x, fake, inputs, Origin("")) for x, fake in pairs]

    def _decomposed(self, call: Operation, depth: int) -> Any:
        """Trace PyTorch's own definition of an operation, and convert that."""
        target = call.target
        if is_in_place(target):
            target = getattr(getattr(torch.ops.aten, call.name, None), target._overloadname, None)
        is_composite = getattr(target, "_can_decompose", bool)()
        define = target.decompose if is_composite else torch._decomp.decomposition_table.get(target)
        inputs = list(dict.fromkeys(call.inputs()))
        fakes = [x.fake for x in inputs]
        unknown = Unsupported("there is no converter for it")
        if define is None or depth > _DEEPEST or not all(torch.is_tensor(x) for x in fakes):
            raise unknown

        def body(*tensors: Any) -> Any:
            known = dict(zip(inputs, tensors, strict=True))
            both = mapped(Operation, known.__getitem__, (call.args, call.kwargs))
            args, kwargs = mapped(Known, lambda size: _symbol(size, tensors), both)
            result = define(*args, **kwargs)
            return tuple(result) if isinstance(result, tuple) else result  # not a named one

        try:
            with (
                fakes[0].fake_mode as mode,
                mode.shape_env.suppress_guards(),  # or it could fix the batch size of the export
                torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            ):
                # Before dispatch, a dropout within is still one that knows of the modes.
                trace = make_fx(body, pre_dispatch=call.mode_flag() is not None)
                graph = trace(*(torch.empty_like(x) for x in fakes))
        except (RuntimeError, AssertionError, TypeError):
            raise unknown from None
        sources = [Operation(given, (self._values[x],), None) for x in inputs]
        outputs = Listing(graph, sources).outputs
        for inner in self._unconverted(found(Operation, outputs)):
            inner.in_evaluation_too = call.in_evaluation_too
            try:
                self._values[inner] = self._converted(inner, depth)
            except Unsupported as reason:
                raise (unknown if reason.args == unknown.args else reason) from None
        values = [self._values[x] for x in found(Operation, outputs)]
        return values if isinstance(call.fake, list | tuple) else values[0]


def _symbol(size: Known, tensors: Iterable[Any]) -> Any:
    """Write a size in terms of the batch's symbol again."""
    if size.one == size.many:
        return size.one
    for n in (n for x in tensors for n in x.shape if isinstance(n, SYMBOLS)):
        if size.many * value_at(n, 1) == size.one * value_at(n, BATCHES[1]):
            return n * size.one // value_at(n, 1)
    raise MixesSamples


def _zeros(fake: Any, batch_size: int) -> Any:
    return torch.zeros((), dtype=fake.dtype).expand(shape_at(fake, batch_size))


def _on_layers(converter: Callable[..., Any]) -> Callable[..., Any]:
    def convert(call: Operation, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = mapped(Tensor, Tensor.layer, (args, kwargs))
        return converter(*args, **kwargs)

    return convert


def _placed(result: Any, fake: Any, inputs: list[Tensor], origin: Origin) -> Tensor:
    """Give a converter's result its shape, and find the batch in it."""
    shape, places = shape_at(fake), batch_axes(fake)
    if fake.is_complex():
        raise Unsupported("layers have no complex numbers; use their real and imaginary parts")
    batched = [(x, x.batch) for x in inputs if x.batch and not x.known]
    if batched and not places:
        raise MixesSamples
    if not isinstance(result, Tensor | Layer):
        raise TypeError(f"the converter of {origin.name} must return a layer, not {result!r}")
    tensor = result if isinstance(result, Tensor) else Tensor.of(result, known_dims(result))
    if tensor.size != math.prod(shape):
        raise ValueError(
            f"the converter of {origin.name} gave a sample the shape {tensor.shape}, where a batch "
            f"of one has {shape}"
        )
    if tensor.batch and tensor not in inputs:
        places = [tensor.batch]
    elif len(places) > 1 and batched:  # the batch shares its axis, in the order that it did before
        extent = shape[places[0].axis]
        outers = {place.outer for x, place in batched if x.shape[place.axis] == extent}
        if len(outers) != 1:
            raise MixesSamples
        places = [BatchAxis(places[0].axis, outers.pop())]
    origin = tensor.origin if tensor.origin.name and tensor.shape == shape else origin
    place = places[0] if places else None
    return replace(tensor.reshaped(shape), batch=place, dtype=fake.dtype, origin=origin)


def _stand_in(fake: Any) -> Any:
    """Make something of the right shape in place of a result, so that the conversion can go on."""
    if isinstance(fake, list | tuple):
        return list(map(_stand_in, fake))
    try:
        shape = shape_at(fake)
        layer = Tensor.constant(0).layer()
        places = [*batch_axes(fake), None]
        return replace(Tensor.of(layer, ()).expanded(shape), batch=places[0], dtype=fake.dtype)
    except (Unsupported, AttributeError):
        return _FAILED


def _source_line(call: Operation) -> str:
    """Show the innermost line of the call that is not PyTorch's own, or else the module."""
    frames = re.findall(r'File "(.*)", line (\d+).*\n\s*(.*)', call.stack)[1:]
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    path, kind = call.module
    module = f"{path.removeprefix(PREFIX) or 'the module'} ({kind.rpartition('.')[2]})"
    return "    {}:{}: {}".format(*own[-1]) if own else f"    in {module}"
