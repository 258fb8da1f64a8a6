"""What the sigmoid losses share: the rules for their targets, and both tails of the sigmoid."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from xentjax._core import arguments, labels, meshes
from xentjax._core.arguments import Checked, Data, Reduction
from xentjax._core.arithmetic import keep
from xentjax._core.dtypes import accumulation_dtype
from xentjax._core.examples import Examples


def check_binary(
    logits: Data,
    targets: Data,
    where: Data | None,
    ignore_index: ArrayLike | None,
    weights: Data | None,
    reduction: Reduction,
) -> tuple[Checked, Checked, Examples]:
    """The logits, the targets in the logits' shape, and the options."""
    logits, targets = arguments.check_logits(logits), arguments.as_array("targets", targets)
    if logits.shape not in (targets.shape, (*targets.shape, 1)) and targets.shape != (
        *logits.shape,
        1,
    ):
        raise ValueError(
            f"`targets` has shape {targets.shape}, but `logits` has shape {logits.shape}. A binary "
            "loss needs one target for each logit and never broadcasts. For one class id per "
            "example, use `xentjax.cross_entropy`."
        )
    examples = Examples.check(logits.shape, where, weights, reduction, per_class=False)
    examples, targets = examples.check_labels(targets.reshape(logits.shape), ignore_index, None)
    return logits, targets, examples


def binary_loss(
    formula: Callable[..., jax.Array],
    logits: jax.Array,
    targets: jax.Array,
    examples: Examples,
    *options: Any,
) -> jax.Array:
    """Applies `formula(logits, targets, *options)`, all in the wide dtype, and reduces it."""
    dtype = accumulation_dtype(logits.dtype)

    def loss(logits: jax.Array, targets: jax.Array, examples: Examples, options: Any) -> jax.Array:
        live = examples.live(targets)
        x, t, options = jax.tree.map(lambda v: v.astype(dtype), (logits, targets, options))
        losses = formula(keep(live, x), keep(live, t), *options)
        return examples.reduce(losses * labels.poison(targets, live, None).astype(dtype), live)

    spec = meshes.spec_of(logits) if examples.reduction == "none" else []
    # The gradient is computed from the inputs again, so no float32 array waits between the passes.
    recomputed = jax.checkpoint(loss, prevent_cse=False)
    return meshes.left_to_compiler(recomputed, spec, logits, targets, examples, options)


def sigmoids(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`σ(x)` and `σ(−x)`, each to full precision, as are their derivatives."""
    e = _decay(x)
    large = 1 / (1 + e)
    return jnp.where(x > 0, large, e * large), jnp.where(x > 0, e * large, large)


@jax.custom_jvp
def sigmoid_losses(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`−log σ(x)` and `−log σ(−x)`: the losses for a target of 1 and of 0."""
    shared = jnp.log1p(_decay(x))
    return shared + jnp.where(x > 0, 0, -x), shared + jnp.where(x > 0, x, 0)


@sigmoid_losses.defjvp
def _sigmoid_losses_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    (x,), (dx,) = primals, tangents
    yes, no = sigmoids(x)
    return sigmoid_losses(x), (-no * dx, yes * dx)


def _decay(x: jax.Array) -> jax.Array:
    """`exp(−|x|)`. Every use selects on `x > 0` alike, so derivatives are right at 0 too."""
    return jnp.exp(jnp.where(x > 0, -x, x))
