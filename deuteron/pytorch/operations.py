"""An exported graph as a list of pure operations, and two modes' lists merged into one graph."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.fx.node import map_aggregate, map_arg

from deuteron.pytorch import sizes
from deuteron.pytorch.sizes import BATCHES, MANY, SYMBOLS, Known, shape_at, value_at
from layers.dims import Dims

_MODE_FLAGS = "train", "training", "dropout_p"


@dataclass(eq=False)
class Operation:
    """A call whose `args` follow its schema, and hold other operations in place of tensors."""

    target: Any
    args: tuple[Any, ...]
    fake: Any  # the export's stand-in for the result
    kwargs: dict[str, Any] = field(default_factory=dict)
    stack: str = ""  # the traceback of the call
    module: tuple[str, str] = ("", "")  # the path and the class of the module that made it
    in_evaluation_too: bool = False  # whether its flag for training is set in both modes

    @property
    def name(self) -> str:
        """The name without namespace or overload, and without the mark of working in place."""
        name: str = getattr(self.target, "overloadpacket", self.target).__name__
        return name.removeprefix("__i").strip("_") if is_in_place(self.target) else name.strip("_")

    @property
    def shape(self) -> Dims:
        """That of the first result, for a batch of one."""
        return shape_at(self.fake[0] if isinstance(self.fake, list | tuple) else self.fake)

    @property
    def updated(self) -> list[Operation]:
        """The running statistics that it changes, if it is a batch norm. No schema tells that."""
        is_training = self.name in ("batch_norm", "native_batch_norm") and self.args[5]
        return found(Operation, self.args[3:5]) if is_training else []

    def inputs(self) -> list[Operation]:
        return found(Operation, (self.args, self.kwargs))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Call PyTorch, without changing any argument."""
        first = [x.clone() for x in args[:1]] if is_in_place(self.target) else args[:1]
        return self.target(*first, *args[1:], **kwargs)

    def mode_flag(self) -> int | None:
        names = [a.name for a in getattr(getattr(self.target, "_schema", None), "arguments", ())]
        return next((k for k, name in enumerate(names) if name in _MODE_FLAGS), None)


