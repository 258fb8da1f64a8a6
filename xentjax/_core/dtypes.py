"""Questions about dtypes."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def is_floating(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a real floating-point type, bfloat16 included."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_half(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a floating-point type narrower than float32."""
    return is_floating(dtype) and np.dtype(dtype).itemsize < 4


def accumulation_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The dtype to compute in: float64 if any of `dtypes` is, else float32."""
    return np.dtype(np.float64 if any(d == np.float64 for d in dtypes) else np.float32)
