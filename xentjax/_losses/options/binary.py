"""What the sigmoid losses share: the rules for their targets, and how they are run."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from xentjax._core import meshes
from xentjax._core.dtypes import accumulation_dtype
from xentjax._losses.options import arguments
from xentjax._losses.options.arguments import Checked, Data, Reduction
from xentjax._losses.options.examples import Examples
from xentjax._softmax.arithmetic import keep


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
    has_spare_axis = logits.shape == (*targets.shape, 1) or targets.shape == (*logits.shape, 1)
    if logits.shape != targets.shape and not has_spare_axis:
        raise ValueError(
            f"`targets` has shape {targets.shape}, but `logits` has shape {logits.shape}. A binary "
            "loss needs one target for each logit and never broadcasts. For one class id per "
            "example, use `xentjax.cross_entropy`."
        )
    examples = Examples.check(logits.shape, where, weights, reduction, per_class=False)
    examples, targets = examples.check_labels(targets.reshape(logits.shape), ignore_index, None)
    return logits, targets, examples


def read(logits: jax.Array, targets: jax.Array, live: jax.Array | None, *options: Any) -> Any:
    """The logits, targets and options in the wide dtype, with zeros for a dropped example."""
    dtype = accumulation_dtype(logits.dtype)
    x, t, options = jax.tree.map(lambda v: v.astype(dtype), (logits, targets, options))
    return keep(live, x), keep(live, t), *options


def elementwise(loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Lets `loss(logits, examples, ...)` run on any mesh, and keep only its inputs for a gradient.

    No float32 array then waits between the passes.
    """

    @functools.wraps(loss)
    def wrapped(logits: jax.Array, examples: Examples, *others: Any) -> jax.Array:
        spec = examples.result_spec(meshes.spec_of(logits))
        recomputed = jax.checkpoint(loss, prevent_cse=False)
        return meshes.left_to_compiler(recomputed, spec, logits, examples, *others)

    return wrapped
