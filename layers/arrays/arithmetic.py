"""Layers as arrays: Python's operators and NumPy's methods, each of which makes ordinary layers."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from layers.arrays import shapes
from layers.arrays.names import METHODS, ArgumentAndMethod, Derived, shared_name
from layers.dims import Dims, checked_axis, index_text
from layers.naming import as_list
from operators.declared.arguments import Declared, Unbound

Layer: TypeAlias = Any  # the class itself builds on this module
Axes: TypeAlias = int | Iterable[int] | None
Operand: TypeAlias = "Arithmetic | ArrayLike"

_INHERITED = "data_layout", "parallel_strategy", "datatype", "recompute"

# For each operator of two layers, those that take a number on its right and on its left.
_WITH_NUMBER = {
    "Add": ("AddConstant", "AddConstant"),
    "Subtract": ("SubtractConstant", "ConstantSubtract"),
    "Multiply": ("Scale", "Scale"),
    "Divide": ("DivideConstant", None),
    "Pow": ("PowConstant", None),
    "Max": ("MaxConstant", "MaxConstant"),
    "Min": ("MinConstant", "MinConstant"),
    "Equal": ("EqualConstant", "EqualConstant"),
    "NotEqual": ("NotEqualConstant", "NotEqualConstant"),
    "Less": ("LessConstant", "GreaterConstant"),
    "LessEqual": ("LessEqualConstant", "GreaterEqualConstant"),
    "Greater": ("GreaterConstant", "LessConstant"),
    "GreaterEqual": ("GreaterEqualConstant", "LessEqualConstant"),
}


def _operator(kind: str, reflected: bool = False) -> Callable[[Any, Operand], Layer]:
    def apply(self: Arithmetic, other: Operand) -> Layer:
        return combined(kind, other, self) if reflected else combined(kind, self, other)

    return apply


def _comparison(kind: str) -> Callable[[Any, Operand], Layer]:
    def compare(self: Arithmetic, other: Operand) -> Layer:
        _common_dims([self, _checked(other)])
        return _pending(partial(combined, kind, self, other), None)

    return compare


class Arithmetic(Declared, Unbound):
    """What lets a layer stand for the array of one sample, as in `(x - x.mean()) @ w[:, :4]`.

    Axes and shapes are those of one sample, and broadcast as in NumPy. A scalar has the shape (1,),
    and a truth value is 1 or 0. A new layer takes its operands' layout. Where their dims are known,
    a mistake raises at once; otherwise it does at setup.

    >>> import deuteron as lbann
    >>> x = lbann.Input(data_field="samples", dims=(2, 3))
    >>> y = (x - x.mean(axis=-1, keepdims=True))[:, ::2]
    >>> y.shape, lbann.evaluate(y, [[[1, 2, 6], [0, 0, 3]]]).tolist()
    ((2, 2), [[[-2.0, 3.0], [-1.0, 2.0]]])
    """

    built_in: ClassVar[dict[str, Any]] = {}
    """The classes that it makes, by name. They import this module, so they enter themselves."""

    __array_ufunc__ = None  # which has `array * layer` call `__rmul__`
    __iter__: ClassVar[None] = None  # or indexing would serve, and never end if dims are unknown

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.partition(".")[0] == "layers":
            cls.built_in.setdefault(cls.__name__, cls)
        cls.share_names_with_methods()

    @classmethod
    def share_names_with_methods(cls) -> None:
        for name in cls.arguments.keys() & METHODS.keys():
            if not cls.arguments[name].required:
                setattr(cls, name, ArgumentAndMethod(name, cls.arguments[name].default))

    @Derived
    def shape(self) -> Dims:
        """The dims of one sample of the output. They are known once those of the Inputs are."""
        if isinstance(dims := shapes.dims_of(_checked(self), afresh=True), str):
            raise ValueError(f"the shape of the {self.label} is not known yet: {dims}")
        return dims

    @Derived
    def ndim(self) -> int:
        return len(Arithmetic.shape.compute(self))

    @Derived
    def T(self) -> Any:
        return Arithmetic.transpose(self)

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Subtract"), _operator("Subtract", True)
    __mul__, __rmul__ = _operator("Multiply"), _operator("Multiply", True)
    __truediv__, __rtruediv__ = _operator("Divide"), _operator("Divide", True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", True)
    __and__, __rand__ = _operator("LogicalAnd"), _operator("LogicalAnd", True)
    __or__, __ror__ = _operator("LogicalOr"), _operator("LogicalOr", True)
    __xor__, __rxor__ = _operator("LogicalXor"), _operator("LogicalXor", True)
    __lt__, __le__ = _comparison("Less"), _comparison("LessEqual")
    __gt__, __ge__ = _comparison("Greater"), _comparison("GreaterEqual")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        """Compare entry by entry. In an `if`, the result tells whether they are the same layer."""
        return _equality("Equal", self, other, self is other)

    def __ne__(self, other: object) -> Any:
        return _equality("NotEqual", self, other, self is not other)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Layer:
        if (method := METHODS.get(function.__name__)) is None or args[0] is not self:
            raise TypeError(
                f"numpy.{function.__name__} does not take layers; use a layer, such as "
                "Concatenation, Select or Clamp"
            )
        return method(*args, **kwargs)

    def __pos__(self) -> Layer:
        return self

    def __neg__(self) -> Layer:
        return made("Negative", self)

    def __abs__(self) -> Layer:
        return made("Abs", self)

    def __invert__(self) -> Layer:
        return made("LogicalNot", self)

    def __mod__(self, other: Operand) -> Layer:
        return _remainder(self, other)

    def __rmod__(self, other: Operand) -> Layer:
        return _remainder(other, self)

    def __floordiv__(self, other: Operand) -> Layer:
        return _floored_quotient(self, other)

    def __rfloordiv__(self, other: Operand) -> Layer:
        return _floored_quotient(other, self)

    def __matmul__(self, other: Operand) -> Layer:
        return _product(self, other)

    def __rmatmul__(self, other: Operand) -> Layer:
        return _product(other, self)

    def __getitem__(self, key: Any) -> Layer:
        """Take integers, slices, `None` and `...`, or else one list of indices among slices."""
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, list | np.ndarray) for part in parts) and parts[0] is ...:
            parts = (slice(None),) * (Arithmetic.ndim.compute(self) - len(parts) + 1) + parts[1:]
        lists = [k for k, part in enumerate(parts) if isinstance(part, list | np.ndarray)]
        if len(lists) == 1 and all(isinstance(x, slice | list | np.ndarray) for x in parts):
            rest = [slice(None) if k in lists else part for k, part in enumerate(parts)]
            return _taken(self, rest, lists[0], np.asarray(parts[lists[0]]))
        return made("StridedSlice", self, index=index_text(parts))

    @shared_name
    def reshape(self, *shape: int | Iterable[int]) -> Layer:
        """The same entries with another shape, of which one extent may be -1."""
        if 0 in (dims := _flat(shape) or [1]):
            raise ValueError(f"cannot reshape to {dims}; write -1 for the extent to be inferred")
        return made("Reshape", self, dims=dims)

    @shared_name
    def flatten(self) -> Layer:
        return made("Reshape", self, dims=-1)

    @shared_name
    def transpose(self, *axes: int | Iterable[int]) -> Layer:
        """Reorder the axes as `numpy.transpose` does: name them all, or none to reverse them."""
        order = _flat(axes) or range(Arithmetic.ndim.compute(self))[::-1]
        return made("TensorPermute", self, axes=[k + len(order) * (k < 0) for k in order])

    @shared_name
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Layer:
        return _reduced(self, "sum", axis, keepdims)

    @shared_name
    def mean(self, axis: Axes = None, keepdims: bool = False) -> Layer:
        return _reduced(self, "mean", axis, keepdims)

    @shared_name
    def max(self, axis: Axes = None, keepdims: bool = False) -> Layer:
        return _reduced(self, "max", axis, keepdims)

    @shared_name
    def min(self, axis: Axes = None, keepdims: bool = False) -> Layer:
        return _reduced(self, "min", axis, keepdims)


def made(kind: str, *parents: Any, like: Any = None, **arguments: Any) -> Layer:
    """Make a layer that lies like its latest operand. If it is refused, the graph is as it was."""
    operands = sorted(map(_checked, [*parents, *as_list(like)]), key=lambda x: -x.serial)
    options = {
        name: next((v for x in operands if (v := getattr(x, name)) not in (None, {})), None)
        for name in _INHERITED
    }
    layer: Layer = Arithmetic.built_in[kind](*parents, **options | arguments)
    try:
        _dims(layer)
    except Exception:
        for parent in parents:
            parent.children.pop()
        raise
    return layer


def combined(kind: str, a: Operand, b: Operand) -> Layer:
    """Apply an operator of two inputs to operands that broadcast. One may be a number or array."""
    a, b = _checked(a), _checked(b)
    for x, number, variant in zip((a, b), (b, a), _WITH_NUMBER.get(kind, ()), strict=False):
        if variant and isinstance(number, np.ndarray) and not number.ndim:
            return made(variant, x, constant=float(number))
    return made(kind, *broadcast(a, b))


def broadcast(*operands: Any) -> list[Any]:
    """Make layers of one shape from layers and arrays."""
    dims = _common_dims(operands)
    first = next(x for x in operands if isinstance(x, Arithmetic))
    layers = [x if isinstance(x, Arithmetic) else _constant(x, first) for x in operands]
    for order in (range(1, len(layers)), range(len(layers) - 2, -1, -1)):
        for k in order:  # each takes up its neighbour's dims, on the way there and back
            neighbour = layers[k - order.step]
            if layers[k] is not neighbour and (dims is None or _dims(layers[k]) != dims):
                layers[k] = made("Broadcast", layers[k], like=neighbour, hint_layer=neighbour)
    return layers


def _dims(x: Any) -> Dims | None:
    if isinstance(x, np.ndarray):
        return tuple(x.shape)
    try:
        dims = shapes.dims_of(x)
    except ValueError:  # unless an earlier layer has been edited since
        dims = shapes.dims_of(x, afresh=True)
    return None if isinstance(dims, str) else dims


def _common_dims(operands: Iterable[Any]) -> Dims | None:
    found: list[Any] = [_dims(x) for x in operands]
    if None in found:
        return None
    try:
        return np.broadcast_shapes(*found)
    except ValueError:
        named = (x.label if isinstance(x, Arithmetic) else "an array" for x in operands)
        listed = " and ".join(f"{dims} of {x}" for dims, x in zip(found, named, strict=True))
        raise ValueError(
            f"the shapes {listed} do not broadcast; counted from the last axis, extents must be "
            "equal or 1, and the mini-batch is no axis"
        ) from None


def _checked(x: Any) -> Any:
    """Return a layer as it is, and anything else as an array of numbers."""
    if isinstance(x, Arithmetic):
        if getattr(x, "output_per_child", False):
            raise TypeError(
                f"the {x.label} has several outputs; put an Identity behind it for each"
            )
        return x
    if (array := np.asarray(x)).dtype.kind not in "biuf":
        raise TypeError(
            f"a layer combines with layers, real numbers and arrays of them, not with {x!r}; "
            "Weights become a layer through WeightsLayer"
        )
    return array


def _constant(array: Any, like: Arithmetic) -> Any:
    given = {"value": float(array.flat[0])} if array.size == 1 else {"values": array.astype(float)}
    return made("Constant", like=like, num_neurons=array.shape or 1, **given)


def _flat(values: Iterable[Any]) -> list[Any]:
    return [n for group in values for n in as_list(group)]


def _reduced(x: Arithmetic, mode: str, axis: Axes, keepdims: bool) -> Layer:
    if axis is None and not keepdims and mode in ("sum", "mean"):
        return made("Reduction", x, mode=mode)
    if axis is None and not keepdims:
        x, axis = Arithmetic.flatten(x), 0
    axes = as_list(range(Arithmetic.ndim.compute(x)) if axis is None else axis)
    return made("MultiDimReduction", x, axes=axes, mode=mode, keepdims=keepdims) if axes else x


def _remainder(a: Operand, b: Operand) -> Layer:
    """Python's `%`, which has the sign of b. That of `Mod` has the sign of a."""
    rest, b = combined("Mod", a, b), _checked(b)
    return made("Select", *broadcast(made("Sign", rest) * b < 0, rest + b, rest), value=1)


