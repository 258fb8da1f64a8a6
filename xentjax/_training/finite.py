"""One answer, shared by all devices, to "is everything finite?"."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xentjax._core import marks
from xentjax._core.trees import PyTree, inexact_leaves
from xentjax._training.numerics import widen

AxisName: TypeAlias = Hashable | tuple[Hashable, ...] | None

_WORTH_SEVERAL_THREADS = 2**16  # entries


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
    finite = _all([jnp.array(True), *map(_is_finite, inexact_leaves(tree))])
    if axis_name is None:
        return finite
    return lax.psum((~finite).astype(jnp.int32), axis_name) == 0


@marks.marked(marks.FINITE_CHECK)
@jax.jit
def _all(flags: list[Array]) -> Array:
    # XLA's CPU backend would copy a chain of `&`, or a plain reduction, into each kernel that reads
    # the result, and compile in a time quadratic in the leaves. It leaves a paired reduction alone.
    pair: Any = (jnp.stack(flags),) * 2
    pair = lax.reduce(pair, (True, True), _pairwise(lax.bitwise_and), [0])
    return jnp.stack(pair).all()


@jax.jit
def _is_finite(x: Array) -> Array:
    if x.size <= 1 or jnp.iscomplexobj(x):
        return _is_finite_plain(x)
    x = lax.stop_gradient(x)
    return lax.platform_dependent(x, cpu=_is_finite_on_cpu, default=_is_finite_plain)


def _is_finite_plain(x: Array) -> Array:
    return jnp.isfinite(x).all()


def _is_finite_on_cpu(x: Array) -> Array:
    """The same, tested while `x` is computed and without storing anything of its size.

    XLA's CPU backend writes out the input of a plain reduction, but fuses that of a reduction with
    two operands. It vectorises integers best, and as integers NaN and inf are the largest floats.
    """
    x = widen(x)
    bits = lax.bitcast_convert_type(jnp.abs(x), f"int{8 * x.dtype.itemsize}")
    zero = np.zeros((), bits.dtype)

    def largest(pair: Any, first_axis: int) -> Any:
        axes = range(first_axis, pair[0].ndim)
        return lax.reduce(pair, (zero, zero), _pairwise(lax.max), axes)

    pair = (bits, bits)
    if x.ndim > 1 and x.size >= _WORTH_SEVERAL_THREADS:
        pair = largest(pair, first_axis=1)  # threads share the axis that is kept
    return lax.max(*largest(pair, first_axis=0)) < np.array(np.inf, x.dtype).view(bits.dtype)


def _pairwise(combine: Callable[[Array, Array], Array]) -> Callable[[Any, Any], Any]:
    return lambda a, b: (combine(a[0], b[0]), combine(a[1], b[1]))
