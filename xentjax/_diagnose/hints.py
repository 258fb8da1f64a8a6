"""Remember where zeros come from: a fault's cause often lies a few operations before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xentjax._core.dtypes import is_half
from xentjax._diagnose.values import Hint, Value, is_inexact
from xentjax._jaxpr import primitives
from xentjax._jaxpr.sites import Site
from xentjax._jaxpr.sources import jax_frames

# A zero that goes into one of these comes out as a zero.
_KEEP_ZEROS = primitives.REPEATS | {
    *("convert_element_type", "reshape", "squeeze", "transpose", "slice"),
    *("mul", "neg", "abs", "min", "sqrt", "square", "integer_pow"),
}


def hint_for(site: Site, operands: Sequence[Value], result: Any) -> Hint | None:
    """Why `result` may hold zeros."""
    if not is_inexact(result):
        return None
    name = site.operation
    inherited = next((operand.hint for operand in operands if operand.hint), None)
    if name == "select_n" and site.transposed and _is_where(site):
        return Hint("where", site)
    if inherited and (name in _KEEP_ZEROS or (site.transposed and inherited.kind == "where")):
        return inherited
    if name == "sqrt":
        return Hint("root", site)
    return _rounding_hint(site, operands, result) if is_half(result.dtype) else None


def _rounding_hint(site: Site, operands: Sequence[Value], result: Any) -> Hint | None:
    name = site.operation
    if name in ("add", "max", "clamp") and result.dtype == np.float16:
        for index, operand in enumerate(operands):
            if _is_scalar(site, index) and _equals(operand.array, 0):
                return Hint("epsilon" if name == "add" else "floor", site, operand.argument)
    if name == "sub" and _is_scalar(site, 0) and _is_scalar(site, 1):
        if all(_equals(operand.array, 1) for operand in operands):
            return Hint("one", site, operands[1].argument)
    elif name == "convert_element_type" and is_inexact(source := operands[0].array):
        narrowed = result.dtype == np.float16 and source.dtype != np.float16
        if narrowed and _zeros(result) > _zeros(source):
            return Hint("flushed", site)
    return None


def _is_where(site: Site) -> bool:
    """Whether this select is `jnp.where` or `lax.select`, and not the slope of a ReLU."""
    return any(frame.function in ("_where", "_select_jvp") for frame in jax_frames(site.eqn))


def _is_scalar(site: Site, index: int) -> bool:
    return not getattr(site.eqn.invars[index].aval, "shape", ())


def _equals(array: Any, number: float) -> bool:
    return bool((np.asarray(array) == number).all())


def _zeros(array: Any) -> int:
    return int(np.count_nonzero(np.asarray(array) == 0))
