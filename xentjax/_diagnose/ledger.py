"""The record of where each non-finite value was born, and what became of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from xentjax._core import marks
from xentjax._diagnose import inheritance
from xentjax._diagnose.hints import hint_for
from xentjax._diagnose.inheritance import Run
from xentjax._diagnose.labels import BadIndex, bad_index
from xentjax._diagnose.report import Operand, summarize
from xentjax._diagnose.values import Hint, Value, aligned, compact, is_finite, is_inexact
from xentjax._jaxpr import primitives
from xentjax._jaxpr.sites import Site

_MOVES = primitives.MOVES | primitives.REPEATS
_SUMS = (primitives.ACCUMULATIONS | primitives.MATMULS) - {"cumlogsumexp"}


@dataclass
class Origin:
    """The birth of some non-finite entries."""

    kind: Literal["argument", "constant", "operation"]
    site: Site | None
    result: Operand
    count: int
    position: tuple[int, ...]  # of the first of them
    value: Any
    argument: str | None = None
    operands: tuple[Operand, ...] = ()
    samples: list[Any] = field(default_factory=list)  # elementwise operands, at `position`
    hint: Hint | None = None
    mask: "Origin | None" = None  # the deliberate infinity that they were computed from
    index: BadIndex | None = None
    became_nan: Site | None = None
    leaked_through: Site | None = None
    caught_by: Site | None = None


class Ledger:
    """Runs operations on values, and keeps the origin of every non-finite entry."""

    def __init__(self) -> None:
        self.origins: list[Origin] = []

    def __getitem__(self, number: int) -> Origin:
        return self.origins[abs(number) - 1]

    def admit(self, array: Any, site: Site | None = None, argument: str | None = None) -> Value:
        """A value that the program did not compute: an argument, or else a constant."""
        if is_finite(array):
            return Value(array, argument=argument)
        host = np.asarray(array)
        deliberate = host == -np.inf if argument else np.isinf(host)
        numbers = np.zeros(host.shape, np.int32)
        for sign, entries in (1, ~np.isfinite(host) & ~deliberate), (-1, deliberate):
            if entries.any():
                origin = self._open("argument" if argument else "constant", site, host, entries)
                origin.argument = argument
                numbers[entries] = sign * len(self.origins)
        return Value(array, compact(numbers), argument=argument)

    def move(self, run: Run, operands: Sequence[Value]) -> list[Value]:
        """Rearrange values, for a purpose that is not the program's own."""
        results = [Value(array) for array in run(*(operand.array for operand in operands))]
        if any(operand.is_bad for operand in operands):
            for result, numbers in zip(results, inheritance.by_moving(run, operands), strict=True):
                result.blame = 0 if numbers is None else compact(numbers)
        return results

    def apply(self, site: Site, run: Run, operands: Sequence[Value]) -> list[Value]:
        """Run the operation at `site`."""
        arrays = run(*(operand.array for operand in operands))
        results = [self._annotated(site, operands, array) for array in arrays]
        bad = [not is_finite(array) for array in arrays]
        if any(bad):
            inherited = self._inherited(site, run, operands, arrays)
            for result, numbers, is_bad in zip(results, inherited, bad, strict=True):
                if is_bad:
                    result.blame = self._blame(site, operands, np.asarray(result.array), numbers)
        elif results and results[0].witness:
            self._note_guard(site, operands, results[0])
        return results

    def _annotated(self, site: Site, operands: Sequence[Value], array: Any) -> Value:
        result = Value(array, hint=hint_for(site, operands, array), made_by=site.operation)
        if not is_inexact(array):
            result.witness = min(filter(None, (o.first_fault for o in operands)), default=0)
        elif site.operation in ("div", "rsqrt") and (fault := operands[-1].first_fault):
            result.hint = Hint("overflow", self[fault].site or site)  # dividing by it gives zero
        elif site.operation in ("pow", "convert_element_type"):
            result.argument = operands[0].argument
        return result

    def _inherited(
        self, site: Site, run: Run, operands: Sequence[Value], arrays: Sequence[Any]
    ) -> Sequence[np.ndarray | None]:
        if site.operation == "bitcast_convert_type" and operands[0].witness:
            return [np.full(arrays[0].shape, operands[0].witness, np.int32)]
        if not any(operand.is_bad for operand in operands):
            return [None] * len(arrays)
        if site.operation in primitives.ELEMENTWISE:
            return [inheritance.by_position(operands, arrays[0].shape)]
        if site.operation == "select_n" and operands[0].witness:
            operands = [self._as_signal(operand, operands[0].witness) for operand in operands]
        if site.operation in _MOVES:
            return inheritance.by_moving(run, operands)
        if site.eqn.effects:  # it must not run twice
            first = min((n for o in operands for n in o.origins), key=lambda n: (n < 0, abs(n)))
            return [np.full(np.shape(array), first, np.int32) for array in arrays]
        return inheritance.by_probing(run, operands, arrays)

    def _as_signal(self, operand: Value, fault: int) -> Value:
        """`where(is_bad(x), nan, y)` only passes on what was wrong with `x`."""
        origins = operand.origins
        if len(origins) == 1 and origins[0] > 0 and self[origins[0]].kind == "constant":
            return Value(operand.array, fault)
        return operand

    def _blame(
        self, site: Site, operands: Sequence[Value], host: np.ndarray, inherited: np.ndarray | None
    ) -> Any:
        bad, nan = ~np.isfinite(host), np.isnan(host)
        numbers = np.where(bad, np.int32(0) if inherited is None else inherited, np.int32(0))
        # A deliberate infinity becomes a fault when it turns into NaN or swallows a sum.
        spoiled = (numbers < 0) & (bad if site.operation in _SUMS else nan)
        new = bad & (numbers == 0) & aligned(np.asarray(site.scope.active), bad.shape)
        for entries in new & nan, new & ~nan, spoiled:
            if entries.any():
                origin = self._born(site, operands, host, entries)
                if entries is spoiled:
                    origin.mask = self[int(numbers[origin.position])]
                numbers[entries] = len(self.origins)
        if nan.any():
            self._note_nan(site, operands, numbers, nan)
        return compact(numbers)

    def _open(self, kind: Any, site: Site | None, host: np.ndarray, entries: np.ndarray) -> Origin:
        position = tuple(map(int, np.unravel_index(entries.argmax(), entries.shape)))
        count = int(np.count_nonzero(entries))
        self.origins.append(Origin(kind, site, summarize(host), count, position, host[position]))
        return self.origins[-1]

    def _born(
        self, site: Site, operands: Sequence[Value], host: np.ndarray, entries: np.ndarray
    ) -> Origin:
        origin = self._open("operation", site, host, entries)
        origin.operands = tuple(summarize(operand.array) for operand in operands)
        origin.index = bad_index(site, [operand.array for operand in operands], entries)
        if site.operation in primitives.ELEMENTWISE:
            hosts = [aligned(np.asarray(operand.array), host.shape) for operand in operands]
            origin.samples = [operand[origin.position] for operand in hosts]
            hints = [o.hint for o, x in zip(operands, origin.samples, strict=True) if x == 0]
            origin.hint = next((h for h in reversed(hints) if h and h.kind != "where"), None)
        return origin

    def _note_nan(
        self, site: Site, operands: Sequence[Value], numbers: np.ndarray, nan: np.ndarray
    ) -> None:
        zeroed = None  # the entries at which the gradient of a `where` is exactly zero
        if site.operation in ("mul", "div") and site.transposed:
            for operand in operands:
                if operand.hint and operand.hint.kind == "where":
                    zeroed, where = aligned(np.asarray(operand.array) == 0, nan.shape), operand.hint
        for number in np.unique(compact(np.where(nan, numbers, np.int32(0)))):
            if not number:
                continue
            origin = self[number]
            if origin.became_nan is None and not np.isnan(origin.value):
                origin.became_nan = site
            if zeroed is not None and zeroed[numbers == number].all():
                origin.leaked_through = origin.leaked_through or where.site

    def _note_guard(self, site: Site, operands: Sequence[Value], passed: Value) -> None:
        """A failed `isfinite(x).all()` means that a guard is about to skip the update."""
        by_hand = site.operation == "reduce_and" and operands[0].made_by == "is_finite"
        is_guard = not site.has_mark(marks.LOSS) if by_hand else site.has_mark(marks.FINITE_CHECK)
        if is_guard and not np.asarray(passed.array).all():
            self[passed.witness].caught_by = site
