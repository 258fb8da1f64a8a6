"""Helpers for `custom_jvp` rules that take symbolic zeros."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


def nonzero(tangents: Any) -> list[jax.Array | None]:
    """The tangents as a flat list, with None for those known to be zero."""
    return [None if isinstance(t, SymbolicZero) else t for t in jax.tree.leaves(tangents)]


def linearized(
    function: Callable[..., Any], primals: Any, tangents: list[jax.Array | None]
) -> tuple[Any, Any]:
    """`jax.jvp` for tangents as `nonzero` gives them."""
    leaves, structure = jax.tree.flatten(primals)

    def of_moving(moving: list[jax.Array | None]) -> Any:
        chosen = [leaf if m is None else m for leaf, m in zip(leaves, moving, strict=True)]
        return function(*jax.tree.unflatten(structure, chosen))

    moving = [None if t is None else leaf for leaf, t in zip(leaves, tangents, strict=True)]
    return jax.jvp(of_moving, (moving,), (tangents,))
