"""Say in plain words why a non-finite value was born, and what to do about it."""

import linecache
import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from xentjax._core import marks
from xentjax._core.dtypes import is_half
from xentjax._diagnose.ledger import Origin
from xentjax._diagnose.values import Hint
from xentjax._jaxpr import primitives
from xentjax._jaxpr.sites import Site
from xentjax._jaxpr.sources import is_reduction_cast

_LOGS = {"log": 0, "log2": 0, "log1p": -1}  # and where each one's domain ends
_POWERS = {"sqrt", "rsqrt", "pow", "integer_pow"}
_ARCS = {"asin", "acos", "acosh"}  # their slopes are inverse roots
_BOUNDED = {"asin", "acos", "acosh", "atanh", "erf_inv", "lgamma", "digamma", "polygamma", "zeta"}
_GROWS = primitives.ELEMENTWISE | primitives.ACCUMULATIONS | primitives.MATMULS | {"scatter-add"}
_SMALL_NUMBER = re.compile(r"eps|\de-\d", re.IGNORECASE)


class Cause(NamedTuple):
    name: str
    title: str
    why: str
    fix: str


def explain(origin: Origin) -> Cause:
    cause = _at_birth(origin)
    if origin.leaked_through is None:
        return cause
    return Cause(
        "where",
        "NaN leaks through the gradient of where",
        f"{cause.why} The where at {place(origin.leaked_through)} discards these entries, but the "
        "backward pass still visits both branches, and multiplies the bad one by zero: NaN.",
        "Make the discarded branch's input safe too, as in "
        "where(ok, f(where(ok, x, 1.0)), 0.0). xentjax's losses do this for their where=.",
    )


def place(site: Site | None) -> str:
    """The user's `file:line`, or failing that, the operation's name."""
    if site is None:
        return "the end of the function"
    frames = site.user_frames
    return str(frames[0]) if frames else site.operation


def source_text(site: Site) -> str:
    frames = site.user_frames
    return linecache.getline(frames[0].file, frames[0].line).strip() if frames else ""


def _at_birth(origin: Origin) -> Cause:
    cause = _from_values(origin)
    in_loss = origin.site is not None and origin.site.has_mark(marks.LOSS)
    if in_loss and cause.name in ("constant", "log", "division"):
        return Cause(
            "infinity",
            "An example has no finite loss",
            "Its label is on a masked class, or all its classes are masked, by class_mask= or by "
            "logits of -inf.",
            "Check the masks against the labels, and drop such examples with where=.",
        )
    return cause


def _from_values(origin: Origin) -> Cause:
    if origin.kind != "operation" or origin.site is None:
        return _given(origin)
    if origin.index:
        return _label(origin)
    if origin.mask:
        return _spoiled_mask(origin, origin.site.operation, origin.mask)
    cause = _outside_domain(origin, origin.site) or _too_large(origin, origin.site)
    return _with_hint(cause, origin.hint) if origin.hint else cause


def _given(origin: Origin) -> Cause:
    if origin.argument:
        return Cause(
            "input",
            "An argument was already bad",
            f"{origin.argument} held {origin.value} before the function ran.",
            "If it is data, clean it, or drop those examples with a loss's where=. If it is a "
            "weight or optimizer state, an earlier step broke it: resume from a checkpoint that "
            "`xentjax check` passes, with the optimizer inside xentjax.skip_nonfinite.",
        )
    return Cause(
        "constant",
        "A constant is not finite",
        f"The program uses {origin.value} here: it is written in the code, or in an array that "
        "the function closes over, or is what a library gives for an undefined result.",
        "Check the constant, and the condition that selects it. A Python number past 65504 is "
        "infinite in float16. Pass arrays as arguments to have them named.",
    )


def _label(origin: Origin) -> Cause:
    assert origin.index is not None
    value, classes = origin.index
    valid = "between 0 and 1" if classes is None else f"a whole number from 0 to {classes - 1}"
    return Cause(
        "label",
        f"A label or index is out of range: {value}",
        f"It must be {valid}, and one that is not gives NaN.",
        f"If {value} marks examples to leave out, pass ignore_index={value} to a xentjax loss. "
        "Otherwise check the number of classes, and that labels count from 0. A mask of 0 and 255 "
        "needs `mask > 0`.",
    )


