"""The statistics of a head and their derivatives, a chunk of classes at a time.

Chunking the classes finishes each part of the kernel's gradient in one matmul. Only the far smaller
gradient of `hidden` is accumulated, in float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xentjax._core.meshes import varying_like
from xentjax._softmax.head.layer import Change, Head, slice_classes, split_classes
from xentjax._softmax.linear_map import linear_map
from xentjax._softmax.logits import Logits
from xentjax._softmax.passes import summarize
from xentjax._softmax.statistics import Statistics, finish, statistics_tangent
from xentjax._softmax.summary import merge_along, merge_pair, nothing
from xentjax._softmax.tangents import Moving, moving_fields, nonzero


@jax.custom_jvp
def head_statistics(head: Head) -> Statistics:
    parts = varying_like(head, head).in_shards()
    like = jax.eval_shape(lambda parts: summarize(parts.chunk(0, 1).logits()), parts)
    summary = parts.fold(
        lambda so_far, chunk, *_: merge_pair(so_far, summarize(chunk.logits())),
        jax.tree.map(lambda v, fill: jnp.full(v.shape, fill), like, nothing(like)),
    )
    if parts.is_split:
        axis = head.recipe.axis
        summary = jax.tree.map(lambda v: v.squeeze(axis), merge_along(summary, axis))
    return finish(summary, head.recipe.live, head.recipe.axis_name)


@functools.partial(head_statistics.defjvp, symbolic_zeros=True)
def _head_statistics_jvp(
    primals: tuple[Head], tangents: tuple[Head]
) -> tuple[Statistics, Statistics]:
    (head,), (d_head,), stats = primals, tangents, head_statistics(*primals)
    d_hidden = None if nonzero(d_head.hidden) is None else d_head.hidden.astype(head.recipe.dtype)
    change = Change(d_hidden, nonzero(d_head.kernel), moving_fields(d_head.recipe))
    transposed = functools.partial(_gradient, jax.tree.map(lambda _: True, change))
    tangent = linear_map(_tangent, transposed, *varying_like(((head, stats), change), head))
    if head.recipe.axis_name is not None:
        tangent = lax.psum(tangent, head.recipe.axis_name)
    return stats, tangent


def _tangent(fixed: tuple[Head, Statistics], change: Change) -> Statistics:
    parts, stats = fixed[0].in_shards(), fixed[1]
    d_classes = parts.split((change.kernel, change.recipe))

    @functools.partial(jax.checkpoint, static_argnums=3, prevent_cse=False)
    def step(so_far: Statistics, chunk: Head, start: Any, size: int) -> Statistics:
        d_kernel, d_recipe = slice_classes(d_classes, start, size)
        logits = chunk.logits()
        products = [(change.hidden, chunk.kernel), (chunk.hidden, d_kernel)]
        d_product = sum(
            (chunk.project(a, b) for a, b in products if a is not None and b is not None),
            start=jnp.zeros_like(logits.values),
        )
        return jax.tree.map(jnp.add, so_far, _chunk_tangent(logits, stats, d_product, d_recipe))

    return parts.fold(step, jax.tree.map(jnp.zeros_like, stats))


def _chunk_tangent(
    logits: Logits, stats: Statistics, d_product: jax.Array, d_recipe: Moving
) -> Statistics:
    d_values = d_product + d_recipe["values"] if "values" in d_recipe else d_product
    moving = [d_recipe | {"values": d_values}]
    if logits.values.ndim == stats.top.ndim:
        return statistics_tangent((logits,), moving, stats)
    tangent = statistics_tangent((logits,), moving, split_classes(stats, 1))
    return jax.tree.map(lambda v: v.sum(-2), tangent)


def _gradient(wanted: Change, fixed: tuple[Head, Statistics], cotangents: Statistics) -> Change:
    """The transpose of `_tangent`, which writes each chunk of the kernel's gradient in place."""
    head, stats = fixed
    parts, hidden_t = head.in_shards(), jnp.moveaxis(head.hidden, -1, 0)

    def step(so_far: Change, chunk: Head, start: Any, size: int) -> Change:
        logits = chunk.logits()

        def used_tangents(d_product: jax.Array, d_recipe: Moving) -> Statistics:
            tangent = _chunk_tangent(logits, stats, d_product, d_recipe)
            return jax.tree.map(lambda t, c: None if c is None else t, tangent, cotangents)

        zeros = jnp.zeros_like(logits.values), chunk.zeros(wanted).recipe
        slope, of_recipe = jax.vjp(used_tangents, *zeros)[1](cotangents)
        of_hidden, of_kernel = chunk.pull_back(slope, hidden_t)

        def write(whole: jax.Array, part: jax.Array) -> jax.Array:
            if whole.ndim == 0:
                return whole + part
            return lax.dynamic_update_slice_in_dim(
                whole, part.astype(whole.dtype), start, -1, allow_negative_indices=False
            )

        return Change(
            None if so_far.hidden is None else so_far.hidden + of_hidden,
            None if so_far.kernel is None else write(so_far.kernel, of_kernel),
            jax.tree.map(write, so_far.recipe, of_recipe),
        )

    gradients = parts.fold(step, parts.zeros(wanted))
    return jax.tree.map(lambda g, like: g.reshape(like.shape), gradients, head.zeros(wanted))
