"""Arithmetic that holds over a dtype's whole range."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from xentjax._core.dtypes import is_half


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """`dtype`, or float32 if it is narrower than that."""
    return np.dtype(np.float32 if is_half(dtype) else dtype)


def widen(x: Array) -> Array:
    """`x` in at least float32."""
    return x.astype(wide_dtype(x.dtype))


def safe_scales(largest: Array) -> tuple[Array, Array]:
    """A power of two that makes `largest` safe to square and sum, and its reciprocal."""
    exponent = jnp.finfo(largest.dtype).maxexp  # in float32, this leaves 2**-46 to 2**48
    limit, shift = 2.0 ** (exponent // 4), 2.0 ** (exponent * 5 // 8)

    def choose(if_huge: float, if_tiny: float) -> Array:
        usual = jnp.ones_like(largest)
        return jnp.where(largest > limit, if_huge, jnp.where(largest < 1 / limit, if_tiny, usual))

    return choose(1 / shift, shift), choose(shift, 1 / shift)


@jax.custom_jvp
def hypot(a: Array, b: Array) -> Array:
    """`sqrt(a² + b²)` without overflow or underflow, and with slope 0 at the origin.

    Unlike `jnp.hypot` it has no division, which would be the slowest part of an Adam step.
    """
    scale, unscale = safe_scales(jnp.maximum(jnp.abs(a), jnp.abs(b)))
    return jnp.sqrt(jnp.square(a * scale) + jnp.square(b * scale)) * unscale


@hypot.defjvp
def _hypot_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    length = hypot(a, b)
    divisor = jnp.where(length == 0, 1, length)
    return length, a / divisor * da + b / divisor * db


def safe_sqrt(x: Array) -> Array:
    """`sqrt(x)`, with slope 0 where it would be infinite."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))
