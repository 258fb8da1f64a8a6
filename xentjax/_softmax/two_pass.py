"""The CPU's schedule: one pass for the maximum, and one for the sums.

It follows from what XLA does on a CPU:

- An ordinary reduction stores its float32 input first. A reduction with several results does not.
- That kind adds floats in sequence and one at a time, unless it is short enough to unroll. So
  each covers one `_RUN` of classes, and neighbouring runs share a vector register.
- A loop over a few chunks of classes keeps the runs' partial sums small. It never slices the
  examples, so they may be sharded.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xentjax._softmax.logits import Logits, full_shape, view
from xentjax._softmax.summary import Summary, floored, of_each_class, pairwise, rebase

_RUN = 16
_LANES = 16
_CHUNKS = range(5, 10)


def summarize(logits: Logits, axis: int) -> Summary:
    top = floored(_maximum(logits, axis))
    sums = total(lambda part, top: rebase(of_each_class(part), top), (logits, top), axis)
    return Summary(top, sums)


def total(terms: Callable[..., Any], operands: tuple[Any, ...], axis: int) -> Any:
    """Sums each array of `terms(*operands)`, an elementwise function, over `axis`."""
    return _fold(terms, operands, axis, lax.add, 0)


def _maximum(logits: Logits, axis: int) -> jax.Array:
    # Integers may be reordered, so along the last axis one long reduction is vectorised.
    keys = np.dtype(f"int{8 * logits.dtype.itemsize}")
    least = np.iinfo(keys).min

    def flip(bits: jax.Array) -> jax.Array:
        """Maps a float's bits to an integer in the same order, and back."""
        return bits ^ ((bits >> (8 * keys.itemsize - 1)) & np.iinfo(keys).max)

    def read(part: Logits) -> jax.Array:
        return flip(lax.bitcast_convert_type(part.scores(), keys))

    if axis == logits.values.ndim - 1:
        best = jnp.expand_dims(_reduce(read(logits), axis, lax.max, least), axis)
    else:
        best = _fold(read, (logits,), axis, lax.max, least)
    return lax.bitcast_convert_type(flip(best), logits.dtype)


def _fold(
    terms: Callable[..., Any], operands: tuple[Any, ...], axis: int, op: Any, identity: int
) -> Any:
    shape = full_shape(operands)
    classes = shape[axis]
    chunks, block = _plan(classes, is_last=axis == len(shape) - 1)
    width = int(np.prod(block))

    def of_chunk(chunk: Any, fresh: jax.Array | None) -> Any:
        values = terms(*chunk)
        if fresh is not None:
            values = jax.tree.map(lambda v: jnp.where(fresh, v, identity), values)
        partial = _reduce(values, axis + 1, op, identity)
        return jax.tree.map(
            lambda v: pairwise(op, pairwise(op, v, axis), axis + 1).squeeze(axis + 1), partial
        )

    if chunks == 1 and width == classes:
        return of_chunk(view(operands, axis, lambda array: array, block), None)

    def step(index: jax.Array) -> Any:
        # Without the barrier, jax 0.10 converts all bfloat16 logits to float32 ahead of the loop.
        arrays, start = lax.optimization_barrier(
            (operands, lax.min(index * width, np.int32(classes - width)))
        )
        cut = functools.partial(
            lax.dynamic_slice_in_dim,
            start_index=start,
            slice_size=width,
            axis=axis,
            allow_negative_indices=False,
        )
        fresh = None
        if classes % width:  # the last chunk overlaps the one before it
            position = start + jnp.arange(width, dtype=jnp.int32)
            fresh = (position >= index * width).reshape(
                (1,) * axis + block + (1,) * (len(shape) - axis - 1)
            )
        return of_chunk(view(arrays, axis, cut, block), fresh)

    step = jax.jit(step)  # traced once, for its result's type and for the loop
    start = jax.tree.map(lambda t: jnp.full_like(t, identity), jax.eval_shape(step, np.int32(0)))
    indices = jnp.arange(chunks, dtype=jnp.int32)
    return lax.scan(lambda so_far, i: (jax.tree.map(op, so_far, step(i)), None), start, indices)[0]


def _plan(classes: int, *, is_last: bool) -> tuple[int, tuple[int, int, int]]:
    """The number of chunks, and a chunk's shape: groups × run × lanes."""
    if classes <= _RUN:
        return 1, (1, classes, 1)
    lanes = _LANES if is_last and classes >= 4 * _RUN * _LANES else 1
    groups = -(-classes // (_RUN * lanes))
    per_chunk = min((-(-groups // n) for n in _CHUNKS), key=lambda size: -groups % size)
    return -(-groups // per_chunk), (per_chunk, _RUN, lanes)


def _reduce(values: Any, axis: int, op: Any, identity: int) -> Any:
    identities = jax.tree.map(lambda v: v.dtype.type(identity), values)
    return lax.reduce(values, identities, lambda a, b: jax.tree.map(op, a, b), (axis,))
