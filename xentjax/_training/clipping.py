"""Clipping by the global norm, over the whole range of every dtype."""

import functools
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from xentjax._core.dtypes import accumulation_dtype
from xentjax._core.traced_checks import checked_option, nan_where
from xentjax._core.trees import PyTree, inexact_leaves, map_inexact
from xentjax._training.finite import AxisName
from xentjax._training.numerics import safe_sqrt
from xentjax._xla.reductions import uncopied


def clip_by_global_norm(
    max_norm: ArrayLike, *, axis_name: AxisName = None
) -> optax.GradientTransformationExtraArgs:
    """Scale all gradients by one factor, so that their joint L2 norm is at most `max_norm`.

        grads × min(1, max_norm / ‖grads‖)

    This holds for all finite gradients, even if their norm is too large for float32. A NaN or
    an infinity anywhere makes every result NaN, for `skip_nonfinite` to see.

    Args:
        max_norm: The largest norm that passes unchanged.
        axis_name: Inside `jax.shard_map`, the mesh axes over which gradients are split. A leaf
            that is the same along one of them counts once. That needs `check_vma`, the default;
            without it, every leaf is taken to be split.

    Returns:
        An optax transformation without state. Each gradient keeps its dtype.

    Examples:
        >>> import jax.numpy as jnp, xentjax
        >>> tx = xentjax.clip_by_global_norm(1.0)
        >>> grads = jnp.array([240, 320], jnp.float16)
        >>> print(tx.update(grads, tx.init(grads))[0])
        [0.6 0.8]
    """
    if isinstance(max_norm, numbers.Real) and not float(max_norm) >= 0:
        raise ValueError(f"max_norm must be at least 0, not {max_norm}.")
    is_sequence = isinstance(axis_name, tuple | list)
    axes: Any = () if axis_name is None else axis_name if is_sequence else (axis_name,)

    def update(
        updates: PyTree, state: optax.EmptyState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.EmptyState]:
        leaves = inexact_leaves(updates)
        if not leaves:
            return updates, state
        shift, norm = _shifted_norm(leaves, tuple(axes))
        limit = jnp.asarray(max_norm, norm.dtype)
        if isinstance(max_norm, Array):
            limit = checked_option(limit, limit >= 0, "max_norm must be at least 0")
        fits = (norm / shift <= limit) & jnp.isfinite(norm)
        # Two factors, applied in turn: their product can underflow.
        first = jnp.where(fits, 1, shift)
        second = jnp.where(fits, 1, limit / jnp.where(fits, 1, norm))
        second *= nan_where(~jnp.isfinite(norm)).astype(norm.dtype)

        first, second = uncopied(first), uncopied(second)

        def clip(grad: Array) -> Array:
            dtype = grad.dtype if jnp.iscomplexobj(grad) else norm.dtype
            clipped = grad.astype(dtype) * first.astype(dtype) * second.astype(dtype)
            return clipped.astype(grad.dtype)

        return map_inexact(clip, updates), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)


def _shifted_norm(leaves: list[Array], axes: tuple[Hashable, ...]) -> tuple[Array, Array]:
    """A power of two that brings the largest entry near 1, and the norm times that power."""
    dtype = accumulation_dtype(*(leaf.real.dtype for leaf in leaves))
    reals = [(jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(dtype) for x in leaves]
    largest = jnp.stack([abs(lax.stop_gradient(x)).max(initial=0) for x in reals]).max()
    _, exponent = jnp.frexp(lax.pmax(largest, axes) if axes else largest)
    bound = jnp.finfo(dtype).maxexp - 2
    shift = uncopied(jnp.ldexp(jnp.ones((), dtype), jnp.clip(-exponent, -bound, bound)))

    # One collective for each way of splitting, however many leaves there are.
    sums: dict[tuple[Hashable, ...], list[Array]] = {}
    for x in reals:
        split = tuple(axis for axis in axes if _differs_along(x, axis))
        sums.setdefault(split, []).append(jnp.sum(jnp.square(x * shift)))
    parts = {split: jnp.stack(terms).sum() for split, terms in sums.items()}
    totals = (lax.psum(part, split) if split else part for split, part in parts.items())
    return shift, safe_sqrt(functools.reduce(jnp.add, totals))


def _differs_along(x: Array, axis: Hashable) -> bool:
    def varies(value: Array) -> bool:
        return axis in jax.typeof(value).manual_axis_type.varying

    is_tracked = varies(lax.axis_index(axis))  # not under vmap, or with check_vma=False
    return varies(x) or not is_tracked
