"""A CPU's schedule: one pass for the maximum, and then the sums.

Along the last axis each sum takes a pass of its own, so that it is vectorised. Along any other, all
sums share one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from xentjax._softmax.logits import UNIFORM_WEIGHT, Logits, full_shape
from xentjax._softmax.schedules.blocks import add, fold, sum_together
from xentjax._softmax.schedules.reference import Schedule
from xentjax._softmax.summary import Summary, of_each_class, rest_terms, weighted_terms
from xentjax._xla import prevent, reductions


def summarize(logits: Logits, axis: int) -> Summary:
    top, label = _top_and_label(prevent.shared_work(logits), axis)
    operands = prevent.shared_work((logits, top))
    if axis < logits.values.ndim - 1:
        rest, ties, *weighted = total(_all_terms, operands, axis)
    else:
        rest, ties = fold(_rest_and_ties, add, operands, axis)
        weighted = _weighted_sums(operands, axis)
    return Summary(top, rest + (ties - 1).astype(rest.dtype), label, *weighted)


def total(terms: Callable[..., Any], operands: tuple[Any, ...], axis: int) -> Any:
    terms = jax.jit(terms)  # traced once, though each sum calls it

    def all_sums(blocks: Any, axis: int) -> Any:
        return sum_together(terms(*blocks), axis)

    def one_sum(index: int, blocks: Any, axis: int) -> jax.Array:
        return reductions.unstored_sum(jax.tree.leaves(terms(*blocks))[index], axis)

    if axis < len(full_shape(operands)) - 1:
        return fold(all_sums, add, prevent.shared_work(operands), axis)
    leaves, structure = jax.tree.flatten(jax.eval_shape(terms, *operands))
    sums = []
    for index in range(len(leaves)):
        operands = prevent.shared_work(operands)
        sums.append(fold(functools.partial(one_sum, index), add, operands, axis))
    return jax.tree.unflatten(structure, sums)


def _top_and_label(logits: Logits, axis: int) -> tuple[jax.Array, jax.Array | None]:
    has_labels = logits.labels is not None

    def of_blocks(blocks: Logits, axis: int) -> Any:
        is_label = blocks.is_label() if has_labels else None
        return reductions.unstored_max_and_pick(blocks.scores(), is_label, axis)

    if axis == logits.values.ndim - 1:  # exact, so it needs no blocks
        codes = jax.tree.map(lambda v: jnp.expand_dims(v, axis), of_blocks(logits, axis))
    else:
        nothing = reductions.no_codes(logits.dtype)
        codes = fold(of_blocks, reductions.merge_codes, logits, axis, nothing)
    return reductions.decoded(codes, logits.dtype, has_labels)


def _all_terms(logits: Logits, top: jax.Array) -> tuple[Any, ...]:
    rest, tied = rest_terms(of_each_class(logits), top)
    return rest, tied.astype(jnp.int32), *weighted_terms(logits, top)


def _rest_and_ties(blocks: tuple[Logits, jax.Array], axis: int) -> tuple[jax.Array, jax.Array]:
    logits, top = blocks
    return reductions.unstored_sum_and_count(*rest_terms(of_each_class(logits), top), axis)


def _weighted_sums(operands: tuple[Logits, jax.Array], axis: int) -> Any:
    """The masses and spreads. Plain label smoothing takes one pass, since its mass is a count."""
    logits, _ = operands
    if not logits.smoothed or logits.targets is not None or logits.class_weights is not None:
        return total(weighted_terms, operands, axis)

    def of_blocks(blocks: tuple[Logits, jax.Array], axis: int) -> Any:
        masses, spreads = weighted_terms(*blocks)
        return reductions.unstored_sum_and_count(spreads["prior"], masses["prior"] != 0, axis)

    spread, count = fold(of_blocks, add, prevent.shared_work(operands), axis)
    return {"prior": count.astype(spread.dtype) * UNIFORM_WEIGHT}, {"prior": spread}


SCHEDULE = Schedule(summarize, total)
