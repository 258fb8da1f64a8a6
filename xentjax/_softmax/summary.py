"""The few numbers per example that a softmax loss needs, and how sets of them merge."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from xentjax._softmax.arithmetic import weigh
from xentjax._softmax.logits import Logits
from xentjax._xla import accurate, prevent

_FIRST = 0x7F000000  # the bits of 2¹²⁷

Reducer: TypeAlias = Callable[[jax.Array], jax.Array]


class Summary(NamedTuple):
    """Sums over the scores `z` of some classes.

    A confident example's loss is tiny, and would be lost if it were ever added to 1. So `rest`
    leaves out the largest score's term, which is exactly 1.
    """

    top: jax.Array  # max z
    rest: jax.Array  # Σ exp(z − top) − 1
    label: jax.Array | None  # the label's score, or 0 if it is not among these classes
    masses: dict[str, jax.Array]  # Σ w, for each weighting w
    spreads: dict[str, jax.Array]  # Σ w·(top − z)
    depth: jax.Array | None = None  # Σ exp(z − top)·(top − z), for the entropy
    winner: jax.Array | None = None  # the `priority` of the first class whose score is `top`


def of_each_class(logits: Logits) -> Summary:
    """Summarises every class on its own."""
    z = logits.scores()
    zeros, masses = jnp.zeros_like(z), logits.weightings(z)
    label = None if logits.labels is None else jnp.where(logits.is_label(), z, 0)
    parts = Summary(z, zeros, label, masses, {name: zeros for name in masses if name != "uniform"})
    if not logits.described:
        return parts
    return parts._replace(depth=zeros, winner=zeros + priority(logits.ids).astype(z.dtype))


def priority(ids: jax.Array) -> jax.Array:
    """A positive float32 for each class id, which falls as the id rises.

    It is exact for any id, and lets a summary hold floats alone.
    """
    return lax.bitcast_convert_type(_FIRST - ids, jnp.float32)


def id_of(priority: jax.Array) -> jax.Array:
    return _FIRST - lax.bitcast_convert_type(priority.astype(jnp.float32), jnp.int32)


def nothing(like: Summary) -> Summary:
    """The summary of no classes."""
    number = like.top.dtype.type
    return jax.tree.map(lambda _: number(0), like)._replace(top=number(-jnp.inf), rest=number(-1))


def merge_pair(a: Summary, b: Summary) -> Summary:
    a_leads = a.top > b.top  # a NaN may be lost from the top, but lives on in the rest

    def ordered(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(a_leads, x, y), jnp.where(a_leads, y, x)

    (top, low), (top_rest, low_rest) = ordered(a.top, b.top), ordered(a.rest, b.rest)
    gap = gap_to(top, low)
    label, masses = jax.tree.map(jnp.add, (a.label, a.masses), (b.label, b.masses))
    spreads = {
        name: a.spreads[name]
        + b.spreads[name]
        + weigh(ordered(a.masses[name], b.masses[name])[1], gap)
        for name in a.spreads
    }
    merged = Summary(top, top_rest + (1 + low_rest) * accurate.exp(-gap), label, masses, spreads)
    if a.depth is None or b.depth is None:
        return merged
    top_depth, low_depth = ordered(a.depth, b.depth)
    return merged._replace(
        depth=top_depth + _deepened(low_depth, low_rest, gap),
        winner=jnp.maximum(winner_terms(a, top), winner_terms(b, top)),
    )


def reduce_along(parts: Summary, axis: int) -> Summary:
    """Merges the parts along `axis`, which is removed, in a single reduction."""
    return lax.reduce(parts, nothing(parts), prevent.call_in_reduction(merge_pair), [axis])


def along_axis(axis: int) -> tuple[Reducer, Reducer]:
    """For `merge`: reductions that keep `axis`, and that XLA can run across devices."""
    return lambda v: v.max(axis, keepdims=True), lambda v: v.sum(axis, keepdims=True)


def across_devices(axis_name: Any) -> tuple[Reducer, Reducer]:
    """For `merge`: reductions over a mesh axis, inside `shard_map`."""
    return lambda v: lax.pmax(v, axis_name), lambda v: lax.psum(v, axis_name)


def merge(parts: Summary, maximum: Reducer, total: Reducer) -> Summary:
    """Merges the parts that `maximum` and `total` reduce over."""
    top = maximum(lax.stop_gradient(parts.top))
    terms = *rest_terms(parts, top), parts.label, parts.masses, spread_terms(parts, top)
    rest, ties, *others = jax.tree.map(lambda v: total(v.astype(top.dtype)), terms)
    merged = Summary(top, rest + (ties - 1), *others)
    if parts.depth is None:
        return merged
    depth, winner = total(depth_terms(parts, top)), maximum(winner_terms(parts, top))
    return merged._replace(depth=depth, winner=winner)


def rest_terms(parts: Summary, top: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What each part adds to `rest` under a common `top`, and whether it leaves a 1 out."""
    tied = parts.top == top
    return jnp.where(tied, parts.rest, (1 + parts.rest) * accurate.exp(parts.top - top)), tied


def spread_terms(parts: Summary, top: jax.Array) -> dict[str, jax.Array]:
    """What each part adds to `spreads` under a common `top`."""
    gap = gap_to(top, parts.top)
    return {name: spread + weigh(parts.masses[name], gap) for name, spread in parts.spreads.items()}


def depth_terms(parts: Summary, top: jax.Array) -> jax.Array:
    """What each part adds to `depth` under a common `top`."""
    assert parts.depth is not None
    return _deepened(parts.depth, parts.rest, gap_to(top, parts.top))


def winner_terms(parts: Summary, top: jax.Array) -> jax.Array:
    """Each part's `winner` if it reaches the common `top`, else 0."""
    assert parts.winner is not None
    return jnp.where(parts.top == top, parts.winner, 0)


def weighted_terms(logits: Logits, top: jax.Array) -> tuple[dict[str, jax.Array], ...]:
    """What each class adds to `masses` and `spreads`."""
    parts = of_each_class(logits)
    return parts.masses, spread_terms(parts, top)


def _deepened(depth: jax.Array, rest: jax.Array, gap: jax.Array) -> jax.Array:
    """A part's `depth` below a top that is higher by `gap`."""
    share = accurate.exp(-gap)
    return jnp.where(share == 0, 0, share * (depth + (1 + rest) * gap))


def gap_to(top: jax.Array, lower: jax.Array) -> jax.Array:
    return jnp.where(top == lower, 0, top - lower)  # two dropped classes tie, at -inf
