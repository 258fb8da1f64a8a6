"""Rounding to float16 and bfloat16 that the compiler cannot skip.

XLA may drop a cast to a narrow dtype that is cast straight back, as "excess precision". Code
that needs to know what the cast loses, or whether it overflows, asks here instead.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from xentjax._core.dtypes import is_half

_FLOAT16_SMALLEST_NORMAL = 2.0**-14
_FLOAT16_SUBNORMAL_SPACING = 2.0**-24


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_to(x: Array, dtype: DTypeLike) -> Array:
    """The value of the half `dtype` nearest to float32 `x`, still as float32. Its slope is 1."""
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(x, info.nexp, info.nmant)
    if dtype != jnp.float16:
        return rounded
    # reduce_precision flushes subnormals, which in float16 are ordinary sizes for a weight.
    subnormal = jnp.round(x / _FLOAT16_SUBNORMAL_SPACING) * _FLOAT16_SUBNORMAL_SPACING
    return jnp.where(jnp.abs(x) < _FLOAT16_SMALLEST_NORMAL, subnormal, rounded)


round_to.defjvp(lambda dtype, primals, tangents: (round_to(primals[0], dtype), tangents[0]))


@jax.custom_jvp
def pinned(x: Array) -> Array:
    """`x`, with the same digits for all its readers.

    XLA may otherwise compute it anew for each of them, and round it for some but not for others.
    """
    return lax.optimization_barrier(x)


pinned.defjvp(lambda primals, tangents: (pinned(primals[0]), tangents[0]))


def dither(count: Array, stream: int) -> Array:
    """The 32 bits that decide the stochastic roundings of step `count` in one of three streams.

    They are the fractional part of `count` times an irrational number. Such a sequence covers
    [0, 1) evenly over any run of steps, so rounding errors cancel where independent draws would
    let them add up as a random walk. It needs no key, and does not depend on the sharding.
    """
    fraction = ((5**0.5 - 1) / 2, 2**0.5 - 1, 3**0.5 - 1)[stream]
    return count.astype(jnp.uint32) * np.uint32(int(fraction * 2**32) | 1)


def store_as(x: Array, dtype: DTypeLike, bits: Array) -> Array:
    """`x` cast to `dtype`, saturating. A half dtype is rounded to stochastically."""
    x = saturate(x, dtype)
    if is_half(dtype):
        x = _round_stochastically(x.astype(jnp.float32), dtype, bits)
    return x.astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round_stochastically(x: Array, dtype: DTypeLike, bits: Array) -> Array:
    """One of `x`'s two neighbours in `dtype`, such that the mean over `bits` is `x`."""
    dropped = 23 - jnp.finfo(dtype).nmant
    raised = lax.bitcast_convert_type(x, jnp.uint32) + (bits >> (32 - dropped))
    rounded = lax.bitcast_convert_type(raised >> dropped << dropped, jnp.float32)
    if dtype == jnp.float16:
        offset = (bits >> 19).astype(jnp.float32) / 2**13  # 13 bits, so that the sum is exact
        units = jnp.floor(jnp.abs(x) / _FLOAT16_SUBNORMAL_SPACING + offset)
        subnormal = jnp.copysign(units * _FLOAT16_SUBNORMAL_SPACING, x)
        rounded = jnp.where(jnp.abs(x) < _FLOAT16_SMALLEST_NORMAL, subnormal, rounded)
    return jnp.where(jnp.isnan(x), x, rounded)  # a carry out of a NaN's bits would make it zero


_round_stochastically.defjvp(
    lambda dtype, primals, tangents: (
        _round_stochastically(primals[0], dtype, primals[1]),
        tangents[0],
    )
)


def saturate(x: Array, dtype: DTypeLike) -> Array:
    """`x` with its finite entries clipped to the range of `dtype`, if real. Infinities stay."""
    largest = float(jnp.finfo(dtype).max)
    if jnp.iscomplexobj(x) or largest >= float(jnp.finfo(x.dtype).max):
        return x
    return jnp.where(jnp.isinf(x), x, jnp.clip(x, -largest, largest))


def overflow_as(x: Array, dtype: DTypeLike) -> Array:
    """An array that is finite exactly where `x`, cast to `dtype`, would be."""
    if dtype not in (jnp.float16, jnp.bfloat16):
        return x.astype(dtype)
    info = jnp.finfo(dtype)
    return lax.reduce_precision(x.astype(jnp.float32), info.nexp, info.nmant)
