"""Compensated rounding: steps too small for a half-precision weight add up until they count."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from xentjax._core.dtypes import accumulation_dtype
from xentjax._core.trees import PyTree, is_inexact, map_unzipped
from xentjax._xla import prevent
from xentjax._xla.rounding import round_to


class CompensationState(NamedTuple):
    """What rounding has kept from each half-precision parameter; `None` for the others."""

    residual: PyTree


def compensate_rounding() -> optax.GradientTransformationExtraArgs:
    """Carry what rounding to a half-precision weight loses over to the next step.

    For each float16 or bfloat16 parameter `p`, with a float32 residual `r` that starts at zero:

        update' = round(p + update + r) − p
        r'      = update + r − update'

    So `p + r` follows the path of a float32 weight, and `p` is that path rounded. Updates of other
    parameters pass through, and cost no state. This must come last in a chain, since it has to
    see the very update that is applied. `xentjax.adam` and `xentjax.adamw` include it.

    Returns:
        An optax transformation, whose `update` needs `params`. Compensated updates have the
        promoted dtype of update and parameter.

    Examples:
        >>> import jax.numpy as jnp, optax, xentjax
        >>> tx = optax.chain(optax.sgd(1e-3), xentjax.compensate_rounding())
        >>> weight = jnp.bfloat16(2.0)  # the next value down is 1.992
        >>> state = tx.init(weight)
        >>> for _ in range(125):
        ...     update, state = tx.update(jnp.float32(1.0), state, weight)
        ...     weight = optax.apply_updates(weight, update)
        >>> print(weight)
        1.875
    """

    def init(params: PyTree) -> CompensationState:
        return CompensationState(init_residuals(params, jnp.float32))

    def update(
        updates: PyTree, state: CompensationState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, CompensationState]:
        def update_leaf(step: Any, residual: Any, param: Any) -> tuple[Any, Any]:
            if step is None or residual is None:
                return step, residual
            return compensate(step, residual, param, jnp.result_type(step))

        updates, residual = map_unzipped(update_leaf, 2, updates, state.residual, params)
        return updates, CompensationState(residual)

    return optax.GradientTransformationExtraArgs(init, update)


def init_residuals(params: PyTree, dtype: DTypeLike) -> PyTree:
    """Zeros for each float16 or bfloat16 parameter, and `None` for the others."""

    def init_leaf(param: Any) -> Array | None:
        is_half = is_inexact(param) and jnp.result_type(param) in (jnp.float16, jnp.bfloat16)
        return prevent.replicated_zeros(param, dtype) if is_half else None

    return jax.tree.map(init_leaf, params)


def compensate(
    step: Array, residual: Array, param: Array | None, grad_dtype: DTypeLike
) -> tuple[Array, Array]:
    """The update that takes `param` nearest to `param + residual + step`, and the float32 rest."""
    if param is None:
        raise ValueError(
            "Compensated rounding of float16 and bfloat16 parameters needs their values: call "
            "tx.update(grads, opt_state, params). To do without, pass compensate=False to Adam."
        )
    same = grad_dtype == param.dtype
    update_dtype = param.dtype if same else accumulation_dtype(grad_dtype, param.dtype)
    return _compensate(step, residual, param, update_dtype)


@jax.jit(static_argnums=3)
def _compensate(
    step: Array, residual: Array, param: Array, update_dtype: DTypeLike
) -> tuple[Array, Array]:
    start = jnp.where(jnp.isinf(param), 0, param).astype(jnp.float32)  # a mask of −inf stays one
    wanted = step.astype(jnp.float32) + residual.astype(jnp.float32)
    update = moved = round_to(start + wanted, param.dtype) - start
    if update_dtype == param.dtype:
        # A step as large as the weight may not fit a half update. Follow what will be applied.
        update = round_to(update, param.dtype)
        moved = round_to(start + update, param.dtype) - start
    return update.astype(update_dtype), wanted - moved
