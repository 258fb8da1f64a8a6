"""Turn the origins that matter into the faults of a report."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from xentjax._core import marks
from xentjax._diagnose.causes import explain, place, source_text
from xentjax._diagnose.ledger import Ledger, Origin
from xentjax._diagnose.report import Fault, Operand, some
from xentjax._jaxpr.sites import Site

_MOST_CALLERS = 3
_MOST_OPERANDS = 4


def faults_of(ledger: Ledger, spoiled: dict[int, list[str]]) -> tuple[Fault, ...]:
    """The faults for origins, given with the results they spoil. Repeats of one count once."""

    def priority(number: int) -> tuple[bool, int]:
        # An infinity that is only passed along, such as a best loss so far, is seldom the culprit.
        origin = ledger[number]
        idle = origin.kind != "operation" and np.isinf(origin.value) and not origin.became_nan
        return bool(idle), abs(number)

    groups: dict[object, list[int]] = {}
    for number in sorted(spoiled, key=priority):
        origin = ledger[number]
        site = origin.site if origin.kind != "argument" else None
        key = site and (site.operation, site.transposed, place(site), site.library_frame)
        groups.setdefault((key, origin.kind, priority(number)[0]), []).append(number)
    return tuple(
        _fault(
            [ledger[number] for number in numbers],
            tuple(dict.fromkeys(name for number in numbers for name in spoiled[number])),
        )
        for numbers in groups.values()
    )


def _fault(origins: list[Origin], outputs: tuple[str, ...]) -> Fault:
    origin, site = origins[0], origins[0].site
    cause = explain(origin)
    frame = next(iter(site.user_frames), None) if site else None
    computed = site if origin.kind == "operation" else None
    shard_axes = _shard_axes(site)
    operands = tuple(_per_shard(operand, shard_axes) for operand in origin.operands)
    details = [
        *(_location(site) if site else ()),
        *([("operation", f"{_name(computed)}, in the {computed.phase} pass")] if computed else ()),
        *_labelled("operands", [str(operand) for operand in operands[:_MOST_OPERANDS]]),
        *_consequences(origins, outputs),
        ("cause", cause.why),
        ("fix", cause.fix),
    ]
    return Fault(
        cause=cause.name,
        operation=_name(computed) if computed else None,
        phase=computed.phase if computed else None,
        file=frame.file if frame else None,
        line=frame.line if frame else None,
        source=(source_text(site) or None) if site else None,
        iterations=tuple(index for _, index in _loops(site)),
        operands=operands,
        count=origin.count,
        argument=(origin.mask or origin).argument,
        outputs=outputs,
        _headline=cause.title,
        _details=tuple(details),
    )


def _name(site: Site) -> str:
    return "label check" if site.operation == "jit" else site.operation


def _location(site: Site) -> Iterator[tuple[str, str]]:
    places = [f"{frame} in {frame.function}" for frame in site.user_frames]
    yield from _labelled("at", [*places[:1], *filter(None, [source_text(site)])])
    if frame := site.library_frame:
        yield "inside", f"{frame.installed_path}:{frame.line} in {frame.function}"
    yield from _labelled("called at", places[1 : 1 + _MOST_CALLERS])
    yield from _labelled("loop", [_iteration(loop, index) for loop, index in _loops(site)])


def _consequences(origins: list[Origin], outputs: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    origin = origins[0]
    axes, size = _shard_axes(origin.site), int(np.prod(origin.result.shape))
    shard, position = origin.position[:axes], origin.position[axes:]
    yield (
        "went bad",
        f"{origin.count:,} of {size:,} {origin.result.dtype} entries, first {origin.value}"
        + (f" at {list(position)}" if position else "")
        + (f" on shard {', '.join(map(str, shard))}" if shard else ""),
    )
    if arguments := [other.argument for other in origins if other.argument]:
        yield "in", some(arguments)
    elif len(origins) > 1:
        yield "repeats", f"{len(origins) - 1:,} more at this place"
    if origin.became_nan:
        yield "NaN from", f"{origin.became_nan.operation} at {place(origin.became_nan)}"
    if outputs:
        yield "reaches", some(outputs)
    if origin.caught_by:
        yield "caught by", f"the check for finite values at {place(origin.caught_by)}"


def _loops(site: Site | None) -> list[tuple[Site, int]]:
    """The loops around `site`, outermost first, less those over a loss's own tiles."""
    loops = []
    for inner in site.outwards() if site else ():
        loop, index = inner.scope.caller, inner.scope.index
        if loop and index is not None and not loop.has_mark(marks.LOSS):
            loops.append((loop, index))
    return loops[::-1]


def _iteration(loop: Site, index: int) -> str:
    total = f" of {loop.eqn.params['length']}" if loop.operation == "scan" else ""
    return f"iteration {index + 1}{total} (index {index}) of the {loop.operation} at {place(loop)}"


def _shard_axes(site: Site | None) -> int:
    callers = list(site.outwards())[1:] if site else []
    return sum(caller.operation == "shard_map" for caller in callers)


def _per_shard(operand: Operand, shard_axes: int) -> Operand:
    return replace(operand, shape=operand.shape[shard_axes:])


def _labelled(label: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if i else label, line) for i, line in enumerate(lines)]