def _floored_quotient(a: Operand, b: Operand) -> Layer:
    return made("Round", (a - _remainder(a, b)) / b)  # a/b itself may round up to the next integer


def _product(a: Operand, b: Operand) -> Layer:
    """NumPy's `matmul`: a vector is a row on the left or a column on the right."""
    operands = _checked(a), _checked(b)
    left, right = map(_dims, operands)
    if () in (left, right) or (left and right and left[-1] != right[-2:][0]):
        raise ValueError(f"cannot multiply the shapes {left} and {right}; the inner extents differ")
    like = next(x for x in operands if isinstance(x, Arithmetic))
    if left is None or right is None:
        return made(
            "MatMul", *(x if isinstance(x, Arithmetic) else _constant(x, like) for x in operands)
        )
    matrices = (1, *left)[-2:], right[-2:] if len(right) > 1 else (*right, 1)
    stack, factors = np.broadcast_shapes(left[:-2], right[:-2]), []
    for x, dims, matrix in zip(operands, (left, right), matrices, strict=True):
        x = x if isinstance(x, Arithmetic) else _constant(x, like)
        x = made("Reshape", x, dims=matrix) if len(dims) == 1 else x
        is_whole = _dims(x) == (*stack, *matrix)
        factors.append(x if is_whole else made("Broadcast", x, dims=(*stack, *matrix)))
    y, dims = made("MatMul", *factors), (*stack, *left[-2:-1], *right[1:][-1:])
    return y if _dims(y) == dims else made("Reshape", y, dims=dims or 1)


def _taken(x: Arithmetic, slices: list[slice], axis: int, indices: Any) -> Layer:
    dims = Arithmetic.shape.compute(x)
    places = np.arange(dims[checked_axis("the axis of a list", axis, dims)])[indices]
    if places.ndim != 1 or not places.size:
        raise IndexError(f"a list of indices must be flat and pick something, unlike {indices}")
    x = x if all(part == slice(None) for part in slices) else x[tuple(slices)]
    return made("Gather", x, _constant(places, x), axis=axis)


def _equality(kind: str, x: Arithmetic, other: Any, truth: bool) -> Any:
    if not isinstance(other, Arithmetic | numbers.Real | np.ndarray | list | tuple):
        return NotImplemented
    return _pending(partial(combined, kind, x, cast(Any, other)), truth)


def _pending(make: Callable[[], Any], truth: bool | None) -> Layer:
    pending: Layer = object.__new__(Arithmetic.built_in["Comparison"])
    object.__getattribute__(pending, "__dict__").update(make=make, truth=truth)
    return pending
