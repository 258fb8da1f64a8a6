"""A GPU's schedule, which reads the logits once.

One reduction carries a whole summary, and rescales its sums whenever the maximum grows. It covers
a block of classes, so that no thread merges many in sequence. The blocks' summaries are a small
share of the logits' size, and are merged in the same way until one is left.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xentjax._softmax.logits import Logits, along, full_shape, view
from xentjax._softmax.schedules.reference import Schedule, total
from xentjax._softmax.summary import (
    Summary,
    nothing,
    of_each_class,
    reduce_along,
    weighted_terms,
)

_BLOCK = 512


def summarize(logits: Logits, axis: int) -> Summary:
    if axis == logits.values.ndim - 1:
        return _merge(of_each_class, logits, axis)
    # Along other axes, a GPU's shared memory holds two running results and no more.
    bare = logits.replace(labels=None, targets=None, smoothed=False)
    top, rest, *_ = _merge(of_each_class, bare, axis)
    label = None if logits.labels is None else _gather_label(logits, axis)
    return Summary(top, rest, label, *total(weighted_terms, (logits, top), axis))


def _merge(read: Callable[[Any], Summary], operands: Any, axis: int) -> Summary:
    shape = full_shape(operands)
    classes = shape[axis]
    if classes <= _BLOCK:
        return jax.tree.map(lambda v: jnp.expand_dims(v, axis), reduce_along(read(operands), axis))
    size = next((n for n in range(_BLOCK, _BLOCK // 3, -2) if classes % n == 0), _BLOCK)
    layout = -(-classes // size), size
    padded = layout[0] * size

    def pad(array: jax.Array) -> jax.Array:
        widths = [(0, (padded - classes) * (i == axis), 0) for i in range(array.ndim)]
        return lax.pad(array, array.dtype.type(0), widths)

    parts = read(view(operands, axis, pad, layout))
    if padded > classes:
        is_real = view(
            along(jnp.arange(padded) < classes, axis, len(shape)), axis, jnp.asarray, layout
        )
        parts = jax.tree.map(functools.partial(jnp.where, is_real), parts, nothing(parts))
    return _merge(lambda blocks: blocks, reduce_along(parts, axis + 1), axis)


def _gather_label(logits: Logits, axis: int) -> jax.Array:
    assert logits.labels is not None
    index = logits.labels - lax.slice_in_dim(logits.ids, 0, 1, axis=axis)

    def take(array: jax.Array) -> jax.Array:
        if array.ndim == 0 or array.shape[axis] == 1:
            return array
        return jnp.take_along_axis(array, index, axis, mode="clip", wrap_negative_indices=False)

    chosen = jax.tree.map(take, logits.replace(targets=None, class_weights=None))
    return jnp.where((index >= 0) & (index < logits.values.shape[axis]), chosen.scores(), 0)


SCHEDULE = Schedule(summarize)
