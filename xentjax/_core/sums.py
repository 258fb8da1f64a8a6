"""Sums that a CPU computes accurately, and without storing their terms."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xentjax._core.meshes import possible_shards

_RUN = 16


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
    return jnp.where(nonzero >= 0, total, 0)  # always true, but XLA would drop an unused count


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def sum_over(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """`jnp.sum(terms, axes)`, which on a CPU can be off by hundreds of epsilons."""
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
    for axis in sorted(axes, reverse=True):
        terms = _in_runs(terms, axis)
    return terms


def _in_runs(terms: jax.Array, axis: int) -> jax.Array:
    """Sums over `axis`, a short run at a time. The barriers stop XLA from joining the runs."""
    before, length, after = terms.shape[:axis], terms.shape[axis], terms.shape[axis + 1 :]
    if isinstance(length, int) and length > 2 * _RUN:
        shards = possible_shards(terms, length, smallest=1)
        terms = terms.reshape(*before, shards, length // shards, *after)
        while (length := terms.shape[axis + 1]) > _RUN:
            padding = [(0, -length % _RUN * (i == axis + 1)) for i in range(terms.ndim)]
            runs = jnp.pad(terms, padding).reshape(
                *before, shards, -(-length // _RUN), _RUN, *after
            )
            terms = lax.optimization_barrier(runs.sum(axis + 2))
        terms = lax.optimization_barrier(terms.sum(axis + 1))
    return lax.optimization_barrier(terms.sum(axis))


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
