"""One answer, shared by all devices, to "is everything finite?"."""

from collections.abc import Hashable, Iterable
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from xentjax._core.trees import PyTree, inexact_leaves

AxisName: TypeAlias = Hashable | tuple[Hashable, ...] | None


def all_finite(tree: PyTree, *, axis_name: AxisName = None) -> Array:
    """Whether no leaf of `tree` holds a NaN or an infinity.

    Args:
        tree: Any pytree. Leaves that are not floating-point count as finite.
        axis_name: Inside `jax.shard_map`, the mesh axes over which the values differ. Every
            device along them gets the same answer.

    Returns:
        A boolean scalar.

    Examples:
        >>> import jax.numpy as jnp, xentjax
        >>> print(xentjax.all_finite({"w": jnp.array([1.0, jnp.inf]), "step": 3}))
        False
    """
    return all_true((jnp.isfinite(leaf) for leaf in inexact_leaves(tree)), axis_name)


def all_true(masks: Iterable[Array], axis_name: AxisName) -> Array:
    """Whether every entry of every mask is true, on every device along `axis_name`."""
    result = jnp.array(True)
    for mask in masks:
        result &= jnp.all(mask)
    if axis_name is None:
        return result
    return lax.psum((~result).astype(jnp.int32), axis_name) == 0
