"""A CPU's schedule for a few classes: one unrolled reduction, and a gradient with classes first."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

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
    """A CPU cannot vectorise over a short last axis, but transposes the gradient quickly."""
    axis = primals[0].axis
    if not 0 < axis == primals[0].values.ndim - 1:
        return function(primals, *others)
    primals, *moved = prevent.undone_transpose(_move(axis, 0, (primals, *others)))
    result = function(tuple(logits.replace(axis=0) for logits in primals), *moved)
    return _move(0, axis, prevent.undone_transpose(result))


def _move(source: int, destination: int, tree: Any) -> Any:
    return jax.tree.map(lambda v: jnp.moveaxis(v, source, destination) if v.ndim else v, tree)


SCHEDULE = Schedule(summarize, total, sweep)
