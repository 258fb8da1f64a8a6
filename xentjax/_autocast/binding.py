"""Apply an equation in other dtypes than it was traced with."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from xentjax._autocast.rules import FLOAT32, dtype_of, is_adjustable
from xentjax._jaxpr import walker
from xentjax._xla import prevent


def bind_in(dtype: np.dtype, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    changes: dict[str, Any] = {}
    if "preferred_element_type" in eqn.params:
        changes["preferred_element_type"] = dtype
        if dtype != FLOAT32 or dtype_of(eqn.invars[0]) != FLOAT32:
            changes["precision"] = None  # it may name an algorithm for the traced dtype
    if eqn.params.get("out_dtype") is not None:
        changes["out_dtype"] = dtype
    return walker.bind(eqn, cast(operands, [dtype] * len(operands)), **changes)


def unrounded(half: np.dtype, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """A product of operands in `half` with a float32 result, and a backward pass in `half`."""

    @jax.custom_jvp
    def product(*operands: Any) -> Any:
        return float32_product(eqn, *operands)[0]

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        terms = [
            bind_in(half, eqn, [*primals[:i], tangent, *primals[i + 1 :]])[0].astype(FLOAT32)
            for i, tangent in enumerate(tangents[:2])
            if not isinstance(tangent, SymbolicZero)
        ]
        return product(*primals), sum(terms[1:], terms[0])

    product.defjvp(rule, symbolic_zeros=True)
    return [product(*cast(operands, [half] * len(operands)))]


def float32_product(eqn: JaxprEqn, left: Any, *others: Any) -> list[Any]:
    """The product `eqn` of half-precision operands, with a float32 result."""
    changes = {"precision": None, "preferred_element_type": FLOAT32}
    if eqn.primitive.name != "dot_general":
        return walker.bind(eqn, [left, *others], **changes)
    (summed, right_summed), (batch, right_batch) = eqn.params["dimension_numbers"]
    free = [axis for axis in range(left.ndim) if axis not in (*batch, *summed)]
    left = prevent.folded_transpose(jax.lax.transpose(left, (*batch, *free, *summed)))
    axes = tuple(range(left.ndim))
    numbers = (axes[len(batch) + len(free) :], right_summed), (axes[: len(batch)], right_batch)
    return walker.bind(eqn, [left, *others], dimension_numbers=numbers, **changes)


def cast(values: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
    """Each value in its dtype, if both are among those that `autocast` adjusts."""
    return [
        _convert(value, new) if is_adjustable(old) and is_adjustable(new) and old != new else value
        for value, old, new in zip(values, dtypes_of(values), dtypes, strict=True)
    ]


def _convert(value: Any, dtype: np.dtype) -> Any:
    # At the edge of `jax.sharding.auto_axes`, a value's mesh differs from its equation's.
    own, current = jax.typeof(value).sharding.mesh, jax.sharding.get_abstract_mesh()
    if own.empty or current.empty or own.manual_axes != current.manual_axes:
        return jax.lax.convert_element_type(value, dtype)
    with jax.sharding.use_abstract_mesh(own):
        return jax.lax.convert_element_type(value, dtype)


def dtypes_of(values: Sequence[Any]) -> list[Any]:
    avals = map(jax.typeof, values)
    return [aval.dtype if type(aval) is jax.core.ShapedArray else None for aval in avals]
