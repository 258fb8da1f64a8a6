"""Measuring what a policy's dtypes do to the gradients."""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xentjax._core.trees import PyTree, has_dtype, named_leaves
from xentjax._monitor.nonfinite import find_nonfinite
from xentjax._monitor.precision_table import LeafPrecision, PrecisionReport
from xentjax._training.loss_scale import LossScale, scaled_value_and_grad
from xentjax._training.policy import Policy

Leaves = dict[str, LeafPrecision]

_EXPONENTS = range(-16, 33)
_USELESS_ERROR = 0.5


def precision_report(
    loss_fn: Callable[..., Any], params: PyTree, *args: Any, policy: Policy
) -> PrecisionReport:
    """Compare a policy's gradients with float32's, and find the loss scales that work.

    Underflow raises no NaN: gradients turn to zero and the model just learns less. This shows it.
    It differentiates `loss_fn(params, *args)` with all floating-point arrays cast to float32, and
    again with them cast by `policy`, at loss scales from 2**-16 to 2**32. That takes two
    compilations and up to 51 backward passes, so call it outside `jax.jit`.

    A scale works if nothing overflows, and each leaf's error is below 50% and within twice its
    smallest at any scale (or within the dtype's epsilon). Leaves whose float32 gradient is zero,
    or only rounding noise, are not held to that.

    Args:
        loss_fn: Returns a scalar loss. It must compute in the dtype of its arguments, and not
            apply the policy itself.
        params: The parameters, as any pytree or a Flax NNX module.
        *args: The other arguments. Close over any that must not be cast.
        policy: The policy to examine.

    Returns:
        A report that prints as a table. `report.leaves` maps each leaf's path to its
        `(flushed, overflowed, relative_error)` without a loss scale, and `report.by_scale[s]`
        does so at scale `s`. `report.scale_range` is `(lowest, highest)` of the scales that work,
        or `None`.

    Examples:
        >>> import jax.numpy as jnp, xentjax
        >>> def loss_fn(params, x):
        ...     return 1e-8 * jnp.sum(params["w"] * x, dtype=jnp.float32)
        >>> policy = xentjax.Policy.from_name("mixed_float16")
        >>> params, x = {"w": jnp.ones(4)}, jnp.ones(4)
        >>> report = xentjax.precision_report(loss_fn, params, x, policy=policy)
        >>> report.leaves["w"].flushed, report.by_scale[2.0**15]["w"].flushed
        (1.0, 0.0)
    """
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy, such as Policy.from_name(name), not {policy!r}.")
    reference, judged = _reference(loss_fn, params, args)
    grads_at, _ = _compile(loss_fn, params, args, policy)
    by_scale = dict(_sweep(grads_at, reference, policy))
    working = _working_scales(by_scale, judged, float(jnp.finfo(policy.compute_dtype).eps))
    return PrecisionReport(policy, by_scale, (min(working), max(working)) if working else None)


def _compile(
    loss_fn: Callable[..., Any], params: PyTree, args: tuple[Any, ...], policy: Policy
) -> tuple[Callable[[float], dict[str, Array]], jax.stages.Lowered]:
    """A function from a loss scale to the unscaled gradients under `policy`, and its program."""
    leaves, structure = jax.tree.flatten((params, args))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array | np.ndarray | np.number)}
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        raise TypeError("precision_report needs concrete values: call it outside jax.jit.")

    def cast_loss(params: PyTree, args: tuple[Any, ...]) -> Any:
        loss = loss_fn(policy.cast_to_compute(params), *policy.cast_to_compute(args))
        if isinstance(loss, tuple | list):
            raise TypeError("loss_fn must return the loss alone: pass lambda *a: loss_fn(*a)[0].")
        return loss

    def grads(value: Array, arrays: dict[int, Array]) -> PyTree:
        merged = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        params, args = jax.tree.unflatten(structure, merged)
        scale = LossScale.static(1.0)._replace(value=value)
        return scaled_value_and_grad(cast_loss)(scale, policy.cast_to_param(params), args)[1]

    lowered = jax.jit(grads).lower(np.float32(1), arrays)
    compiled = lowered.compile()

    def grads_at(scale: float) -> dict[str, Array]:
        named = named_leaves(compiled(np.float32(scale), arrays))
        return {name: grad for name, grad in named.items() if has_dtype(grad, jnp.floating)}

    return grads_at, lowered


