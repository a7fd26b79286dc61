"""The stateless entry-wise operator (LBANN's `ElementwiseOperator`)."""

from __future__ import annotations

import copy
import enum
import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Self

from distmat import STAR, DistMatrix, DistTensor, entrywise_map
from distmat.transfer.redistribution import require_one_grid
from dnnlib import region, using
from dnnlib.core.memory import overlap
from dnnlib.core.placeholder import Array
from dnnlib.expression import trace
from operators.common import apply_local, require_same_shapes
from operators.declared.arguments import Declared
from operators.declared.datatype import DeviceAllocation, as_dtype


class BackpropRequirements(enum.IntFlag):
    """What backprop reads, with LBANN's values."""

    NO_REQUIREMENTS = 0
    ERROR_SIGNALS = 1
    PREV_ACTIVATIONS = 2
    ACTIVATIONS = 4
    WEIGHTS = 8


class Operator(Declared):
    """A function of one entry from each input, and its derivative.

    A subclass writes `forward(self, x)` and `backward(self, x, dy)` with `fn`, and declares its
    arguments as annotated class attributes. With several inputs, `backward` takes them all and then
    dy, and returns a gradient for each. Each method is traced and compiled into a single loop, so
    neither may branch on an entry's value. In a layer, `input_type` and `output_type` default to
    the layer's data type.

    >>> import numpy as np, operators
    >>> operators.Scale(constant=3).fp_compute_local([np.arange(2.0)], [y := np.empty(2)])
    >>> y
    array([0., 3.])
    """

    type: ClassVar[str]
    """LBANN's type string. It defaults to the class's name."""

    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]

    backward_from_output: ClassVar[Callable[..., Any] | None] = None
    """The gradient as a function of y and dy, where that spares computing y again."""

    _stored_as: ClassVar[Any] = None
    """A class that declares the fields of this one's message, if they are not its arguments."""

    registry: ClassVar[dict[str, Any]] = {}
    """Every operator class by name, which is how a stored operator is found again."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.type = vars(cls).get("type", cls.__name__)
        # One that is inherited from beyond an overriding method would be of another function.
        methods = {"forward", "backward", "fp_compute", "bp_compute", "backward_from_output"}
        nearest = next(vars(base) for base in cls.__mro__ if methods & vars(base).keys())
        cls.backward_from_output = nearest.get("backward_from_output")
        # A user's class does not displace a built-in one, whose stored forms must keep working.
        known = cls.registry.get(cls.__name__)
        if hasattr(cls, "forward") and (known is None or not known._is_built_in()):
            cls.registry[cls.__name__] = cls

    def __init__(
        self,
        *values: Any,
        input_type: Any = None,
        output_type: Any = None,
        device: Any = None,
        **arguments: Any,
    ) -> None:
        super().__init__(*values, **arguments)
        if device not in (None, *DeviceAllocation) and str(device).lower() not in ("cpu", "gpu"):
            raise ValueError(f"{self.label}: device must be 'cpu' or 'gpu', not {device!r}")
        self.input_type, self.device = input_type, device
        self.output_type = input_type if output_type is None else output_type

    @classmethod
    def _is_built_in(cls) -> bool:
        return cls.__module__.startswith("operators.")

    @property
    def num_inputs(self) -> int:
        forward = self._method("forward")
        return _num_parameters(getattr(forward, "__func__", forward)) - inspect.ismethod(forward)

    @property
    def backprop_requirements(self) -> BackpropRequirements:
        """What backprop reads, found by tracing `backward`.

        A recording sees the same: an input that backprop does not read is not kept for it.
        """
        _, used = trace(self._method("backward"), [None] * self.num_inputs + [0.0])
        reads_inputs = any(operand is None for operand in used)
        needs = BackpropRequirements
        return needs.ERROR_SIGNALS | needs.PREV_ACTIVATIONS if reads_inputs else needs.ERROR_SIGNALS

    def fp_compute(self, inputs: Sequence[DistMatrix], outputs: Sequence[DistMatrix]) -> None:
        """Compute y = f(x₁, …). Nothing is sent if all matrices share a distribution."""
        self._check_counts(inputs, outputs)
        self._apply("forward", inputs, outputs)

    def bp_compute(
        self,
        inputs: Sequence[DistMatrix],
        output_grads: Sequence[DistMatrix],
        input_grads: Sequence[DistMatrix],
        outputs: Sequence[DistMatrix] = (),
    ) -> None:
        """Compute each dxₖ = dy · ∂f/∂xₖ, in one pass. `inputs` may be [] if they are not read.

        Given the forward pass's `outputs`, it reads those instead where that is cheaper.
        """
        uses_y = bool(outputs) and self.backward_from_output is not None
        operands = self._for_backprop(outputs if uses_y else inputs, output_grads, input_grads)
        self._apply("backward_from_output" if uses_y else "backward", operands, input_grads)

    def fp_compute_local(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._check_counts(inputs, outputs)
        self._apply_local("forward", inputs, outputs)

    def bp_compute_local(
        self, inputs: Sequence[Array], output_grads: Sequence[Array], input_grads: Sequence[Array]
    ) -> None:
        operands = self._for_backprop(inputs, output_grads, input_grads)
        self._apply_local("backward", operands, input_grads)

    def clone(self) -> Self:
        return copy.copy(self)

    def description(self) -> str:
        """The type string and the arguments, as LBANN prints them."""
        kinds = {"Input": self.input_type, "Output": self.output_type}
        types = {f"{side} data type": as_dtype(kind) for side, kind in kinds.items() if kind}
        return self._described(self.type, types)

    def to_proto(self) -> Any:
        """A `lbann_data.Operator` message, with the arguments packed in its `Any`."""
        from operators import proto

        return proto.to_proto(self)

    @staticmethod
    def from_proto(message: Any) -> Operator:
        """Rebuild the operator from a message, or from the bytes that `serialize` gave."""
        from operators import proto

        return proto.from_proto(message)

    def serialize(self) -> bytes:
        data: bytes = self.to_proto().SerializeToString()
        return data

    def _stored_fields(self) -> dict[str, Any]:
        return self.argument_values()

    @classmethod
    def _from_stored(cls, **fields: Any) -> Self:
        return cls(**fields)

    def _apply(
        self, method: str, operands: Sequence[DistMatrix], outputs: Sequence[DistMatrix]
    ) -> None:
        matrices, count = [*operands, *outputs], len(operands)
        are_tensors = all(isinstance(m, DistTensor) for m in matrices)
        if not are_tensors:
            require_one_grid(f"{self.label} (use *_local for arrays)", *matrices)
        require_same_shapes(self.label, matrices)
        if not are_tensors and all(
            m.lies_like(outputs[0]) and m.partial is STAR and not m.locked for m in matrices
        ):
            local = [m.local for m in matrices]
            if not any(overlap(x, y) and x is not y for x in local[:count] for y in local[count:]):
                with using(outputs[0].backend):
                    self._apply_local(method, local[:count], local[count:])
                return
        with region(self.type):
            entrywise_map(self._method(method), *operands, out=outputs)

    def _apply_local(self, method: str, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        # A user's method may read anything, so it is traced on every direct call.
        key: Any = (type(self), method, repr(vars(self))) if self._is_built_in() else None
        apply_local(self.type, self._method(method), operands, outputs, key)

    def _for_backprop(
        self, inputs: Sequence[Any], output_grads: Sequence[Any], input_grads: Sequence[Any]
    ) -> list[Any]:
        self._check_counts(input_grads, output_grads)
        absent = all(x is None for x in inputs)
        # LBANN passes empty matrices for the inputs that it has freed.
        if absent or (output_grads[0].size and all(getattr(x, "size", 1) == 0 for x in inputs)):
            if BackpropRequirements.PREV_ACTIVATIONS in self.backprop_requirements:
                raise ValueError(f"the backprop of {self.label} reads its inputs; pass them")
            inputs = [*output_grads] * len(input_grads)
        self._check_counts(inputs, output_grads)
        if len(set(map(id, input_grads))) < len(input_grads):
            raise ValueError(f"two gradients of {self.label} overlap; give each its own matrix")
        return [*inputs, *output_grads]

    def _check_counts(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        are_lists = isinstance(inputs, list | tuple) and isinstance(outputs, list | tuple)
        if not are_lists or (len(inputs), len(outputs)) != (self.num_inputs, 1):
            raise ValueError(
                f"{self.label} has {self.num_inputs} input(s) and 1 output; pass a list of that "
                "many matrices for each"
            )

    def _method(self, name: str) -> Any:
        if not hasattr(self, name):
            raise NotImplementedError(f"{self.label} must define {name}, as Operator's docs show")
        return getattr(self, name)

    def _accepted_names(self) -> list[str]:
        return [*self.arguments, "input_type", "output_type", "device"]


@lru_cache(maxsize=1024)
def _num_parameters(function: Callable[..., Any]) -> int:
    return len(inspect.signature(function).parameters)


class Stepwise(Operator):
    """An operator that is constant between its jumps, so that its gradient is 0."""

    def backward(self, *entries: Any) -> Any:
        return (0.0,) * self.num_inputs
