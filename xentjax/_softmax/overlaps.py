"""How a softmax overlaps with the labels, summed over each image's pixels."""

from typing import Any

import jax
import jax.numpy as jnp

from xentjax._core.meshes import varying_like
from xentjax._softmax.arithmetic import keep
from xentjax._softmax.linear_map import linear_map
from xentjax._softmax.logits import Logits
from xentjax._softmax.passes import sum_over_classes, sweep
from xentjax._softmax.statistics import Statistics, statistics
from xentjax._xla import prevent
from xentjax._xla.sums import driftless_sum

Pair = tuple[jax.Array, jax.Array]


def overlaps(logits: Logits) -> Pair:
    """`Σ p × truth` and `Σ |p − truth|` over the pixels, each `[batch, classes]`."""
    return _overlaps(*varying_like((logits, statistics(logits)), logits))


def sum_over_pixels(terms: jax.Array, logits: Logits) -> jax.Array:
    by_class = jnp.moveaxis(keep(logits.live, terms), logits.axis, 1)
    return driftless_sum(by_class, tuple(range(2, terms.ndim)))


@jax.custom_jvp
def _overlaps(logits: Logits, stats: Statistics) -> Pair:
    assert stats.label_loss is not None
    overlap = sum_over_pixels(keep(logits.is_label(), jnp.exp(-stats.label_loss)), logits)
    logits = prevent.shared_work(logits)
    small, lead = stats.probabilities(logits.scores())
    errors = jnp.where(logits.is_label(), (1 - lead) - small, lead + small)
    return overlap, sum_over_pixels(errors, logits)


@_overlaps.defjvp
def _overlaps_jvp(primals: tuple[Logits, Statistics], tangents: Any) -> tuple[Pair, Pair]:
    # The rule covers the whole softmax, so the statistics' own tangent is not needed.
    fixed = primals[0], primals[1]._replace(label_loss=None)
    return _overlaps(*primals), linear_map(_tangent, _gradient, fixed, tangents[0].values)


def _tangent(fixed: tuple[Logits, Statistics], d_values: jax.Array) -> Pair:
    logits, stats = fixed
    small, lead = stats.probabilities(logits.scores())
    dz = keep(logits.live, d_values.astype(logits.dtype))
    of_lead, of_small = (jnp.sum(p * dz, logits.axis, keepdims=True) for p in (lead, small))
    dp = (lead + small) * ((dz - of_lead) - of_small)
    on_label = logits.is_label()
    return sum_over_pixels(keep(on_label, dp), logits), sum_over_pixels(
        jnp.where(on_label, -dp, dp), logits
    )


def _gradient(fixed: tuple[Logits, Statistics], cotangents: tuple[Any, Any]) -> jax.Array:
    """The transpose of `_tangent`, with sums over the classes that store nothing."""
    logits, stats = fixed
    pixels = tuple(i for i in range(1, logits.values.ndim) if i != logits.axis)
    like = next(c for c in cotangents if c is not None)
    overlap, error = (jnp.expand_dims(0 * like if c is None else c, pixels) for c in cotangents)
    operands = logits, stats, overlap - error, error

    def pull(logits: Logits, stats: Statistics, on_label: jax.Array, elsewhere: jax.Array) -> Any:
        return *stats.probabilities(logits.scores()), jnp.where(
            logits.is_label(), on_label, elsewhere
        )

    def terms(*operands: Any) -> Pair:
        small, lead, dp = pull(*operands)
        return lead * dp, small * dp

    def gradient(
        primals: tuple[Logits], others: Any, of_lead: jax.Array, of_small: jax.Array
    ) -> jax.Array:
        small, lead, dp = pull(*primals, *others)
        slope = keep(primals[0].live, (lead + small) * ((dp - of_lead) - of_small))
        return slope.astype(logits.values.dtype)

    return sweep(gradient, (logits,), operands[1:], *sum_over_classes(terms, *operands))