def _spoiled_mask(origin: Origin, operation: str, mask: Origin) -> Cause:
    if not np.isnan(origin.value):
        form = "An infinite term in a sum"
    else:
        form = {"mul": "0 × inf", "div": "inf / inf"}.get(operation, "inf − inf")
    if operation in primitives.MATMULS and np.isnan(origin.value):
        form = "inf − inf or 0 × inf"
    source = f"the argument {mask.argument}" if mask.argument else place(mask.site)
    return Cause(
        "infinity",
        form,
        f"The {mask.value} comes from {source}. As a mask it is harmless until a whole row is "
        "masked, or it is multiplied by zero, or a label points at it.",
        "Leave each row one live entry, or mask with jnp.finfo(dtype).min (−1e9 is −inf in "
        "float16). For a loss, use xentjax's class_mask= and where=. If it is no mask, it was "
        "already a fault.",
    )


def _outside_domain(origin: Origin, site: Site) -> Cause | None:
    name, samples = site.operation, [np.real(sample) for sample in origin.samples]
    if name in _LOGS and samples[0] <= _LOGS[name]:
        return Cause(
            "log",
            "Log of zero" if samples[0] == _LOGS[name] else "Log of a negative number",
            f"{name}({samples[0]!s}) is {origin.value}.",
            "Stay with logits, by xentjax.cross_entropy or jax.nn.log_softmax. If only "
            "probabilities are at hand, use xentjax.logits_from_probabilities. Otherwise keep the "
            "operand above zero.",
        )
    if name in ("div", "rem") and samples[1] == 0:
        return _division_by_zero(origin, site, samples[0])
    if name in _POWERS and samples[0] == 0:
        return _power_of_zero(origin, site)
    if name in _POWERS and samples[0] < 0 and np.isnan(origin.value):
        return Cause(
            "root",
            "Root of a negative number",
            f"{name} of {samples[0]!s} is not a real number.",
            "Keep the operand positive. If rounding made it negative, as it can in "
            "E[x²] − E[x]², subtract the mean first, or take the maximum with a small number.",
        )
    if name in _BOUNDED or name in primitives.LINEAR_ALGEBRA or name == "custom_linear_solve":
        matrix = not samples
        return Cause(
            "domain",
            f"{name} is not defined for its operand",
            "The matrix is singular, or not positive definite where it has to be."
            if matrix
            else f"{name}({', '.join(map(str, samples))}) is {origin.value}.",
            "Add a small multiple of the identity."
            if matrix
            else "Clip the operand to just inside the function's domain.",
        )
    return None


def _power_of_zero(origin: Origin, site: Site) -> Cause:
    name = site.operation
    if name == "integer_pow" or (name == "pow" and np.real(origin.samples[1]) % 1 == 0):
        return _division_by_zero(origin, site, 1)
    if name == "rsqrt" and (arc := _ARCS.intersection(site.operations_of_call)):
        return Cause(
            "domain",
            f"{min(arc)} at the edge of its domain",
            "Its value there is fine, but its slope is infinite.",
            "Clip the operand to just inside the domain, in float32. For a cosine, which is 1 for "
            "two equal vectors, use clip(x, -1 + 1e-6, 1 - 1e-6).",
        )
    return _root_at_zero(f"{name} at 0 is {origin.value}.")


def _root_at_zero(why: str) -> Cause:
    return Cause(
        "root",
        "Root at zero",
        why,
        "Add a small number under the root, in float32: sqrt(sum(x**2) + 1e-12). Norms, "
        "distances and standard deviations all hide one.",
    )


def _division_by_zero(origin: Origin, site: Site, numerator: float) -> Cause:
    backward = site.phase == "backward"
    if backward and origin.hint and origin.hint.kind == "root":
        return _root_at_zero("The square root of 0 is fine, but its slope there is infinite.")
    why = f"{numerator!s} is divided by zero."
    if backward:
        why += " This is the derivative of the line shown: that of log(x) is 1 / x."
    if origin.result.dtype == "float16":
        why += " In float16 anything under 3e-8 is zero, such as the square of 1e-4."
    return Cause(
        "division",
        "0 / 0" if numerator == 0 else "Division by zero",
        why,
        "Keep the divisor away from zero, as in x / jnp.maximum(count, 1). A mean over an empty "
        'mask does this; xentjax\'s reduction="mean" gives 0 there.',
    )


