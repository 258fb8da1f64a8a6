"""How the elementwise pass that writes a gradient is run."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xentjax._core.tangents import nonzero
from xentjax._softmax.logits import Logits
from xentjax._softmax.summary import FEW


def tangent_of(
    rule: Callable[..., Any], primals: tuple[Logits, ...], tangents: Any, *others: Any
) -> Any:
    """Calls `rule(primals, tangents, *others)` so that reverse mode keeps its arguments alone."""
    recomputed = jax.checkpoint(lambda *arguments: vectorized(rule, *arguments), prevent_cse=False)
    return recomputed(primals, nonzero(tangents), *others)


def vectorized(function: Callable[..., Any], primals: tuple[Logits, ...], *others: Any) -> Any:
    """Calls `function(primals, *others)`, on a CPU with few classes moved from last to first.

    A CPU cannot vectorise over a short last axis, but transposes the gradient quickly.
    """
    axis, shape = primals[0].axis, primals[0].values.shape
    if not (0 < axis == len(shape) - 1 and shape[axis] <= FEW):
        return function(primals, *others)

    def with_classes_first(*arguments: Any) -> Any:
        primals, *others = _held(_move(axis, 0, arguments))
        result = function(tuple(logits.replace(axis=0) for logits in primals), *others)
        return _move(0, axis, _held(result))

    return lax.platform_dependent(primals, *others, cpu=with_classes_first, default=function)


def _move(source: int, destination: int, tree: Any) -> Any:
    return jax.tree.map(lambda v: jnp.moveaxis(v, source, destination) if v.ndim else v, tree)


def _held(tree: Any) -> Any:
    """Stops XLA from undoing the move."""
    return jax.tree.map(lambda v: lax.optimization_barrier(v) if v.shape[:1] > (1,) else v, tree)
