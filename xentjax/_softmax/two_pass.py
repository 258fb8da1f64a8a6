"""The CPU's schedule: one pass for the maximum, then one for each sum.

It follows from what XLA does on a CPU:

- An ordinary reduction stores its float32 input first. One with two results does not.
- That kind is vectorised along the last axis if only one of its results is a float. So the other
  is an integer, and the maximum is taken of integers too.
- Along any other axis it is vectorised only if it is short enough to unroll. So there a loop
  takes a few classes at a time. The loop never slices the examples, which may be sharded.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xentjax._core.sums import streamed_sum, sum_and_count
from xentjax._softmax.logits import UNIFORM_WEIGHT, Logits, full_shape, view
from xentjax._softmax.summary import (
    FEW,
    Summary,
    of_each_class,
    reduce_along,
    rest_terms,
    weighted_terms,
)

_BLOCK = 128  # along the last axis: each vector lane adds few enough terms to keep the bound
_RUN = 8  # along other axes: what is unrolled
_STEPS = 17  # ... and the most turns of the loop


def summarize(logits: Logits, axis: int) -> Summary:
    if logits.values.shape[axis] <= FEW:
        summary = reduce_along(of_each_class(logits), axis)
        return jax.tree.map(lambda v: jnp.expand_dims(v, axis), summary)
    top, label = _top_and_label(logits, axis)

    def of_blocks(blocks: tuple[Logits, jax.Array], axis: int) -> Any:
        part, top = lax.optimization_barrier(blocks)
        return sum_and_count(*rest_terms(of_each_class(part), top), axis)

    rest, ties = _fold(of_blocks, _add, (logits, top), axis)
    weighted = _uniform if _is_uniform(logits) else functools.partial(total, weighted_terms)
    return Summary(top, rest + (ties - 1).astype(rest.dtype), label, *weighted((logits, top), axis))


def _is_uniform(logits: Logits) -> bool:
    return logits.smoothed and logits.targets is None and logits.class_weights is None


def _uniform(operands: tuple[Logits, jax.Array], axis: int) -> Any:
    """Plain label smoothing takes one pass for both sums, since its mass is a count."""

    def of_blocks(blocks: tuple[Logits, jax.Array], axis: int) -> Any:
        # Twice, or XLA would take this barrier for that of the pass before.
        blocks = lax.optimization_barrier(lax.optimization_barrier(blocks))
        masses, spreads = weighted_terms(*blocks)
        return sum_and_count(spreads["prior"], masses["prior"] != 0, axis)

    spread, count = _fold(of_blocks, _add, operands, axis)
    return {"prior": count.astype(spread.dtype) * UNIFORM_WEIGHT}, {"prior": spread}


def total(terms: Callable[..., Any], operands: tuple[Any, ...], axis: int) -> Any:
    """Sums each array of `terms(*operands)`, an elementwise function, over `axis`."""
    terms = jax.jit(terms)  # traced once, though each sum calls it
    like = jax.eval_shape(terms, *operands)
    leaves, structure = jax.tree.flatten(like)
    if not leaves:
        return like
    shape = full_shape(operands)
    is_unrolled = shape[axis] <= FEW or axis < len(shape) - 1

    def of_blocks(blocks: Any, axis: int) -> Any:
        if len(leaves) > 1 and is_unrolled:  # then any number of floats is vectorised
            zeros = jax.tree.map(lambda v: v.dtype.type(0), like)
            return lax.reduce(terms(*lax.optimization_barrier(blocks)), zeros, _add, [axis])
        sums, blocks = [], lax.optimization_barrier(blocks)
        for index in range(len(leaves)):
            # A barrier of its own stops XLA from sharing this pass's work, by storing it.
            blocks = lax.optimization_barrier(blocks)
            sums.append(streamed_sum(jax.tree.leaves(terms(*blocks))[index], axis))
        return jax.tree.unflatten(structure, sums)

    return _fold(of_blocks, _add, operands, axis)


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(lax.add, a, b)


def _top_and_label(logits: Logits, axis: int) -> tuple[jax.Array, jax.Array | None]:
    integer = np.dtype(f"int{8 * logits.dtype.itemsize}").type
    nothing = integer(np.iinfo(integer).min), integer(0)

    def combine(a: Any, b: Any) -> Any:
        return lax.max(a[0], b[0]), a[1] | b[1]

    def of_blocks(blocks: Logits, axis: int) -> Any:
        blocks = lax.optimization_barrier(blocks)
        bits = lax.bitcast_convert_type(blocks.scores(), integer)
        chosen = bits if blocks.labels is None else jnp.where(blocks.is_label(), bits, 0)
        return lax.reduce((_ordered(bits), chosen), nothing, combine, [axis])

    if axis == logits.values.ndim - 1:  # exact, so it needs no blocks
        best, chosen = (jnp.expand_dims(v, axis) for v in of_blocks(logits, axis))
    else:
        best, chosen = _fold(of_blocks, combine, logits, axis, nothing)
    top, label = (lax.bitcast_convert_type(v, logits.dtype) for v in (_ordered(best), chosen))
    if logits.labels is None:
        return jnp.where(chosen == 0, 0, top), None  # an unused result would be dropped
    return top, label


def _ordered(bits: jax.Array) -> jax.Array:
    """Maps floats' bits to integers in the floats' order, and back."""
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & np.iinfo(bits.dtype).max)


def _fold(
    of_blocks: Callable[[Any, int], Any],
    combine: Callable[[Any, Any], Any],
    operands: Any,
    axis: int,
    identity: Any = None,
) -> Any:
    """Reduces blocks of classes with `of_blocks`, and their results with `combine`.

    `identity` is that of `combine`, if it is not zeros.
    """
    shape = full_shape(operands)
    classes, is_last = shape[axis], axis == len(shape) - 1
    size = _BLOCK if is_last else _RUN
    blocks, left_over = divmod(classes, size)
    per_step = -(-blocks // _STEPS)

    def of_span(start: Any, count: int, size: int) -> Any:
        def cut(array: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(
                array, start, count * size, axis, allow_negative_indices=False
            )

        arrays = operands
        if not isinstance(start, int):
            # Tied to `start`, or jax 0.10 widens all bfloat16 logits ahead of the loop.
            arrays, _ = lax.optimization_barrier((operands, start))
        partial = of_blocks(view(arrays, axis, cut, (count, size)), axis + 1)
        zeros = jax.tree.map(lambda v: v.dtype.type(0), partial)
        return _in_runs(combine, identity or zeros, partial, axis)

    def step(so_far: Any, start: Any) -> tuple[Any, None]:
        return combine(so_far, of_span(start, per_step, size)), None

    spans = [of_span(blocks * size, 1, left_over)] if left_over else []
    if is_last or blocks == 1:
        spans += [of_span(0, blocks, size)] if blocks else []
    elif blocks:
        steps, spare = divmod(blocks, per_step)
        spans += [of_span(steps * per_step * size, spare, size)] if spare else []
        first = functools.reduce(combine, spans) if spans else of_span(0, per_step, size)
        starts = np.arange(0 if spans else 1, steps, dtype=np.int32) * (per_step * size)
        return lax.scan(step, first, starts)[0]
    return functools.reduce(combine, spans)


def _in_runs(combine: Callable[[Any, Any], Any], identity: Any, tree: Any, axis: int) -> Any:
    """Reduces `axis` to size 1, a short run at a time, which keeps the error small."""

    def runs(array: jax.Array, fill: Any) -> jax.Array:
        size = min(_RUN, array.shape[axis])
        count = -(-array.shape[axis] // size)
        widths = [(0, (count * size - n) * (i == axis), 0) for i, n in enumerate(array.shape)]
        return view(lax.pad(array, fill, widths), axis, jnp.asarray, (count, size))

    while jax.tree.leaves(tree)[0].shape[axis] > 1:
        tree = lax.reduce(jax.tree.map(runs, tree, identity), identity, combine, [axis + 1])
        tree = lax.optimization_barrier(tree)  # or XLA joins the reductions again
    return tree
