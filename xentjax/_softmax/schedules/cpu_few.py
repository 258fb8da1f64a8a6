"""A CPU's schedule for a few classes: loops short enough to unroll.

The compiler then vectorises over the examples, which it cannot do over a short last axis.
"""

from collections.abc import Callable
from typing import Any

from xentjax._softmax.logits import Logits
from xentjax._softmax.schedules import blocks
from xentjax._softmax.schedules.reference import Schedule, in_one_reduction
from xentjax._softmax.summary import Summary, of_each_class
from xentjax._xla import prevent


def summarize(logits: Logits, axis: int) -> Summary:
    return in_one_reduction(of_each_class(logits), axis)


def total(terms: Callable[..., Any], operands: tuple[Any, ...], axis: int) -> Any:
    def of_block(block: Any, axis: int) -> Any:
        # Nothing was sliced. Ahead of the reshape into a block, this would halve Dice's speed.
        return blocks.sum_together(terms(*prevent.shared_work(block)), axis)

    return blocks.fold(of_block, blocks.add, operands, axis)


def sweep(function: Callable[..., Any], primals: tuple[Logits, ...], *others: Any, **_: Any) -> Any:
    def branchless(logits: Logits) -> Logits:
        if logits.live is None:
            return logits
        return logits.replace(live=prevent.branch_on_each_row(logits.live, logits.ids))

    return function(tuple(map(branchless, primals)), *others)


SCHEDULE = Schedule(summarize, total, sweep)
