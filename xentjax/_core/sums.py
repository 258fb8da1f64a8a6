"""Sums that a CPU computes accurately, and without storing their terms."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xentjax._core.meshes import possible_shards


def sum_and_count(terms: jax.Array, flags: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Sums `terms` and counts `flags` over `axis`, in one kernel with their computation.

    On a CPU, XLA stores the input of an ordinary reduction first, but not that of one with two
    results. It vectorises the latter if only one of them is a float.
    """
    zeros = terms.dtype.type(0), np.int32(0)
    return lax.reduce(
        (terms, flags.astype(jnp.int32)), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), [axis]
    )


def streamed_sum(terms: jax.Array, axis: int) -> jax.Array:
    """`sum_and_count` for when only the sum is wanted."""
    total, nonzero = sum_and_count(terms, terms != 0, axis)
    return jnp.where(nonzero > 0, total, 0)  # an unused count would be optimised away


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def sum_over(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """`jnp.sum(terms, axes)`, which on a CPU would add up to 32 terms per axis in one sequence."""
    return lax.platform_dependent(
        terms, cpu=lambda t: _axis_by_axis(t, axes), default=lambda t: jnp.sum(t, axes)
    )


@sum_over.defjvp
def _sum_over_jvp(
    axes: tuple[int, ...], primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> Any:
    return sum_over(primals[0], axes), jnp.sum(tangents[0], axes)


def sum_all(terms: jax.Array) -> jax.Array:
    return sum_over(terms, tuple(range(terms.ndim)))


def _axis_by_axis(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    if isinstance(terms.size, int) and terms.size >= 2**14 and terms.ndim - 1 in axes:
        terms = _shorten_last_axis(terms, axes)
    for count, axis in enumerate(sorted(axes, reverse=True)):
        # The barrier stops XLA from joining the reductions again.
        terms = jnp.sum(lax.optimization_barrier(terms) if count else terms, axis)
    return terms


def _shorten_last_axis(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Streams blocks of it: long enough to vectorise, and short enough to stay accurate."""
    first = terms.ndim - 1
    while math.prod(terms.shape[first:]) < 64 and first - 1 in axes:
        first -= 1
    leading, length = terms.shape[:first], math.prod(terms.shape[first:])
    local = length // possible_shards(terms, length, smallest=32)
    block = next(size for size in range(min(local, 512), 0, -1) if local % size == 0)
    if block < 16:
        return terms
    sums = streamed_sum(terms.reshape(*leading, length // block, block), first + 1)
    return jnp.expand_dims(sums, tuple(range(first + 1, terms.ndim)))
