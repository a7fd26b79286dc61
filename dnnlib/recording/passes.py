"""Passes that take work and memory out of a recording without changing its results.

Every rank runs them on its own calls, which differ with its shard. None of them drops or moves a
kernel with effects, so the ranks' collectives still match.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from dnnlib.core.dtypes import working_precision
from dnnlib.core.placeholder import Buffer, Placeholder
from dnnlib.expression import trace
from dnnlib.kernels.maps import map_kernel, move
from dnnlib.recording.tape import Call


@dataclass(slots=True)
class Lifetime:
    """The positions of the first and last calls that touch a buffer, and of those that write."""

    first: int = 1 << 62
    last: int = -1
    writes: list[int] = field(default_factory=list)


def lifetimes(calls: Sequence[Call], keep: Iterable[Placeholder]) -> dict[Buffer, Lifetime]:
    """Find each buffer's lifetime. Kept buffers and those with storage outlive the last call."""
    table: dict[Buffer, Lifetime] = defaultdict(Lifetime)
    end = len(calls)
    for position, call in enumerate(calls):
        for array in call.arrays():
            life = table[array.buffer]
            if life.last < 0:
                life.first = position
            life.last = position if array.buffer.storage is None else end
        for array in call.written():
            table[array.buffer].writes.append(position)
    for array in keep:
        table[array.buffer].last = end
    return table


class Aliases:
    """Temporaries that have been given another buffer's memory."""

    def __init__(self) -> None:
        self._homes: dict[Buffer, Placeholder] = {}

    def merge(self, guest: Placeholder, host: Placeholder, table: dict[Buffer, Lifetime]) -> None:
        self._homes[guest.buffer] = host.moved(host.buffer, host.offset - guest.offset)
        table[host.buffer].last = max(table[host.buffer].last, table[guest.buffer].last)

    def apply(self, call: Call) -> Call:
        has_guests = any(array.buffer in self._homes for array in call.arrays())
        return call.with_arrays(self.resolve) if has_guests else call

    def resolve(self, array: Placeholder) -> Placeholder:
        while (home := self._homes.get(array.buffer)) is not None:
            array = array.moved(home.buffer, home.offset + array.offset)
        return array


def drop_dead_calls(calls: Sequence[Call], keep: Iterable[Placeholder]) -> list[Call]:
    """Remove calls, and outputs of entry-wise calls, whose results nobody uses."""
    live = {array.buffer for array in keep}

    def is_used(array: Placeholder) -> bool:
        return array.size > 0 and (array.buffer.storage is not None or array.buffer in live)

    kept = []
    for call in reversed(calls):
        used = [index for index, array in enumerate(call.written()) if is_used(array)]
        if not used and not call.kernel.has_effects:
            continue
        if call.kernel is map_kernel and len(used) < len(call.written()):
            fewer = _with_outputs(call, used)
            if working_precision(fewer.arrays()) == working_precision(call.arrays()):
                call = fewer
        live.update(array.buffer for array in call.arrays())
        kept.append(call)
    return kept[::-1]


def _with_outputs(call: Call, indices: Collection[int]) -> Call:
    formula, operands, outputs = (call.arguments[name] for name in map_kernel.parameters)
    fewer = replace(formula, results=tuple(formula.results[index] for index in indices))
    formula, operands = trace(fewer, operands)
    outputs = tuple(outputs[index] for index in indices)
    return replace(call, arguments={"formula": formula, "operands": operands, "outputs": outputs})


def elide_copies(
    calls: Sequence[Call], keep: Iterable[Placeholder], aliases: Aliases
) -> list[Call]:
    """Drop a copy and alias its source, if neither changes while in use or the source is dead."""
    table = lifetimes(calls, map(aliases.resolve, keep))
    kept = []
    for position, call in enumerate(calls):
        call = aliases.apply(call)
        if is_copy(call) and len({(a.geometry, a.buffer.device) for a in call.arrays()}) == 1:
            source, target = call.arguments["operands"][0], call.written()[0]
            life = table[target.buffer]
            if source.identity == target.identity:
                continue
            origin = table[source.buffer]
            is_unchanged = life.writes == [position] and not any(
                position < w <= life.last for w in origin.writes
            )
            is_spent = origin.last == position and source.is_whole_temporary
            if target.is_whole_temporary and life.first == position and (is_unchanged or is_spent):
                aliases.merge(target, source, table)
                origin.writes += life.writes[1:]
                continue
        kept.append(call)
    return kept


def elide_moves(calls: Sequence[Call], keep: Iterable[Placeholder], aliases: Aliases) -> list[Call]:
    """Give the source of a `move` the memory of its target, for all its life."""
    if not any(call.kernel is move for call in calls):
        return list(calls)
    table, kept = lifetimes(calls, map(aliases.resolve, keep)), []
    for position, call in enumerate(calls):
        if call.kernel is move:
            source, target = map(aliases.resolve, call.arrays())
            life, can_go = table[source.buffer], source.is_whole_temporary
            is_settled = life.writes and life.writes[-1] < position and life.last < len(calls)
            if can_go and is_settled and source.geometry == target.geometry:
                aliases.merge(source, target, table)
                table[target.buffer].last = len(calls)  # so that it does not go on from there
                continue
        kept.append(call)
    return list(map(aliases.apply, kept))


def is_copy(call: Call) -> bool:
    """Whether the call copies one array to another."""
    copies = call.kernel is map_kernel and call.arguments["formula"].is_copy
    return copies and isinstance(call.arguments["operands"][0], Placeholder)


def overwrite_dead_operands(
    calls: Sequence[Call], keep: Iterable[Placeholder], aliases: Aliases
) -> list[Call]:
    """Let an entry-wise output take the memory of an operand that no later call reads."""
    table = lifetimes(calls, map(aliases.resolve, keep))
    rewritten = []
    for position, call in enumerate(calls):
        call = aliases.apply(call)
        for output in call.written() if call.kernel is map_kernel else ():
            if not output.is_whole_temporary or table[output.buffer].first != position:
                continue
            for operand in call.arrays():
                life = table[operand.buffer]
                views = {a.identity for a in call.arrays() if a.buffer is operand.buffer}
                if (
                    life.first < position == life.last
                    and position not in life.writes
                    and operand.is_whole_temporary
                    and operand.geometry == output.geometry
                    and len(views) == 1
                ):
                    aliases.merge(output, operand, table)
                    life.writes.append(position)
                    break
        rewritten.append(aliases.apply(call))
    return rewritten
