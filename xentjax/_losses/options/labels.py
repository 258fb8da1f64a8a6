"""The label rules: which labels are accepted, which are ignored, and what a bad one does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.typing import ArrayLike

from xentjax._core import marks
from xentjax._core.dormant_check import with_dormant_check
from xentjax._core.dtypes import is_floating
from xentjax._core.traced_checks import nan_where
from xentjax._losses.options.arguments import Checked, Data, Shape, as_array, concrete, without

_BAD_LABEL = "`labels` holds {value} at position {position}, but a label must be a whole number in "
_BAD_TARGET = "`targets` holds {value} at position {position}, but a target must be in "


def check_label_shape(
    value: Data,
    shape: Shape,
    axis: int,
    if_one_hot: str = "use `xentjax.soft_cross_entropy`",
    has_axis: bool = True,
) -> Checked:
    """One label per example of logits of `shape`, without a spare class axis."""
    labels, examples = as_array("labels", value), without(shape, axis)
    if labels.shape in (examples, (*shape[:axis], 1, *shape[axis + 1 :])):
        return labels.reshape(examples)
    others = [i for i in range(len(shape)) if without(shape, i) == labels.shape]
    if labels.shape == shape:
        fix = f"For one-hot labels {if_one_hot}, or pass `labels.argmax({axis})`."
    elif others and has_axis:
        fix = f"If the classes are on axis {others[0]}, pass `axis={others[0]}`."
    elif labels.ndim > len(shape):
        fix = "If the arguments are swapped, pass the logits first."
    else:
        fix = "Labels are never broadcast: pass one for each example, and the logits first."
    raise ValueError(
        f"`labels` has shape {labels.shape}, but logits of shape {shape} with classes on axis "
        f"{axis} need labels of shape {examples}. {fix}"
    )


def check_label_dtype(labels: Checked, classes: int) -> None:
    if is_floating(labels.dtype) and classes - 1 > (last := 2 << jnp.finfo(labels.dtype).nmant):
        raise TypeError(
            f"`labels` has dtype {labels.dtype}, which cannot hold every whole number past "
            f"{last}, but there are {classes} classes. Keep the labels as integers from the start."
        )


def check_ignore_index(value: ArrayLike | None, labels: Checked) -> Checked:
    """`ignore_index` in the labels' dtype, or None if no such label could equal it."""
    if value is None:
        return None
    index = as_array("ignore_index", value)
    if index.shape:
        raise ValueError(
            f"`ignore_index` must be one value, but has shape {index.shape}. To ignore several, "
            "pass `where=~jnp.isin(labels, ignored)`."
        )
    if (number := concrete(index)) is None:
        return index
    with np.errstate(all="ignore"):
        cast = number.astype(labels.dtype)
    return cast if cast.item() == number.item() else None


def check_label_values(
    labels: Checked, where: Checked, ignore_index: Checked, classes: int | None
) -> None:
    """Raises for a bad label that can be seen from Python. `classes=None` means binary targets."""
    values = concrete(labels)
    live = concrete(True if where is None else where)
    ignored = concrete(np.nan if ignore_index is None else ignore_index)
    if values is None or live is None or ignored is None:
        return
    if values.dtype.kind not in "iu":
        values = values.astype(np.float64)
    if classes is None:
        valid = (values >= 0) & (values <= 1)
    else:
        valid = (values >= 0) & (values < classes) & (values == np.round(values))
    bad = ~valid & live & (values != ignored.item())
    if not bad.any():
        return
    position = tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
    value = values[position].item()
    message = _message(classes).format(value=value, position=list(position))
    raise ValueError(f"{message} {_advice(value, classes)}")


def narrowed(labels: Checked) -> Checked:
    """64-bit host labels as JAX will hold them, without wrapping round to a valid label."""
    dtype = jax.dtypes.canonicalize_dtype(labels.dtype)
    if dtype == labels.dtype or is_floating(dtype):
        return labels
    return np.clip(labels, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def is_ignored(labels: jax.Array, ignore_index: jax.Array) -> jax.Array:
    """`labels == ignore_index` as numbers; JAX's own comparison has `uint8(156) == -100`."""
    cast = ignore_index.astype(labels.dtype)
    return (labels == cast) & (cast.astype(jnp.float32) == ignore_index.astype(jnp.float32))


def poison(
    losses: jax.Array, labels: jax.Array, live: jax.Array | None, classes: int | None
) -> jax.Array:
    """`losses`, with NaN for each live example whose label is bad, in the gradient too."""
    return losses * validity(labels, live, classes).astype(losses.dtype)


def validity(labels: jax.Array, live: jax.Array | None, classes: int | None) -> jax.Array:
    """NaN for a bad label of a live example, else 1. `classes=None` means binary targets."""
    labels = jax.lax.stop_gradient(labels)
    live = jnp.asarray(True) if live is None else live
    if classes is None:
        return _flag_bad_targets(labels, live)
    return _flag_bad_labels(labels, live, np.int32(classes))


@marks.marked(marks.LABEL_CHECK)
@jax.jit
def _flag_bad_labels(labels: jax.Array, live: jax.Array, classes: jax.Array) -> jax.Array:
    ids = labels.astype(jnp.int32)
    valid = (ids.astype(labels.dtype) == labels) & (ids >= 0) & (ids < classes)
    return _flag(live & ~valid, labels, classes - 1, _BAD_LABEL)


@marks.marked(marks.LABEL_CHECK)
@jax.jit
def _flag_bad_targets(targets: jax.Array, live: jax.Array) -> jax.Array:
    values = targets if is_floating(targets.dtype) else targets.astype(jnp.float32)
    return _flag(live & ~((values >= 0) & (values <= 1)), targets, jnp.int32(1), _BAD_TARGET)


def _flag(bad: jax.Array, labels: jax.Array, last: jax.Array, message: str) -> jax.Array:
    factor = nan_where(bad)
    if bad.size == 0:
        return factor
    return with_dormant_check(factor, _checker(message), bad, labels, last)


@functools.cache  # one function per message, so that equal programs compare equal
def _checker(message: str) -> functools.partial[None]:
    return functools.partial(_check, message + "[0, {last}].")


def _check(message: str, bad: jax.Array, labels: jax.Array, last: jax.Array) -> None:
    position, first = [], bad
    for axis in range(bad.ndim):  # reductions alone, which work however the labels are sharded
        index = jax.lax.broadcasted_iota(jnp.int32, bad.shape, axis)
        position.append(jnp.min(jnp.where(first, index, np.iinfo(np.int32).max)))
        first &= index == position[-1]
    value = jnp.sum(jnp.where(first, labels, jnp.zeros_like(labels)))
    position_array = jnp.asarray(position, jnp.int32)
    checkify.debug_check(~bad.any(), message, value=value, position=position_array, last=last)


def _message(classes: int | None) -> str:
    return f"{_BAD_TARGET}[0, 1]." if classes is None else f"{_BAD_LABEL}[0, {classes - 1}]."


def _advice(value: float, classes: int | None) -> str:
    if value == 255:
        return (
            "If this is a 0/255 mask, divide it by 255; if 255 marks pixels to leave out, pass "
            "`ignore_index=255`."
        )
    if not np.isfinite(value):
        return "Repair the data, or drop such examples with `where`."
    if value != round(value):
        fix = "" if classes is None else "; for probabilities use `xentjax.soft_cross_entropy`"
        return f"If the arguments are swapped, pass the logits first{fix}."
    return (
        f"If it marks examples to leave out, pass `ignore_index={int(value)}`; otherwise check "
        "that labels count from 0 and that the model has an output for every class."
    )