def _reference(
    loss_fn: Callable[..., Any], params: PyTree, args: tuple[Any, ...]
) -> tuple[dict[str, Array], list[str]]:
    """The float32 gradients, and the names of those that are neither zero nor rounding noise."""
    float32 = Policy.from_name("float32")
    # Cast beforehand, so that any half precision in the program is loss_fn's own.
    params, args = float32.cast_to_compute((params, args))
    with jax.default_matmul_precision("highest"):
        grads_at, program = _compile(loss_fn, params, args, float32)
    if re.search(r"[<x]b?f16>", program.as_text()):
        warnings.warn(
            "loss_fn uses half precision even when its arguments are float32, so the report will "
            "understate the error. Let it compute in its arguments' dtype: remove its own casts.",
            stacklevel=3,
        )
    reference = grads_at(1.0)
    if bad := find_nonfinite(reference):
        raise ValueError(
            f"The gradient of {next(iter(bad))!r} is not finite even in float32, so precision is "
            "not the cause. Call xentjax.diagnose on jax.grad(loss_fn) to find what is."
        )
    # A scale that is no power of two changes every rounding, and so all of a gradient that is
    # only noise, such as that of a bias in front of BatchNorm.
    again = _compare(grads_at(1.1), reference)
    is_signal = {name: leaf.relative_error < 0.01 for name, leaf in again.items()}
    return reference, [name for name, g in reference.items() if is_signal[name] and jnp.any(g != 0)]


def _sweep(
    grads_at: Callable[[float], dict[str, Array]], reference: dict[str, Array], policy: Policy
) -> Iterator[tuple[float, Leaves]]:
    """Each scale and its leaves, upwards, until 1 is reached and something overflows."""
    has_narrow_range = jnp.float16 in (policy.param_dtype, policy.compute_dtype)
    for exponent in _EXPONENTS if has_narrow_range else _EXPONENTS[::16]:
        leaves = _compare(grads_at(2.0**exponent), reference)
        yield 2.0**exponent, leaves
        if exponent >= 0 and _overflows(leaves):
            return


def _working_scales(by_scale: dict[float, Leaves], judged: list[str], eps: float) -> list[float]:
    finite = {scale: leaves for scale, leaves in by_scale.items() if not _overflows(leaves)}
    working = list(finite)
    for name in judged if finite else []:
        errors = {scale: leaves[name].relative_error for scale, leaves in finite.items()}
        allowed = min(max(2 * min(errors.values()), eps), _USELESS_ERROR)
        working = [scale for scale in working if errors[scale] <= allowed]
    # A lower scale can pass by a lucky rounding. Keep the unbroken run at the top.
    failed = [scale for scale in finite if scale not in working and scale < max(working, default=0)]
    return [scale for scale in working if scale > max(failed, default=0)]


def _overflows(leaves: Leaves) -> bool:
    return any(leaf.overflowed > 0 for leaf in leaves.values())


def _compare(grads: dict[str, Array], reference: dict[str, Array]) -> Leaves:
    figures = {name: _compare_leaf(grads[name], exact) for name, exact in reference.items()}
    on_host = jax.device_get(figures)
    return {name: LeafPrecision(*map(float, on_host[name])) for name in reference}


@jax.jit
def _compare_leaf(grad: Array, exact: Array) -> tuple[Array, Array, Array]:
    def count(mask: Array) -> Array:
        return jnp.sum(mask.astype(exact.dtype))

    grad = grad.astype(exact.dtype)
    flushed = count((grad == 0) & (exact != 0)) / jnp.maximum(count(exact != 0), 1)
    overflowed = count(~jnp.isfinite(grad)) / float(max(grad.size, 1))
    unit = jnp.maximum(jnp.abs(exact).max(initial=0), jnp.finfo(exact.dtype).tiny)
    error, size = (jnp.sqrt(jnp.sum(jnp.square(x / unit))) for x in (grad - exact, exact))
    relative_error = jnp.where(overflowed > 0, jnp.inf, jnp.where(error == 0, 0, error / size))
    return flushed, overflowed, relative_error
