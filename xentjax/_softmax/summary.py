"""The few numbers per example that a softmax loss needs, and how two sets of them merge."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from xentjax._core.arithmetic import weigh
from xentjax._softmax.logits import Logits


class Sums(NamedTuple):
    """Sums over some classes, measured from a score `top` that none of them exceeds.

    A confident example's loss is tiny, and is lost if it is ever added to 1. So `rest` leaves the
    leading term out: the label's if there is a label, else those that equal `top`.
    """

    rest: jax.Array  # Σ exp(z − top), without what is left out
    label: jax.Array | None  # the label's score
    ties: jax.Array | None  # without a label: how many scores equal `top`
    masses: dict[str, jax.Array]  # Σ w, for each weighting w
    spreads: dict[str, jax.Array]  # Σ w·(top − z)


class Summary(NamedTuple):
    top: jax.Array
    sums: Sums


def of_each_class(logits: Logits) -> Summary:
    """Summarises every class on its own."""
    z = logits.scores()
    zeros, ones = jnp.zeros_like(z), jnp.ones_like(z)
    masses = logits.weightings(z)
    spreads = {name: zeros for name in masses if name != "uniform"}
    if logits.labels is None:
        return Summary(z, Sums(zeros, None, ones, masses, spreads))
    is_label = logits.is_label()
    rest, label = jnp.where(is_label, zeros, ones), jnp.where(is_label, z, zeros)
    return Summary(z, Sums(rest, label, None, masses, spreads))


def rebase(summary: Summary, top: jax.Array) -> Sums:
    """The sums measured from a larger, finite `top`. Sums that share a `top` simply add."""
    sums, gap = summary.sums, top - summary.top
    scale = jnp.exp(-gap)
    if sums.ties is None:
        rest, ties = sums.rest * scale, None
    else:
        rest = jnp.where(gap == 0, sums.rest, sums.rest + sums.ties) * scale
        ties = jnp.where(gap == 0, sums.ties * scale, 0)
    spreads = {
        name: spread + weigh(sums.masses[name], gap) for name, spread in sums.spreads.items()
    }
    return Sums(rest, sums.label, ties, sums.masses, spreads)


def floored(top: jax.Array) -> jax.Array:
    """`top` without `-inf`, so that a block of dropped classes adds nothing instead of NaN."""
    return jnp.maximum(top, jnp.finfo(top.dtype).min)


def merge(
    parts: Summary,
    maximum: Callable[[jax.Array], jax.Array],
    total: Callable[[jax.Array], jax.Array],
) -> Summary:
    """Merges the `parts` that `maximum` and `total` reduce over."""
    top = floored(maximum(jax.lax.stop_gradient(parts.top)))
    return Summary(top, jax.tree.map(total, rebase(parts, top)))


def merge_pair(a: Summary, b: Summary) -> Summary:
    top = floored(jnp.maximum(a.top, b.top))
    return Summary(top, add(rebase(a, top), rebase(b, top)))


def add(a: Any, b: Any) -> Any:
    return jax.tree.map(jax.lax.add, a, b)


def pairwise(
    op: Callable[[jax.Array, jax.Array], jax.Array], array: jax.Array, axis: int
) -> jax.Array:
    """Reduces `axis` to size 1 by halving it, which fixes the order and keeps the error small."""
    odd_ones = []
    while (size := array.shape[axis]) > 1:
        half = size // 2
        low, high, odd = jax.lax.split(array, (half, half, size % 2), axis)
        array = op(low, high)
        odd_ones += [odd] * (size % 2)
    if odd_ones:
        array = op(array, jax.tree.reduce(op, odd_ones))
    return array
