"""Arithmetic whose plain form gives NaN at the edges, in its value or its derivative."""

from typing import Any

import jax
import jax.numpy as jnp


def keep(live: jax.Array | None, values: jax.Array) -> jax.Array:
    """`values`, with exactly zero value and derivative where `live` is false."""
    return values if live is None else jnp.where(live, values, 0)


def weigh(weight: jax.Array | None, value: jax.Array) -> jax.Array:
    """`weight × value`, where zero weight on an infinite value gives 0. A NaN stays NaN."""
    if weight is None:
        return value
    return weight * jnp.where((weight == 0) & jnp.isinf(value), 0, value)


@jax.custom_jvp
def divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a / b`. JAX's own derivative squares `b`, which underflows for a tiny one."""
    return a / b


@divide.defjvp
def _divide_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> Any:
    (a, b), (da, db) = primals, tangents
    ratio = divide(a, b)
    return ratio, (da - ratio * db) / b
