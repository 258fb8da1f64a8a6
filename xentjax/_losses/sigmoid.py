"""Both tails of the sigmoid."""

from typing import Any

import jax
import jax.numpy as jnp


def sigmoids(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`σ(x)` and `σ(−x)`, each to full precision, as are their derivatives."""
    e = _decay(x)
    large = 1 / (1 + e)
    return jnp.where(x > 0, large, e * large), jnp.where(x > 0, e * large, large)


@jax.custom_jvp
def sigmoid_losses(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`−log σ(x)` and `−log σ(−x)`: the losses for a target of 1 and of 0."""
    shared = jnp.log1p(_decay(x))
    return shared + jnp.where(x > 0, 0, -x), shared + jnp.where(x > 0, x, 0)


@sigmoid_losses.defjvp
def _sigmoid_losses_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    (x,), (dx,) = primals, tangents
    yes, no = sigmoids(x)
    return sigmoid_losses(x), (-no * dx, yes * dx)


def _decay(x: jax.Array) -> jax.Array:
    """`exp(−|x|)`. Every use selects on `x > 0` alike, so derivatives are right at 0 too."""
    return jnp.exp(jnp.where(x > 0, -x, x))
