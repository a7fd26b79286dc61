"""Fusing neighbouring entry-wise calls, so that a chain makes one pass over memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from dnnlib.core.dtypes import working_precision
from dnnlib.core.placeholder import Placeholder
from dnnlib.expression import Expr, Value, linearize
from dnnlib.kernels.maps import map_kernel
from dnnlib.kernels.product import gemm_and_map, gemm_kernel
from dnnlib.recording.passes import lifetimes
from dnnlib.recording.tape import Call

# Past these a loop runs out of registers and prefetch streams, and compiles slowly.
_MOST_ARRAYS, _MOST_STEPS = 12, 96

JOINT = " + "
"""The separator between the labels of a fused call."""


def fuse_entrywise(calls: Sequence[Call], keep: Iterable[Placeholder]) -> list[Call]:
    """Merge each entry-wise call into the one before, if it reads what that one wrote."""
    table = lifetimes(calls, keep)
    fused: list[Call] = []
    for position, call in enumerate(calls):
        # Two branches become one loop once the call that joins them has taken in the second.
        while fused and _can_fuse(fused[-1], call):
            spent = {a.identity for a in fused[-1].written() if table[a.buffer].last <= position}
            merged = _compose(fused[-1], call, spent)
            steps = merged.arguments["formula"].steps
            if len(merged.arrays()) > _MOST_ARRAYS or len(steps) > _MOST_STEPS:
                break
            if working_precision(merged.arrays()) != working_precision(call.arrays()):
                break  # the only wide arrays were those passed between the two
            call = merged
            fused.pop()
        fused.append(call)
    return fused


def fuse_updates(calls: Sequence[Call], keep: Iterable[Placeholder]) -> list[Call]:
    """Join a product with the next call, if that only applies it to arrays that outlive the step.

    That is a dense layer's gradient and its update. The gradient then never leaves the cache.
    """
    table, fused = lifetimes(calls, keep), list[Call]()
    for position, call in enumerate(calls):
        last = fused[-1] if fused else call
        if (
            last.kernel is gemm_kernel
            and call.kernel is map_kernel
            and last.backend is call.backend
        ):
            alpha, a, b, beta, c = (last.arguments[name] for name in gemm_kernel.parameters)
            if (
                (alpha, beta, c.ndim) == (1, 0, 2)
                and c.is_whole_temporary
                and table[c.buffer].last == position
                and all(
                    x.geometry == c.geometry
                    for x in call.arrays()
                    if x.ndim or x.buffer is c.buffer
                )
                and all(x.buffer.storage is not None for x in call.written())
                and not any(x.overlaps(y) for x in call.written() for y in (a, b))
            ):
                arguments = {"a": a, "b": b, "c": c, **call.arguments}
                call = replace(call, kernel=gemm_and_map, arguments=arguments)
                fused.pop()
        fused.append(call)
    return fused


def _can_fuse(first: Call, second: Call) -> bool:
    if not first.kernel is second.kernel is map_kernel or first.backend is not second.backend:
        return False
    precision = working_precision(first.arrays())
    if first.written()[0].shape != second.written()[0].shape:
        return False
    if working_precision(second.arrays()) != precision:
        return False
    passed = [(a, b) for a in first.written() for b in second.arrays() if a.buffer is b.buffer]
    reused = [(a, b) for a in first.arrays() for b in second.written() if a.buffer is b.buffer]
    # Each entry must depend on the same entry alone, and storing it must not have rounded it.
    return (
        bool(passed)
        and all(a.identity == b.identity for a, b in passed + reused)
        and all(a.dtype == precision for a, _ in passed)
    )


def _compose(first: Call, second: Call, spent: set[Any]) -> Call:
    """One call that does the work of both, and does not store the `spent` outputs of the first."""
    leaves: dict[int, Any] = {}
    alive: list[Expr] = []  # `leaves` goes by id, so no leaf may be collected
    current: dict[Any, Value] = {}
    stores: dict[Any, Placeholder] = {}

    def read(operand: Any) -> Any:
        if not isinstance(operand, Placeholder):
            return operand
        if operand.identity not in current:
            alive.append(leaf := Expr("operand"))
            leaves[id(leaf)], current[operand.identity] = operand, leaf
        return current[operand.identity]

    for call in (first, second):
        results = call.arguments["formula"](*map(read, call.arguments["operands"]))
        for output, result in zip(call.written(), results, strict=True):
            is_float = output.dtype.kind == "f"
            current[output.identity] = Expr("to_float", result) if is_float else result
            if call is second or output.identity not in spent:
                stores[output.identity] = output
    formula, operands = linearize([current[identity] for identity in stores], leaves)
    arguments = {"formula": formula, "operands": operands, "outputs": tuple(stores.values())}
    label = JOINT.join(dict.fromkeys([*first.label.split(JOINT), *second.label.split(JOINT)]))
    inner = zip(first.regions[1:], second.regions[1:], strict=False)
    shared = (label, *(a for a, b in inner if a == b))
    regions = first.regions if first.regions == second.regions else shared
    return replace(first, arguments=arguments, label=label, regions=regions)
