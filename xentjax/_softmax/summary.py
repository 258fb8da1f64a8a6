"""The few numbers per example that a softmax loss needs, and how sets of them merge."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from xentjax._softmax.arithmetic import weigh
from xentjax._softmax.logits import Logits
from xentjax._xla import prevent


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


def of_each_class(logits: Logits) -> Summary:
    """Summarises every class on its own."""
    z = logits.scores()
    zeros, masses = jnp.zeros_like(z), logits.weightings(z)
    label = None if logits.labels is None else jnp.where(logits.is_label(), z, 0)
    return Summary(z, zeros, label, masses, {name: zeros for name in masses if name != "uniform"})


def nothing(like: Summary) -> Summary:
    """The summary of no classes."""
    number = like.top.dtype.type
    return jax.tree.map(lambda _: number(0), like)._replace(top=number(-jnp.inf), rest=number(-1))


def merge_pair(a: Summary, b: Summary) -> Summary:
    a_leads = a.top > b.top  # a NaN may be lost from the top, but lives on in the rest

    def ordered(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(a_leads, x, y), jnp.where(a_leads, y, x)

    (top, low), (top_rest, low_rest) = ordered(a.top, b.top), ordered(a.rest, b.rest)
    gap = _gap(top, low)
    label, masses = jax.tree.map(jnp.add, (a.label, a.masses), (b.label, b.masses))
    spreads = {
        name: a.spreads[name]
        + b.spreads[name]
        + weigh(ordered(a.masses[name], b.masses[name])[1], gap)
        for name in a.spreads
    }
    return Summary(top, top_rest + (1 + low_rest) * jnp.exp(-gap), label, masses, spreads)


def reduce_along(parts: Summary, axis: int) -> Summary:
    """Merges the parts along `axis`, which is removed, in a single reduction."""
    return lax.reduce(parts, nothing(parts), prevent.call_in_reduction(merge_pair), [axis])


def merge_along(parts: Summary, axis: int) -> Summary:
    """Merges along `axis`, which is kept, by reductions that XLA can run across devices."""
    return merge(parts, lambda v: v.max(axis, keepdims=True), lambda v: v.sum(axis, keepdims=True))


def merge_across(part: Summary, axis_name: Any) -> Summary:
    """Inside `shard_map`, merges the parts of the devices along a mesh axis."""
    return merge(part, lambda v: lax.pmax(v, axis_name), lambda v: lax.psum(v, axis_name))


def merge(
    parts: Summary,
    maximum: Callable[[jax.Array], jax.Array],
    total: Callable[[jax.Array], jax.Array],
) -> Summary:
    """Merges the parts that `maximum` and `total` reduce over, which may be on other devices."""
    top = maximum(lax.stop_gradient(parts.top))
    terms = *rest_terms(parts, top), parts.label, parts.masses, spread_terms(parts, top)
    rest, ties, *others = jax.tree.map(lambda v: total(v.astype(top.dtype)), terms)
    return Summary(top, rest + (ties - 1), *others)


def rest_terms(parts: Summary, top: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What each part adds to `rest` under a common `top`, and whether it leaves a 1 out."""
    tied = parts.top == top
    return jnp.where(tied, parts.rest, (1 + parts.rest) * jnp.exp(parts.top - top)), tied


def spread_terms(parts: Summary, top: jax.Array) -> dict[str, jax.Array]:
    """What each part adds to `spreads` under a common `top`."""
    gap = _gap(top, parts.top)
    return {name: spread + weigh(parts.masses[name], gap) for name, spread in parts.spreads.items()}


def weighted_terms(logits: Logits, top: jax.Array) -> tuple[dict[str, jax.Array], ...]:
    """What each class adds to `masses` and `spreads`."""
    parts = of_each_class(logits)
    return parts.masses, spread_terms(parts, top)


def _gap(top: jax.Array, lower: jax.Array) -> jax.Array:
    return jnp.where(top == lower, 0, top - lower)  # two dropped classes tie, at -inf
