"""The soft Dice loss for segmentation."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from xentjax._core import marks, meshes
from xentjax._core.compiled import compiled
from xentjax._core.dtypes import accumulation_dtype
from xentjax._losses.options import arguments
from xentjax._losses.options.arguments import Data, Reduction
from xentjax._losses.options.examples import Examples
from xentjax._losses.options.labels import check_label_shape, validity
from xentjax._losses.options.softmax import Softmax
from xentjax._losses.sigmoid import sigmoids
from xentjax._softmax.arithmetic import divide, keep
from xentjax._softmax.logits import Logits
from xentjax._softmax.overlaps import overlaps, sum_over_pixels
from xentjax._xla.sums import driftless_sum


def dice_loss(
    logits: Data,
    labels: Data,
    *,
    smooth: ArrayLike = 1e-5,
    include_background: bool = True,
    axis: int = -1,
    where: Data | None = None,
    ignore_index: ArrayLike | None = None,
    class_weights: Data | None = None,
    reduction: Reduction = "none",
) -> jax.Array:
    """Soft Dice loss: `1 − (2 × overlap + smooth) / (predicted + true + smooth)`.

    The three sums run over one image's pixels, for one class; the loss is the average over the
    classes. The predictions are the softmax of the logits, or the sigmoid of a single channel.

    Args:
        logits: Floating-point scores, `[batch, ..., classes]` or with the classes on `axis`.
        labels: Class ids, in the logits' shape without the class axis, or with size 1 there. For
            one channel, 0 and 1. The rules are those of `cross_entropy`.
        smooth: Keeps the loss defined for a class that is neither present nor predicted.
        include_background: If false, class 0 is left out of the average. A single channel is the
            foreground, and always counts.
        axis: The class axis of `logits`. Axis 0 is the batch.
        where: Boolean, false for pixels to drop. Of the labels' rank.
        ignore_index: Pixels with this label are dropped.
        class_weights: Weights for the average over classes, `[classes]`.
        reduction: `"none"`, `"sum"` or `"mean"`. The mean is over the images with a pixel left.

    Returns:
        One loss per image, `[batch]`, or a scalar. float64 for float64 logits, else float32.

    Examples:
        >>> import jax.numpy as jnp, xentjax
        >>> logits, labels = jnp.zeros((1, 300, 300, 1), jnp.float16), jnp.ones((1, 300, 300))
        >>> print(f"{xentjax.dice_loss(logits, labels, reduction='mean'):.4f}")
        0.3333
    """
    logits = arguments.check_logits(logits)
    axis = arguments.check_axis(axis, logits.shape)
    channels = logits.shape[axis]
    if axis == 0 or channels == 0:
        raise ValueError(
            f"`logits` of shape {logits.shape} needs the batch on axis 0 and at least one channel "
            f"on another, but `axis` is {axis}. For a single image, pass `logits[None]`."
        )
    if_same = "of a softmax, convert them to ids; for one channel, pass `logits[..., None]`"
    labels = check_label_shape(labels, logits.shape, axis, if_same)
    pixels = Examples.check(labels.shape, where, None, reduction, per_class=False)
    pixels, labels = pixels.check_labels(labels, ignore_index, max(channels, 2))
    softmax = Softmax.check(logits.shape, axis, class_weights=class_weights)
    smooth = arguments.check_number("smooth", smooth)
    return _dice_loss(logits, labels, pixels, softmax, smooth, include_background or channels == 1)


@marks.marked(marks.LOSS)
@compiled
def _dice_loss(
    logits: jax.Array, labels: jax.Array, pixels: Examples, softmax: Softmax, *options: ArrayLike
) -> jax.Array:
    spec = pixels.result_spec(meshes.spec_of(logits)[:1])  # one loss for each image
    softmax = softmax.sharded_like(logits, softmax.axis)
    return meshes.left_to_compiler(_reduced, spec, logits, labels, pixels, softmax, *options)


def _reduced(
    logits: jax.Array,
    labels: jax.Array,
    pixels: Examples,
    softmax: Softmax,
    smooth: jax.Array,
    include_background: jax.Array,
) -> jax.Array:
    dtype, channels = accumulation_dtype(logits.dtype), logits.shape[softmax.axis]
    live, over_pixels = pixels.live(labels), tuple(range(1, labels.ndim))
    recipe = softmax.read(logits, live, labels=labels)
    overlap, error = overlaps(recipe) if channels > 1 else _sigmoid_overlaps(recipe)
    per_class = _share(error, 2 * overlap + smooth.astype(dtype))

    weights = ((jnp.arange(channels) > 0) | include_background).astype(dtype)
    if softmax.class_weights is not None:
        weights *= softmax.class_weights.astype(dtype)
    losses = jnp.sum(per_class * weights[None], 1) / jnp.where(weights.any(), weights.sum(), 1)
    # One bad label makes its image's loss NaN.
    nan_if_bad = validity(labels, live, max(channels, 2)) - 1
    losses *= 1 + driftless_sum(nan_if_bad, over_pixels).astype(dtype)

    has_pixels = (
        None if live is None else jnp.any(jnp.broadcast_to(live, labels.shape), over_pixels)
    )
    return Examples(None, None, pixels.reduction).reduce(losses, has_pixels)


@functools.partial(jax.checkpoint, prevent_cse=False)
def _sigmoid_overlaps(logits: Logits) -> tuple[jax.Array, jax.Array]:
    """As `overlaps`, for one channel."""
    is_foreground = logits.replace(ids=logits.ids + 1).is_label()  # the channel is class 1
    p, not_p = sigmoids(logits.scores())
    overlap = sum_over_pixels(keep(is_foreground, p), logits)
    return overlap, sum_over_pixels(jnp.where(is_foreground, not_p, p), logits)


def _share(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a / (a + b)`, or 0 if both are. Dividing the smaller one keeps the slope's digits."""
    smaller, total = jnp.where(a <= b, a, b), a + b
    tiny = total < 2.0**-80  # only without smoothing; 1 / total would overflow under a loss scale
    flat = jax.lax.stop_gradient(smaller) / jax.lax.stop_gradient(jnp.where(total == 0, 1, total))
    share = jnp.where(tiny, flat, divide(smaller, jnp.where(tiny, 1, total)))
    return jnp.where(a <= b, share, 1 - share)
