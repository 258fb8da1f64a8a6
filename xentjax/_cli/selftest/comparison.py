"""What a check is, and how its error is measured."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Pairs: TypeAlias = list[tuple[Any, Any]]  # what the device gave, and what is right

DTYPES = ("float32", "bfloat16", "float16")


class Check(NamedTuple):
    name: str
    limit: float
    compute: Callable[[], Pairs]

    def error(self) -> float:
        """The largest relative L2 error among the pairs."""
        return max(_error(f64(got), f64(right)) for got, right in self.compute())


def roundings(dtype: str, count: int = 1) -> float:
    """The relative error of `count` roundings to `dtype`, on top of float32 arithmetic."""
    return count * float(jnp.finfo(dtype).eps) / 2 + 2e-6


def f64(values: Any) -> np.ndarray:
    return np.asarray(jax.device_get(values)).astype(np.float64)


def normal(seed: int, shape: tuple[int, ...], dtype: str, size: float = 1.0) -> np.ndarray:
    return (size * np.random.default_rng(seed).standard_normal(shape)).astype(jnp.dtype(dtype))


def _error(got: np.ndarray, right: np.ndarray) -> float:
    """Infinite unless `got` has NaN just where `right` has, and is zero if all of that is."""
    is_nan = np.isnan(right)
    if got.shape != right.shape or (np.isnan(got) != is_nan).any():
        return np.inf
    distance, size = np.linalg.norm((got - right)[~is_nan]), np.linalg.norm(right[~is_nan])
    return float(distance / size if size else np.inf if distance else 0)
