"""Which operand each non-finite entry of a result got its badness from."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xentjax._diagnose.values import Value, aligned, is_inexact, placed_like

Run = Callable[..., Sequence[Any]]

_MOST_PROBES = 4
_STAND_IN = 0.5  # inside the domain of nearly every function
_TIER = 2**29


def by_position(operands: Sequence[Value], shape: tuple[int, ...]) -> np.ndarray:
    """For an elementwise operation: the most suspect operand at each position."""
    numbers = np.zeros(shape, np.int32)
    best = np.full(shape, 3 * _TIER, np.int32)
    for operand in operands:
        if operand.is_bad:
            own = operand.numbers()
            rank = aligned(_rank(own, np.isnan(np.asarray(operand.array))), shape)
            numbers = np.where(rank < best, aligned(own, shape), numbers)
            best = np.minimum(rank, best)
    return numbers


def by_moving(run: Run, operands: Sequence[Value]) -> list[np.ndarray | None]:
    """For an operation that only moves entries: move their origins' numbers the same way."""
    moved = run(
        *(
            placed_like(operand.numbers().astype(np.float32), operand.array)
            if is_inexact(operand.array)
            else operand.array
            for operand in operands
        )
    )
    # Where a gather fills in NaN, nothing was inherited.
    return [
        np.nan_to_num(np.asarray(numbers), posinf=0, neginf=0).astype(np.int32)
        if is_inexact(numbers)
        else None
        for numbers in moved
    ]


def by_probing(
    run: Run, operands: Sequence[Value], results: Sequence[Any]
) -> list[np.ndarray | None]:
    """For any operation: run it on one origin's entries at a time, and see where they arrive."""
    suspects = _suspects(operands)
    numbers = [np.zeros(r.shape, np.int32) if is_inexact(r) else None for r in results]
    for suspect in suspects[:_MOST_PROBES]:
        probed = run(*(_keeping(operand, suspect) for operand in operands))
        for found, probe in zip(numbers, probed, strict=True):
            if found is not None:
                found[(found == 0) & ~np.isfinite(np.asarray(probe))] = suspect

    # What is left is new only if it also appears with every bad operand mended.
    left = [
        None if found is None else (found == 0) & ~np.isfinite(np.asarray(result))
        for found, result in zip(numbers, results, strict=True)
    ]
    if any(entries is not None and entries.any() for entries in left):
        mended = run(*map(_mended, operands))
        for found, entries, result in zip(numbers, left, mended, strict=True):
            if found is not None:
                found[entries & np.isfinite(np.asarray(result))] = suspects[0]
    return numbers


def _rank(numbers: np.ndarray, is_nan: np.ndarray) -> np.ndarray:
    """Lower is more suspect: a NaN, then an infinity, then a deliberate one, the oldest first."""
    tier = np.where(numbers == 0, 3, (~is_nan).astype(np.int32) + (numbers < 0))
    return np.abs(numbers) + tier.astype(np.int32) * np.int32(_TIER)


def _suspects(operands: Sequence[Value]) -> list[int]:
    ranks: set[int] = set()
    for operand in operands:
        if operand.is_bad:
            numbers = operand.numbers()
            bad = numbers != 0
            ranks.update(np.unique(_rank(numbers[bad], np.isnan(np.asarray(operand.array)[bad]))))
    ordered = (int(r % _TIER) * (-1 if r >= 2 * _TIER else 1) for r in sorted(ranks))
    return list(dict.fromkeys(ordered))


def _keeping(operand: Value, suspect: int) -> Any:
    return _replaced(operand, lambda numbers: numbers != suspect)


def _mended(operand: Value) -> Any:
    return _replaced(operand, lambda numbers: numbers != 0)


def _replaced(operand: Value, choose: Callable[[np.ndarray], np.ndarray]) -> Any:
    if not is_inexact(operand.array):
        return operand.array
    host = np.asarray(operand.array)
    stand_in = np.asarray(_STAND_IN, host.dtype)
    return placed_like(np.where(choose(operand.numbers()), stand_in, host), operand.array)
