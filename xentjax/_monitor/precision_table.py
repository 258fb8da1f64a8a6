"""What `precision_report` returns, and how it prints."""

import dataclasses
import math
from typing import NamedTuple

from xentjax._training.policy import Policy


class LeafPrecision(NamedTuple):
    """How one leaf's gradient differs from float32's.

    Attributes:
        flushed: The share of the nonzero entries that became zero.
        overflowed: The share of all entries that became infinite or NaN.
        relative_error: The L2 norm of the difference, over that of the float32 gradient.
    """

    flushed: float
    overflowed: float
    relative_error: float


@dataclasses.dataclass(frozen=True, repr=False)
class PrecisionReport:
    """A policy's gradients against float32's.

    Attributes:
        policy: The policy that was examined.
        by_scale: For each loss scale that was tried, the figures of each leaf.
        scale_range: The lowest and the highest loss scale that work, or `None` if none does.
    """

    policy: Policy
    by_scale: dict[float, dict[str, LeafPrecision]]
    scale_range: tuple[float, float] | None

    @property
    def leaves(self) -> dict[str, LeafPrecision]:
        """The figures of each leaf without a loss scale."""
        return self.by_scale[1.0]

    def __repr__(self) -> str:
        scales = [1.0]
        if self.scale_range and not self.scale_range[0] <= 1 <= self.scale_range[1]:
            low, high = self.scale_range
            scales.append(min(max(low, 2.0**15), high))  # the nearest to a dynamic scale's start
        title = f"Gradients computed in {self.policy.compute_dtype}, against float32"
        return "\n".join([title, "", *self._table(scales), "", self._verdict()])

    def _table(self, scales: list[float]) -> list[str]:
        width = max(map(len, ["leaf", *self.leaves]))
        headings = ["no loss scale" if s == 1 else f"loss scale {_power(s)}" for s in scales]
        lines = [
            " " * width + "".join(f"{heading:>33}" for heading in headings),
            "leaf".ljust(width) + f"{'flushed':>11}{'overflowed':>12}{'error':>10}" * len(scales),
        ]
        for name in self.leaves:
            cells = (_cells(self.by_scale[scale][name]) for scale in scales)
            lines.append(name.ljust(width) + "".join(cells))
        return lines

    def _verdict(self) -> str:
        if self.scale_range is None:
            return (
                "No loss scale works: at each, a leaf overflows or loses accuracy. Run the worst "
                "layers in a dtype with more range or more digits."
            )
        low, high = self.scale_range
        advice = "None is needed." if low <= 1 <= high else "This model needs one."
        return f"Loss scales from {_power(low)} to {_power(high)} work. {advice}"


def _cells(leaf: LeafPrecision) -> str:
    return (
        f"{_percent(leaf.flushed):>11}{_percent(leaf.overflowed):>12}{leaf.relative_error:>10.1e}"
    )


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"  # one overflow spoils a step


def _power(scale: float) -> str:
    return f"2**{round(math.log2(scale))}"
