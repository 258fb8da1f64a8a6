"""The rules for segmentation masks: a class id for each pixel, or a target for each channel."""

import warnings

import numpy as np
from jax.typing import ArrayLike

from xentjax._losses.options import arguments
from xentjax._losses.options.arguments import Checked, Data, Reduction, Shape
from xentjax._losses.options.examples import Examples
from xentjax._losses.options.labels import check_label_shape


def check_masks(
    value: Data,
    shape: Shape,
    axis: int,
    sigmoid: bool,
    where: Data | None,
    ignore_index: ArrayLike | None,
    reduction: Reduction,
) -> tuple[Examples, Checked]:
    """The pixels' options, and ids without a class axis or else targets in the logits' `shape`."""
    labels, channels = arguments.as_array("labels", value), shape[axis]
    are_targets = sigmoid if channels == 1 else labels.shape == shape
    if labels.shape != shape or not are_targets:
        labels = check_label_shape(labels, shape, axis)
    if not are_targets:
        pixels = Examples.check(labels.shape, where, None, reduction, per_class=False)
        return pixels.check_labels(labels, ignore_index, max(channels, 2))

    where = None if where is None else _with_class_axis(where, shape, axis, sigmoid)
    pixels = Examples.check(shape, where, None, reduction, per_class=False)
    if not sigmoid:
        _warn_if_overlapping(labels, axis)
    return pixels.check_labels(labels.reshape(shape), ignore_index, None)


def _with_class_axis(value: Data, shape: Shape, axis: int, sigmoid: bool) -> Checked:
    where = arguments.as_array("where", value)
    if where.ndim != len(shape):
        where = arguments.check_per_example("where", where, arguments.without(shape, axis))
        return where.reshape(*where.shape[:axis], 1, *where.shape[axis:])
    if where.shape[axis] != 1 and not sigmoid:
        raise ValueError(
            f"`where` has shape {where.shape}, but a softmax drops whole pixels, so its class axis "
            "must be absent or of size 1. To drop single channels, pass `sigmoid=True`."
        )
    return where


def _warn_if_overlapping(labels: Checked, axis: int) -> None:
    """A binary mask beside logits that lack their channel axis has the shape of one-hot targets."""
    values = arguments.concrete(labels)
    if values is not None and (np.count_nonzero(values == 1, axis) > 1).any():
        warnings.warn(
            f"`labels` gives some pixels a target of 1 for several classes on axis {axis}, which a "
            "softmax cannot predict. For regions that overlap, pass `sigmoid=True`; for one binary "
            "mask, pass `logits[..., None]`.",
            stacklevel=4,
        )
