"""An output layer and its cross-entropy, fused so that the logits are never stored."""

import functools
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from xentjax._core import marks, meshes
from xentjax._core.compiled import compiled
from xentjax._core.dtypes import accumulation_dtype
from xentjax._losses.cross_entropy import loss_from
from xentjax._losses.options import arguments
from xentjax._losses.options.arguments import Checked, Data, Reduction
from xentjax._losses.options.examples import Examples
from xentjax._losses.options.labels import check_label_shape
from xentjax._losses.options.softmax import Softmax, count_classes
from xentjax._softmax.arithmetic import keep
from xentjax._softmax.head.by_classes import head_statistics
from xentjax._softmax.head.layer import Head
from xentjax._softmax.logits import along


def linear_cross_entropy(
    hidden: Data,
    kernel: Data,
    labels: Data,
    *,
    bias: Data | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    where: Data | None = None,
    class_mask: Data | None = None,
    ignore_index: ArrayLike | None = None,
    weights: Data | None = None,
    class_weights: Data | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    reduction: Reduction = "none",
    class_axis_name: Hashable | None = None,
) -> jax.Array:
    """`cross_entropy(hidden @ kernel + bias, labels)`, holding one chunk of the logits at a time.

    The matmuls run in the inputs' dtype and accumulate in float32, and the logits are never
    rounded. The gradient is exact; it computes the logits a second time. The other options mean
    the same as in `cross_entropy`.

    Args:
        hidden: The last layer's input, `[..., width]`.
        kernel: Its weights, `[width, classes]`. For tied embeddings, pass `embedding.T`.
        labels: Class ids, `[...]`.
        bias: Its bias, `[classes]`.
        chunk_size: How many classes to compute at a time. Memory grows with `tokens × chunk_size`.
            The default is near `width`, between 1024 and 4096.
        precision: The matmuls' precision, as in `jax.numpy.matmul`.
        class_axis_name: Inside `jax.shard_map`, the mesh axis that the classes of `kernel`, `bias`,
            `class_mask` and `class_weights` are split over.

    Returns:
        One loss per token, or a scalar. float64 for float64 input, else float32.

    Examples:
        >>> import jax.numpy as jnp, xentjax
        >>> hidden, kernel = jnp.ones((2, 8), jnp.bfloat16), jnp.ones((8, 5000), jnp.bfloat16)
        >>> loss = xentjax.linear_cross_entropy(hidden, kernel, [7, 4999], reduction="mean")
        >>> print(f"{loss:.4f}")
        8.5172
    """
    hidden, kernel, bias = _check_layer(hidden, kernel, bias)
    shape, axis = (*hidden.shape[:-1], kernel.shape[1]), hidden.ndim - 1
    arguments.check_known_classes(shape, axis)
    classes = count_classes(shape[axis], class_axis_name)
    arguments.check_classes(classes, shape, axis)
    labels = check_label_shape(labels, shape, axis, "convert them to ids", has_axis=False)
    examples = Examples.check(labels.shape, where, weights, reduction)
    examples, labels = examples.check_labels(labels, ignore_index, classes)
    softmax = Softmax.check(
        shape,
        axis,
        class_mask=class_mask,
        class_weights=class_weights,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        axis_name=class_axis_name,
    )
    chunk_size = _check_chunk_size(chunk_size, len(kernel))
    return _linear_cross_entropy(
        hidden, kernel, bias, labels, examples, softmax, chunk_size, precision
    )


def _check_layer(hidden: Data, kernel: Data, bias: Data | None) -> tuple[Checked, Checked, Checked]:
    h, k = arguments.check_logits(hidden, "hidden"), arguments.check_logits(kernel, "kernel")
    if k.ndim != 2 or h.shape[-1:] != k.shape[:1]:
        fix = " Pass `kernel.T`." if k.ndim == 2 and h.shape[-1:] == k.shape[1:] else ""
        raise ValueError(
            f"`hidden` has shape {h.shape} and `kernel` has shape {k.shape}, but they must be "
            f"[..., width] and [width, classes].{fix}"
        )
    b = None if bias is None else arguments.as_array("bias", bias)
    if b is not None and b.shape != k.shape[1:]:
        raise ValueError(
            f"`bias` has shape {b.shape}, but a kernel of shape {k.shape} needs one entry "
            f"per class, shape {k.shape[1:]}."
        )
    return h, k, b


def _check_chunk_size(size: int | None, width: int) -> int:
    if size is None:  # a chunk of logits then costs about as much as the gradient of `hidden`
        return min(max(1024, 2 ** (width.bit_length() - 1)), 4096)
    if not isinstance(size, numbers.Integral) or size < 1:
        raise ValueError(f"`chunk_size` must be a positive Python integer or None, got {size!r}.")
    return int(size)


@marks.marked(marks.LOSS)
@marks.marked(marks.FUSED_LOSS)
@functools.partial(compiled, static_argnums=(6, 7))
def _linear_cross_entropy(
    hidden: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    labels: jax.Array,
    examples: Examples,
    softmax: Softmax,
    chunk_size: int,
    precision: Any,
) -> jax.Array:
    spec = examples.result_spec(meshes.spec_of(hidden)[:-1])
    softmax = softmax.sharded_like(kernel, 1)
    loss = functools.partial(_loss, chunk_size, precision)
    return meshes.left_to_compiler(loss, spec, hidden, kernel, bias, labels, examples, softmax)


def _loss(
    chunk_size: int,
    precision: Any,
    hidden: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    labels: jax.Array,
    examples: Examples,
    softmax: Softmax,
) -> jax.Array:
    dtype, classes = accumulation_dtype(hidden.dtype, kernel.dtype), kernel.shape[1]
    operands = hidden.dtype if hidden.dtype == kernel.dtype else dtype
    bias = jnp.zeros(classes, dtype) if bias is None else bias.astype(dtype)
    live = examples.live(labels)
    recipe = softmax.read(along(bias, softmax.axis, hidden.ndim), live, labels=labels)
    # Zeroed, or a NaN in a dropped token would reach the kernel's gradient.
    hidden = keep(recipe.live, hidden).astype(operands)
    stats = head_statistics(Head(hidden, kernel, recipe, chunk_size, precision))
    return loss_from(stats, examples, softmax, labels, classes)