def found(kind: Any, tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(tree, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def mapped(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    return map_aggregate(tree, lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf)


def is_in_place(target: Any) -> bool:
    arguments = getattr(getattr(target, "_schema", None), "arguments", ())
    return bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)


def given(value: Any) -> Any:
    """Stand for an input, a parameter or a constant."""
    return value


def switch(training: Any, evaluation: Any) -> Any:
    """Stand for a value that depends on the mode."""
    return training


def viewed(whole: Any, of_whole: Any, of_view: Any) -> Any:
    """Take a view anew, by the sizes, strides and offsets that it and its base have in memory."""
    return _in_memory(whole, of_whole).as_strided(*of_view)


def written(whole: Any, part: Any, of_whole: Any, of_view: Any) -> Any:
    """Return what a tensor holds after `part` is written to a view of it."""
    (memory := _in_memory(whole, of_whole)).as_strided(*of_view).copy_(part)
    return memory.as_strided(*of_whole)


def _in_memory(whole: Any, geometry: Any) -> Any:
    shape, strides, offset = geometry
    memory = whole.new_zeros(offset + 1 + sum(map(operator.mul, shape, strides)))
    memory.as_strided(*geometry).copy_(whole)
    return memory


class Listing:
    """The operations of a graph, with its blocks inlined, and with no change in place.

    Tensors that share memory are views of the first of them, their base. A change gives the base a
    new value, and a view that is read afterwards is taken anew. PyTorch can do that itself, but it
    then forgets what ran under `no_grad`.
    """

    def __init__(self, graph: Any, inputs: Sequence[Any]) -> None:
        self.operations: list[Operation] = []
        self._bases: dict[int, tuple[Operation, Operation]] = {}  # as first made, and as it is now
        self._seen: dict[Operation, Operation] = {}  # its base's value, when each was made
        self.outputs = mapped(Operation, self._current, self._inline(graph, inputs, True))
        self.changed = [(a, b) for a, b in self._bases.values() if a.target is given and a is not b]

    def _inline(self, graph: Any, inputs: Sequence[Any], has_gradient: bool) -> Any:
        values, unread = dict[Any, Any](), iter(inputs)
        for node in graph.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            fake, name = node.meta.get("val"), getattr(node.target, "__name__", "")
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                values[node] = value = next(unread)
                if isinstance(value, Operation) and value not in self._seen:
                    self._note(value, fake)
            elif node.op == "get_attr":
                value = getattr(graph, node.target)
                is_tensor = isinstance(value, torch.Tensor)
                values[node] = (
                    Operation(given, (Known(value, value),), value) if is_tensor else value
                )
            elif name == "wrap_with_set_grad_enabled":
                values[node] = self._inline(args[1], args[2:], args[0])
            elif name == "wrap_with_autocast":
                values[node] = self._inline(args[4], args[5:], has_gradient)
            elif node.target is operator.getitem and not isinstance(args[0], Operation):
                values[node] = args[0][args[1]]
            elif isinstance(fake, SYMBOLS) and not sizes.depends_on_data(fake):
                values[node] = Known(*(value_at(fake, n) for n in BATCHES))
            else:
                module = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
                args, kwargs = _by_schema(node.target, args, kwargs)
                call = Operation(node.target, args, fake, kwargs, node.stack_trace or "", module)
                values[node] = self._add(call, has_gradient)
        raise AssertionError("a graph ends with its output")

    def _add(self, call: Operation, has_gradient: bool) -> Operation:
        call.args, call.kwargs = mapped(Operation, self._current, (call.args, call.kwargs))
        self.operations.append(call)
        if (
            not has_gradient
            and isinstance(call.fake, torch.Tensor)
            and not is_in_place(call.target)
        ):
            call = self._derived(call, torch.ops.aten.detach.default, call)
        if is_in_place(call.target) and torch.Tag.inplace_view not in call.target.tags:
            # A tensor that is a plain attribute gets new memory at its first change.
            first, now = self._bases.get(memory := _memory(call.fake), call.args[:1] * 2)
            geometries = _geometry(first.fake), _geometry(call.fake)
            if geometries[0].many != geometries[1].many:
                now = self._derived(replace(call, fake=first.fake), written, now, call, *geometries)
            else:
                now = call
            self._bases[memory] = first, now
            self._note(now, now.fake)
        self._note(call, call.fake)
        return call

    def _note(self, call: Operation, fake: Any) -> None:
        if isinstance(fake, torch.Tensor):
            call.fake = fake
            self._seen[call] = self._bases.setdefault(_memory(fake), (call, call))[1]

    def _current(self, call: Operation) -> Operation:
        """Return the operation that gives what this one's tensor holds by now."""
        if call not in self._seen:
            return call
        first, now = self._bases[_memory(call.fake)]
        if self._seen[call] is now:
            return call
        geometries = _geometry(first.fake), _geometry(call.fake)
        if geometries[0].many == geometries[1].many:
            return now
        self._note(view := self._derived(call, viewed, now, *geometries), view.fake)
        return view

    def _derived(self, like: Operation, target: Any, *args: Any) -> Operation:
        self.operations.append(call := replace(like, target=target, args=args, kwargs={}))
        return call


def _memory(fake: Any) -> int:
    return int(fake.untyped_storage()._cdata)


def _geometry(fake: Any) -> Known:
    geometry = list(fake.shape), list(fake.stride()), fake.storage_offset()
    return Known(*(mapped(SYMBOLS, partial(value_at, batch_size=n), geometry) for n in BATCHES))


def _by_schema(target: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Give all arguments by position, with their defaults, unless they are keyword-only."""
    rest = getattr(getattr(target, "_schema", None), "arguments", ())[len(args) :]
    kwargs = dict(kwargs)
    later = [kwargs.pop(a.name, a.default_value) for a in rest if not a.kwarg_only]
    return (*args, *later), kwargs


def merged(training: Listing, evaluation: Listing) -> Callable[[Operation, Operation], Operation]:
    """Join the calls that both modes make, and return a function that joins two of their results.

    Where a joint call reads different values in the two modes, it reads a `switch` between them.
    So the result is right however the calls are paired, and pairing more only saves work.
    """
    ours, theirs = ([_key(call) for call in side.operations] for side in (training, evaluation))
    twins: dict[Operation, Operation] = {
        evaluation.operations[j + k]: training.operations[i + k]
        for i, j, count in difflib.SequenceMatcher(
            None, ours, theirs, autojunk=False
        ).get_matching_blocks()
        for k in range(count)
    }
    switches: dict[tuple[Operation, Operation], Operation] = {}

    def join(a: Operation, b: Operation) -> Operation:
        if a is (b := twins.get(b, b)):
            return a
        return switches.setdefault((a, b), replace(a, target=switch, args=(a, b), kwargs={}))

    def can_join(twin: Operation, call: Operation) -> bool:
        if call.target is operator.getitem:  # a switch holds one tensor
            return twins.get(call.args[0]) is twin.args[0]
        return (flag := call.mode_flag()) is None or call.args[flag] in (0, twin.args[flag])

    for call in evaluation.operations:
        flag, twin = call.mode_flag(), twins.get(call)
        call.in_evaluation_too = flag is not None and bool(call.args[flag])
        if twin is None or not can_join(twin, call):
            twins.pop(call, None)
            both = mapped(Operation, lambda x: twins.get(x, x), (call.args, call.kwargs))
            call.args, call.kwargs = both
        else:
            joined = iter(list(map(join, twin.inputs(), call.inputs())))
            both = mapped(Operation, partial(next, joined), (twin.args, twin.kwargs))
            (twin.args, twin.kwargs), twin.in_evaluation_too = both, call.in_evaluation_too
    return join


def _key(call: Operation) -> tuple[Any, ...]:
    def described(x: Any) -> Any:
        if isinstance(x, Known):
            return x.one, x.many
        fakes = found(torch.Tensor, x.fake)
        return [
            (None if any(map(sizes.depends_on_data, f.shape)) else shape_at(f, MANY)) for f in fakes
        ]

    flag = call.mode_flag()
    args = [x for k, x in enumerate(call.args) if k != flag], call.kwargs
    return call.target, call.stack, call.module, repr(mapped(Operation | Known, described, args))
