"""Sums that a CPU computes without storing their terms."""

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


@jax.custom_jvp
def sum_all(terms: jax.Array) -> jax.Array:
    """`jnp.sum(terms)`."""
    if not isinstance(terms.size, int) or terms.size < 2**14:
        return jnp.sum(terms)
    return lax.platform_dependent(terms, cpu=_sum_in_blocks, default=jnp.sum)


@sum_all.defjvp
def _sum_all_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    return sum_all(*primals), jnp.sum(*tangents)


def _sum_in_blocks(terms: jax.Array) -> jax.Array:
    """Streams blocks of the last axis: long enough to vectorise, short enough to stay accurate."""
    terms = terms.squeeze()
    length = terms.shape[-1]
    local = length // possible_shards(terms, length)
    block = next(size for size in range(min(local, 512), 0, -1) if local % size == 0)
    if block < 16:
        return jnp.sum(terms)
    blocks = terms.reshape(*terms.shape[:-1], length // block, block)
    return jnp.sum(streamed_sum(blocks, terms.ndim))
