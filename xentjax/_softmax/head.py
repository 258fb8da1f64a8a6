"""The statistics of `hidden @ kernel + bias`, computed a chunk of classes at a time.

Chunking the classes, not the tokens, finishes each part of the kernel's gradient in one matmul.
Only the far smaller gradient of `hidden` is then accumulated, in float32.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from xentjax._core.linear_map import linear_map
from xentjax._core.meshes import varying_like
from xentjax._core.tangents import nonzero
from xentjax._softmax.logits import Logits
from xentjax._softmax.statistics import (
    Statistics,
    finish,
    merge_shards,
    shards_of,
    statistics_tangent,
    summarize,
)
from xentjax._softmax.summary import merge_pair, nothing

Moving = list[jax.Array | None]  # one entry per array of a `Head`; None if it is not differentiated


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    hidden: jax.Array  # [..., width]
    kernel: jax.Array  # [width, classes]
    recipe: Logits  # for the bias, to which each chunk's product is added
    chunk_size: int = dataclasses.field(metadata={"static": True})
    precision: Any = dataclasses.field(metadata={"static": True})

    def in_shards(self) -> Self:
        """With the classes as `[shards, classes / shards]`, so that slicing never gathers them."""
        shards = shards_of(self.recipe, self.kernel)
        if shards == 1:  # XLA would copy the kernel to give it an axis of size 1
            return dataclasses.replace(self, recipe=self.recipe.replace(shards=1))
        recipe = _split(self.recipe, shards).replace(axis=self.hidden.ndim, shards=1)
        size = -(-self.chunk_size // shards)
        return dataclasses.replace(
            self, kernel=_split(self.kernel, shards), recipe=recipe, chunk_size=size
        )

    @property
    def is_split(self) -> bool:
        return self.kernel.ndim == 3

    def split(self, tree: Any) -> Any:
        """Arrays with classes last, in the shape that `in_shards` gave this head's."""
        return _split(tree, self.kernel.shape[1]) if self.is_split else tree

    def chunk(self, start: Any, size: int) -> Self:
        # Tied to `start`, or jax 0.10 converts a whole bfloat16 kernel to float32 ahead of a loop.
        kernel, start = lax.optimization_barrier((self.kernel, start))
        kernel, recipe = _slice((kernel, self.recipe), start, size)
        if recipe.class_mask is not None:  # a NaN in a dropped class must not reach `hidden`
            used = recipe.class_mask.any(tuple(range(self.hidden.ndim - 1)))
            kernel = jnp.where(used[None], kernel, 0)
        return dataclasses.replace(self, kernel=kernel, recipe=recipe)

    def logits(self) -> Logits:
        return self.recipe.replace(
            values=self.project(self.hidden, self.kernel) + self.recipe.values
        )

    def project(self, hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        return self.matmul("...w,wc->...c", hidden, kernel)

    def matmul(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        # jax 0.10's CPU backend fails if it folds a transposition of `a` into a bfloat16 matmul.
        a, b = lax.optimization_barrier(a.astype(self.hidden.dtype)), b.astype(self.hidden.dtype)
        return jnp.einsum(
            subscripts.replace("c", "sc") if self.is_split else subscripts,
            a,
            b,
            precision=self.precision,
            preferred_element_type=self.recipe.dtype,
        )

    def fold(self, step: Callable[[Any, Self, Any, int], Any], carry: Any) -> Any:
        """Calls `carry = step(carry, chunk, start, size)` for each chunk."""
        carry, classes = varying_like(carry, self), self.kernel.shape[-1]
        size = min(self.chunk_size, classes)
        count, left_over = divmod(classes, size)

        def visit(carry: Any, start: Any, size: int) -> Any:
            return step(carry, self.chunk(start, size), start, size)

        if left_over:  # first, so that the loop writes straight into the result's buffer
            carry = visit(carry, count * size, left_over)
        starts = jnp.arange(count, dtype=jnp.int32) * size
        return lax.scan(lambda carry, start: (visit(carry, start, size), None), carry, starts)[0]


@jax.custom_jvp
def head_statistics(head: Head) -> Statistics:
    parts = varying_like(head, head).in_shards()
    like = jax.eval_shape(lambda parts: summarize(parts.chunk(0, 1).logits()), parts)
    summary = parts.fold(
        lambda so_far, chunk, *_: merge_pair(so_far, summarize(chunk.logits())),
        jax.tree.map(lambda v, fill: jnp.full(v.shape, fill), like, nothing(like)),
    )
    if parts.is_split:
        summary = merge_shards(summary, head.recipe.axis)
    return finish(summary, head.recipe.live, head.recipe.axis_name)


@functools.partial(head_statistics.defjvp, symbolic_zeros=True)
def _head_statistics_jvp(
    primals: tuple[Head], tangents: tuple[Head]
) -> tuple[Statistics, Statistics]:
    (head,), known = primals, head_statistics(*primals)
    d_hidden, *others = nonzero(tangents)
    # Widened first, so that its cotangent is summed over devices before it is rounded.
    moving = [None if d_hidden is None else d_hidden.astype(head.recipe.dtype), *others]
    transposed = functools.partial(_gradient, tuple(t is not None for t in moving))
    tangent = linear_map(_tangent, transposed, *varying_like(((head, known), moving), head))
    if head.recipe.axis_name is not None:
        tangent = lax.psum(tangent, head.recipe.axis_name)
    return known, tangent


def _tangent(fixed: tuple[Head, Statistics], moving: Moving) -> Statistics:
    parts, known = fixed[0].in_shards(), fixed[1]
    d_hidden, d_classes = moving[0], parts.split(moving[1:])

    @functools.partial(jax.checkpoint, static_argnums=3, prevent_cse=False)
    def step(so_far: Statistics, chunk: Head, start: Any, size: int) -> Statistics:
        d_kernel, *d_recipe = _slice(d_classes, start, size)
        logits = chunk.logits()
        products = [(d_hidden, chunk.kernel), (chunk.hidden, d_kernel)]
        d_product = sum(
            (chunk.project(a, b) for a, b in products if a is not None and b is not None),
            start=jnp.zeros_like(logits.values),
        )
        return jax.tree.map(jnp.add, so_far, _chunk_tangent(logits, known, d_product, d_recipe))

    return parts.fold(step, jax.tree.map(jnp.zeros_like, known))


def _chunk_tangent(
    logits: Logits, known: Statistics, d_product: jax.Array, d_recipe: Moving
) -> Statistics:
    d_bias, *d_options = d_recipe
    d_values = d_product if d_bias is None else d_product + d_bias
    if logits.values.ndim == known.top.ndim:
        return statistics_tangent((logits,), [d_values, *d_options], known)
    tangent = statistics_tangent((logits,), [d_values, *d_options], _split(known, 1))
    return jax.tree.map(lambda v: v.sum(-2), tangent)


def _gradient(
    moves: tuple[bool, ...], fixed: tuple[Head, Statistics], cotangents: Moving
) -> Moving:
    """The transpose of `_tangent`, which writes each chunk of the kernel's gradient in place."""
    head, known = fixed
    parts = head.in_shards()

    hidden_t = jnp.moveaxis(head.hidden, -1, 0)

    def zeros(like: Head) -> Moving:
        hidden, *others = jax.tree.leaves(like)
        arrays = [hidden.astype(like.recipe.dtype), *others]
        return [
            jnp.zeros_like(array) if move else None
            for array, move in zip(arrays, moves, strict=True)
        ]

    def step(so_far: Moving, chunk: Head, start: Any, size: int) -> Moving:
        logits = chunk.logits()

        def used_tangents(d_product: jax.Array, d_recipe: Moving) -> Moving:
            tangents = jax.tree.leaves(_chunk_tangent(logits, known, d_product, d_recipe))
            return [None if c is None else t for t, c in zip(tangents, cotangents, strict=True)]

        _, pullback = jax.vjp(used_tangents, jnp.zeros_like(logits.values), zeros(chunk)[2:])
        slope, of_recipe = pullback(cotangents)
        unit = _unit(slope) if chunk.hidden.dtype == jnp.float16 else 1.0
        of_hidden = chunk.matmul("...c,wc->...w", slope / unit, chunk.kernel) * unit
        of_kernel = chunk.matmul("w...,...c->wc", hidden_t, slope / unit) * unit

        def write(whole: jax.Array | None, part: jax.Array) -> jax.Array | None:
            if whole is None or whole.ndim == 0:
                return None if whole is None else whole + part
            return lax.dynamic_update_slice_in_dim(
                whole, part.astype(whole.dtype), start, -1, allow_negative_indices=False
            )

        total = None if so_far[0] is None else so_far[0] + of_hidden
        return [total, *map(write, so_far[1:], [of_kernel, *of_recipe])]

    gradients = parts.fold(step, zeros(parts))
    return [
        None if g is None else g.reshape(array.shape)
        for g, array in zip(gradients, jax.tree.leaves(head), strict=True)
    ]


def _unit(slope: jax.Array) -> jax.Array:
    """A power of two that puts the largest slope near 2⁸, where float16 has room on both sides."""
    _, exponent = jnp.frexp(jnp.max(jnp.abs(lax.stop_gradient(slope)), initial=0))
    return jnp.ldexp(jnp.ones((), slope.dtype), jnp.maximum(exponent, -100) - 8)


def _split(tree: Any, shards: int) -> Any:
    def one(array: jax.Array) -> jax.Array:
        if array.ndim == 0:
            return array
        *leading, classes = array.shape
        return (
            array[..., None] if classes == 1 else array.reshape(*leading, shards, classes // shards)
        )

    return jax.tree.map(one, tree)


def _slice(tree: Any, start: Any, size: int) -> Any:
    def one(array: jax.Array) -> jax.Array:
        if array.ndim == 0 or array.shape[-1] == 1:
            return array
        return lax.dynamic_slice_in_dim(array, start, size, -1, allow_negative_indices=False)

    return jax.tree.map(one, tree)
