"""Tangents of `Logits`, for `custom_jvp` rules that take symbolic zeros."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.custom_derivatives import SymbolicZero

from xentjax._softmax.logits import Logits

Moving: TypeAlias = dict[str, jax.Array]  # the tangent of each differentiated field, by its name


def nonzero(tangent: Any) -> jax.Array | None:
    return None if isinstance(tangent, SymbolicZero) else tangent


def moving_fields(tangent: Logits) -> Moving:
    return {name: t for name, t in vars(tangent).items() if isinstance(t, jax.Array)}


def linearized(
    function: Callable[..., Any], primals: Sequence[Logits], tangents: Sequence[Moving]
) -> tuple[Any, Any]:
    """`jax.jvp` of `function(*primals)` in the moving fields alone."""

    def of_moving(*moving: Moving) -> Any:
        return function(*(one.replace(**m) for one, m in zip(primals, moving, strict=True)))

    moving = [
        {name: getattr(one, name) for name in fields}
        for one, fields in zip(primals, tangents, strict=True)
    ]
    return jax.jvp(of_moving, moving, list(tangents))