def _too_large(origin: Origin, site: Site) -> Cause:
    name, dtype = site.operation, origin.result.dtype
    if name not in _GROWS:
        return Cause(
            "other",
            f"{name} gives {origin.value} for finite operands",
            "Nothing more is known about this operation.",
            "Compare the operands' ranges with what it accepts.",
        )
    limit = f"the largest {dtype} is {float(jnp.finfo(dtype).max):.6g}"
    if is_reduction_cast(site.eqn):
        title = f"A sum overflows {dtype}"
        why = f"It is {origin.samples[0]!s} in float32 and is then cast back, but {limit}."
    elif name == "convert_element_type":
        title, why = (
            f"Overflow in a cast to {dtype}",
            f"{origin.samples[0]!s} is cast, but {limit}.",
        )
    else:
        given = f"{name}({', '.join(map(str, origin.samples))})" if origin.samples else name
        title, why = f"Overflow in {dtype}", f"The result of {given} is too large: {limit}."
    if name == "convert_element_type" and origin.result.shape == () and origin.samples[0] <= -1e9:
        return Cause("overflow", title, why, "If it is a mask, use jnp.finfo(dtype).min instead.")
    return Cause("overflow", title, why, _overflow_fix(site, dtype))


def _overflow_fix(site: Site, dtype: str) -> str:
    if dtype == "float16" and site.transposed:
        return (
            "Lower the loss scale: xentjax.LossScale.dynamic does so by itself, and an occasional "
            "overflow is how it finds the limit. If the scale is at its floor, use bfloat16."
        )
    if site.operation == "exp":
        return (
            "Subtract the maximum before exp, or use a form that never takes it: "
            "xentjax.cross_entropy, jax.nn.log_softmax, logsumexp, softplus or sigmoid."
        )
    if is_reduction_cast(site.eqn):
        return "Pass dtype=jnp.float32 to the sum, or wrap the function in xentjax.autocast."
    growth = "If values grow from step to step, lower the learning rate or clip the gradients."
    if dtype == "bfloat16" or not is_half(jnp.dtype(dtype)):
        return f"Scale the inputs down. {growth}"
    return (
        "Keep this part in float32 (under xentjax.autocast, with xentjax.full_precision), use "
        f"bfloat16, or scale the inputs down. {growth}"
    )


def _with_hint(cause: Cause, hint: Hint) -> Cause:
    at, named = place(hint.site), f" ({hint.argument})" if hint.argument else ""
    optimizer = (
        "For an optimizer use xentjax.adam, and give optax.inject_hyperparams "
        "hyperparam_dtype=jnp.float32."
    )
    # A floor of zero is more often a ReLU than a lost epsilon.
    floor = hint.kind == "floor" and _SMALL_NUMBER.search(source_text(hint.site))
    if hint.kind == "epsilon" or floor:
        return Cause(
            "epsilon",
            "An epsilon rounded to zero",
            f"{cause.title}: the number{named} that should prevent this, at {at}, is 0 in "
            "float16, as is anything under 3e-8.",
            f"Cast to float32 before the epsilon is applied, or make it at least 1e-4. {optimizer}",
        )
    if hint.kind == "one":
        return Cause(
            "epsilon",
            "A number near 1 rounded to 1",
            f"{cause.title}: at {at}, a number{named} is subtracted from 1 and leaves nothing. "
            "In bfloat16 0.999 is 1, and in float16 0.9998 is.",
            f"Keep that number in float32. {optimizer}",
        )
    if hint.kind == "flushed":
        return cause._replace(why=f"{cause.why} The cast at {at} turned small numbers into zeros.")
    if hint.kind == "overflow":
        return cause._replace(why=f"{cause.why} The zero may come from an infinity born at {at}.")
    return cause
