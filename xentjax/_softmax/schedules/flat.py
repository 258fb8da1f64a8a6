"""Runs a schedule on a volume whose planes are made one long axis each.

A CPU vectorises the last axis alone, and takes what is left over at its end one entry at a time.
It does not vectorise an axis that threads share, so the first after the classes is left to them.
"""

import math
from collections.abc import Callable
from typing import Any

import jax

from xentjax._core.meshes import possible_shards
from xentjax._softmax.logits import Logits, full_shape
from xentjax._softmax.schedules.reference import Schedule
from xentjax._softmax.summary import Summary
from xentjax._xla import prevent


def flattened(schedule: Schedule) -> Schedule:
    def summarize(logits: Logits, axis: int) -> Summary:
        return _call(lambda logits: schedule.summarize(logits, axis), logits, axis)

    def total(terms: Callable[..., Any], operands: tuple[Any, ...], axis: int) -> Any:
        return _call(lambda operands: schedule.total(terms, operands, axis), operands, axis)

    def sweep(function: Callable[..., Any], *operands: Any, **_: Any) -> Any:
        axis = operands[0][0].axis
        return _call(lambda operands: schedule.sweep(function, *operands), operands, axis)

    return Schedule(summarize, total, sweep)


def _call(function: Callable[[Any], Any], operands: Any, axis: int) -> Any:
    kept = axis + 2
    after = full_shape(operands)[kept:]
    if len(after) < 2 or not _can_join(operands, kept, after):
        return function(operands)

    def joined(array: jax.Array) -> jax.Array:
        return prevent.undone_reshape(array, (*array.shape[:kept], math.prod(array.shape[kept:])))

    def split(array: jax.Array) -> jax.Array:
        axes = (1,) * len(after) if array.shape[-1] == 1 else after
        return array.reshape(*array.shape[:-1], *axes)

    return _on_arrays(split, function(_on_arrays(joined, operands)))


def _can_join(operands: Any, kept: int, after: tuple[int, ...]) -> bool:
    """Not axes that may be sharded, nor those that an operand is broadcast along in part."""
    shapes = {leaf.shape[kept:] for leaf in jax.tree.leaves(operands)}
    return (
        all(isinstance(length, int) for length in after)
        and shapes <= {(), (1,) * len(after), after}
        and possible_shards(operands, math.prod(after), smallest=1) == 1
    )


def _on_arrays(function: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
    return jax.tree.map(lambda leaf: function(leaf) if leaf.ndim else leaf, tree)
