"""The CPU's schedule: one pass for the maximum, then one for each sum.

It follows from what XLA does on a CPU:

- An ordinary reduction stores its float32 input first. One with two results does not.
- That kind is vectorised along the last axis if only one of its results is a float. So the other
  is an integer, and the maximum is taken of integers too.
- Along any other axis it is vectorised only if it is short enough to unroll, but then with any
  results. So there a loop takes a few classes at a time, and all sums share a pass. The loop never
  slices the examples, which may be sharded.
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
    top, label = _top_and_label(_unshared(logits), axis)
    operands = _unshared((logits, top))
    if axis < logits.values.ndim - 1:
        rest, ties, *weighted = total(_all_terms, operands, axis)
    else:
        rest, ties = _fold(_rest_and_ties, _add, operands, axis)
        weighted = _weighted_sums(operands, axis)
    return Summary(top, rest + (ties - 1).astype(rest.dtype), label, *weighted)


def total(terms: Callable[..., Any], operands: tuple[Any, ...], axis: int) -> Any:
    """Sums each array of `terms(*operands)`, an elementwise function, over `axis`."""
    terms = jax.jit(terms)  # traced once, though each sum calls it
    like = jax.eval_shape(terms, *operands)
    leaves, structure = jax.tree.flatten(like)

    def all_sums(blocks: Any, axis: int) -> Any:
        if len(leaves) == 1:
            return jax.tree.unflatten(structure, [one_sum(0, blocks, axis)])
        zeros = jax.tree.map(lambda v: v.dtype.type(0), like)
        return lax.reduce(terms(*blocks), zeros, _add, [axis])

    def one_sum(index: int, blocks: Any, axis: int) -> jax.Array:
        return streamed_sum(jax.tree.leaves(terms(*blocks))[index], axis)

    shape = full_shape(operands)
    if shape[axis] <= FEW:  # nothing is sliced, and here an earlier barrier halves Dice's speed
        return _fold(lambda blocks, axis: all_sums(_unshared(blocks), axis), _add, operands, axis)
    if axis < len(shape) - 1:
        return _fold(all_sums, _add, _unshared(operands), axis)
    sums = []
    for index in range(len(leaves)):
        operands = _unshared(operands)
        sums.append(_fold(functools.partial(one_sum, index), _add, operands, axis))
    return jax.tree.unflatten(structure, sums)


def _unshared(operands: Any) -> Any:
    """Stops XLA from sharing work between a pass over `operands` and the last one, by storing it.

    This comes before any slicing, because jax 0.12 stores whatever goes into a barrier.
    """
    return lax.optimization_barrier(operands)


def _all_terms(logits: Logits, top: jax.Array) -> tuple[Any, ...]:
    rest, tied = rest_terms(of_each_class(logits), top)
    return rest, tied.astype(jnp.int32), *weighted_terms(logits, top)


def _rest_and_ties(blocks: tuple[Logits, jax.Array], axis: int) -> tuple[jax.Array, jax.Array]:
    logits, top = blocks
    return sum_and_count(*rest_terms(of_each_class(logits), top), axis)


def _weighted_sums(operands: tuple[Logits, jax.Array], axis: int) -> Any:
    """The masses and spreads. Plain label smoothing takes one pass, since its mass is a count."""
    logits, _ = operands
    if not logits.smoothed or logits.targets is not None or logits.class_weights is not None:
        return total(weighted_terms, operands, axis)

    def of_blocks(blocks: tuple[Logits, jax.Array], axis: int) -> Any:
        masses, spreads = weighted_terms(*blocks)
        return sum_and_count(spreads["prior"], masses["prior"] != 0, axis)

    spread, count = _fold(of_blocks, _add, _unshared(operands), axis)
    return {"prior": count.astype(spread.dtype) * UNIFORM_WEIGHT}, {"prior": spread}


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(lax.add, a, b)


def _top_and_label(logits: Logits, axis: int) -> tuple[jax.Array, jax.Array | None]:
    integer = np.dtype(f"int{8 * logits.dtype.itemsize}").type
    nothing = integer(np.iinfo(integer).min), integer(0)

    def combine(a: Any, b: Any) -> Any:
        return lax.max(a[0], b[0]), a[1] | b[1]

    def of_blocks(blocks: Logits, axis: int) -> Any:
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
        # jax 0.12 runs a loop on one thread, unless it holds an operation such as a sort.
        start = lax.sort(jnp.stack([start, start + 1]))[0]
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
