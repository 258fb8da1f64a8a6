"""The differentiable front end over the schedules."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xentjax._core.meshes import possible_shards
from xentjax._core.tangents import linearized, rematerialized
from xentjax._softmax import one_pass, two_pass
from xentjax._softmax.logits import Logits, view
from xentjax._softmax.summary import Summary, Sums, merge, of_each_class

_CPU, _ACCELERATOR = two_pass, one_pass


@jax.custom_jvp
def summarize(logits: Logits) -> Summary:
    """Each example's summary, with a class axis of size 1. Only this is kept for the gradient.

    Without labels, `ties` is folded into `rest`, which is then `Σ exp(z − top) − 1`.
    """
    return finish(summarize_locally(logits), logits.axis_name)


@functools.partial(summarize.defjvp, symbolic_zeros=True)
def _summarize_jvp(primals: tuple[Logits], tangents: tuple[Logits]) -> tuple[Summary, Summary]:
    (logits,), summary = primals, summarize(*primals)
    tangent = rematerialized(summary_tangent, (logits,), tangents, summary)
    return summary, tangent if logits.axis_name is None else lax.psum(tangent, logits.axis_name)


def summarize_locally(logits: Logits) -> Summary:
    """The summary of the classes in `logits`, ready to be merged with others."""
    parts, axis = _in_shards(logits, logits)
    if parts.values.shape[axis] == 1:
        summary = of_each_class(parts)
    else:
        summary = _schedule(lambda schedule, parts: schedule.summarize(parts, axis), parts)
    if axis == logits.axis and logits.values.shape[axis] > 1:
        return summary
    over = {"axis": logits.axis, "keepdims": True}
    merged = merge(summary, functools.partial(jnp.max, **over), functools.partial(jnp.sum, **over))
    return merged if axis == logits.axis else jax.tree.map(lambda v: v.squeeze(axis), merged)


def finish(summary: Summary, axis_name: Any) -> Summary:
    """Merges the classes of other devices in, and makes the summary final."""
    if axis_name is not None:
        across = {"axis_name": axis_name}
        summary = merge(
            summary, functools.partial(lax.pmax, **across), functools.partial(lax.psum, **across)
        )
    top, sums = summary
    if sums.ties is not None:
        sums = sums._replace(rest=sums.rest + (sums.ties - 1), ties=None)
    return Summary(top, sums)


def sum_over_classes(terms: Callable[..., jax.Array], logits: Logits, *others: Any) -> jax.Array:
    """Sums `terms(logits, *others)`, an elementwise function, without storing it."""
    operands, axis = _in_shards((logits, *others), logits)
    if operands[0].values.shape[axis] == 1:
        sums = terms(*operands)
    else:
        sums = _schedule(lambda schedule, parts: schedule.total(terms, parts, axis), operands)
    return sums if axis == logits.axis else jnp.sum(sums, logits.axis)


def probabilities(scores: jax.Array, summary: Summary) -> tuple[jax.Array, jax.Array]:
    """The softmax, from a summary without labels, as two terms that add up to it.

    The second is 1 for the leading class and else 0. The first then holds `p − 1` to full precision.
    """
    leads, rest = _leader(scores, summary), summary.sums.rest
    small = jnp.where(leads, -rest, jnp.exp(scores - summary.top)) * (1 / (1 + rest))
    return small, leads.astype(small.dtype)


def _leader(scores: jax.Array, summary: Summary) -> jax.Array:
    """The class that holds most of the probability, if there is one. For summaries without labels."""
    return (scores == summary.top) & (summary.sums.rest < 0.75)


def summary_tangent(primals: tuple[Logits], tangents: tuple[Logits], summary: Summary) -> Summary:
    """The tangent of `summary` that the classes in `primals` cause. Its transpose is elementwise.

    Every loss is the same for any `top`, so its tangent is ours to choose, and we choose it so
    that no gradient is a difference of two numbers near 1. With labels that is zero. Without,
    `top` follows the leading class, whose gradient then comes out as a multiple of `rest`.
    """
    (logits,), (top, sums) = primals, summary

    def read(logits: Logits) -> tuple[jax.Array, dict[str, jax.Array]]:
        z = logits.scores()
        return z, logits.weightings(z)

    def total(terms: jax.Array) -> jax.Array:
        return jnp.sum(terms, logits.axis, keepdims=True)

    (z, weights), (dz, d_weights) = linearized(read, primals, tangents)
    e, d_label, d_top = jnp.exp(z - top), None, jnp.zeros_like(top)
    pulls = {name: -jnp.where(z == -jnp.inf, 0, weights[name]) for name in sums.spreads}
    if logits.labels is not None:
        is_label = logits.is_label()
        d_rest = total(jnp.where(is_label, 0, e * dz))
        d_label = total(jnp.where(is_label, dz, 0))
    else:
        leads = _leader(z, summary)
        d_top = total(jnp.where(leads, dz, 0))
        d_rest = total(jnp.where(leads, -sums.rest, e) * dz)
        pulls = {
            name: jnp.where(leads, sums.masses[name], 0) + pull for name, pull in pulls.items()
        }
    gap = jnp.where(jnp.isinf(top - z), 0, top - z)
    d_spreads = {name: total(pull * dz + gap * d_weights[name]) for name, pull in pulls.items()}
    return Summary(d_top, Sums(d_rest, d_label, None, jax.tree.map(total, d_weights), d_spreads))


def _schedule(run: Callable[[ModuleType, Any], Any], operands: Any) -> Any:
    return lax.platform_dependent(
        operands, cpu=functools.partial(run, _CPU), default=functools.partial(run, _ACCELERATOR)
    )


def _in_shards(operands: Any, logits: Logits) -> tuple[Any, int]:
    """Gives each possible shard of the classes an axis of its own, and says where the rest are.

    The schedules slice the class axis, and slicing a sharded axis would gather it.
    """
    axis, classes = logits.axis, logits.values.shape[logits.axis]
    shards = possible_shards(operands, classes)
    if shards == 1:
        return operands, axis
    return view(operands, axis, lambda array: array, (shards, classes // shards)), axis + 1
