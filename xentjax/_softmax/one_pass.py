"""The accelerators' schedule, which reads the logits once.

One kernel summarises blocks of classes, each against its own maximum. The blocks' summaries are
a hundredth of the logits' size, and are merged in the same way until one is left.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xentjax._softmax.logits import Logits, full_shape, view
from xentjax._softmax.summary import Summary, merge, merge_pair, of_each_class, pairwise

# A block is `_RUN` groups of `_GROUP` classes. A group is merged at once, as a tree, and the groups
# in whatever order XLA likes: even in sequence, that few merges stay within the accuracy bound.
_GROUP = 8
_RUN = 24


def summarize(logits: Logits, axis: int) -> Summary:
    summary = _merge_blocks(of_each_class, logits, axis)
    while summary.top.shape[axis] > 1:
        summary = _merge_blocks(lambda blocks: blocks, summary, axis)
    return summary


def total(terms: Callable[..., Any], operands: tuple[Any, ...], axis: int) -> Any:
    """Sums each array of `terms(*operands)`, an elementwise function, over `axis`."""
    return jax.tree.map(lambda v: jnp.sum(v, axis, keepdims=True), terms(*operands))


def _merge_blocks(read: Callable[[Any], Summary], operands: Any, axis: int) -> Summary:
    shape = full_shape(operands)
    classes = shape[axis]
    group = min(_GROUP, classes)
    blocks = -(-classes // (group * _RUN))
    run = -(-classes // (group * blocks))
    layout = (group, run, blocks)  # neighbouring threads take neighbouring classes
    padding = group * run * blocks - classes

    def pad(array: jax.Array) -> jax.Array:
        widths = [(0, padding * (i == axis), 0) for i in range(array.ndim)]
        return lax.pad(array, array.dtype.type(0), widths)

    parts = read(view(operands, axis, pad, layout))
    nothing = Summary(
        parts.top.dtype.type(-jnp.inf), jax.tree.map(lambda v: v.dtype.type(0), parts.sums)
    )
    if padding:
        real = view(
            lax.broadcasted_iota(jnp.int32, _only(shape, axis, classes + padding), axis) < classes,
            axis,
            lambda a: a,
            layout,
        )
        parts = jax.tree.map(functools.partial(jnp.where, real), parts, nothing)
    groups = merge(
        parts, lambda v: pairwise(lax.max, v, axis), lambda v: pairwise(lax.add, v, axis)
    )
    return lax.reduce(groups, nothing, merge_pair, (axis, axis + 1))


def _only(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return tuple(size if i == axis else 1 for i in range(len(shape)))
