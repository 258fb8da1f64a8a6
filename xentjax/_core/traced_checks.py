"""Checks on traced values, which cannot raise: a bad value gives NaN, which can be explained."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify

from xentjax._core import marks
from xentjax._core.compiled import compiled
from xentjax._core.dormant_check import with_dormant_check
from xentjax._core.dtypes import accumulation_dtype


def nan_where(bad: Array) -> Array:
    """A float32 factor: NaN where `bad`, and 1 elsewhere."""
    # Selected as bits, because a NaN constant would trip `jax_debug_nans` on good values too.
    nan, one = np.array([np.nan, 1], np.float32).view(np.int32)
    return jax.lax.bitcast_convert_type(jnp.where(bad, nan, one), jnp.float32)


def checked_option(value: Array, is_valid: Array, requirement: str) -> Array:
    """`value` in at least float32, or NaN unless it `is_valid`.

    `diagnose` and `checkify` quote the `requirement`, a clause such as "`gamma` must be positive".
    """
    with jax.named_scope(marks.OPTION_CHECK + requirement):
        factor = _flag_bad_option(jax.lax.stop_gradient(value), is_valid, requirement)
    dtype = accumulation_dtype(value.dtype)
    return value.astype(dtype) * factor.astype(dtype)


@functools.partial(compiled, static_argnums=2)
def _flag_bad_option(value: Array, is_valid: Array, requirement: str) -> Array:
    return with_dormant_check(nan_where(~is_valid), _checker(requirement), is_valid, value)


@functools.cache  # one function per message, so that equal programs compare equal
def _checker(requirement: str) -> functools.partial[None]:
    return functools.partial(_check, requirement + ", got {value}.")


def _check(message: str, is_valid: Array, value: Array) -> None:
    checkify.debug_check(is_valid.all(), message, value=value)
