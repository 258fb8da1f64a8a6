"""What the softmax losses share: their options, and the step from a summary to a loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from xentjax._core import arguments, labels, meshes
from xentjax._core.arguments import Checked, Data, Shape
from xentjax._core.arithmetic import weigh
from xentjax._core.dtypes import accumulation_dtype
from xentjax._core.examples import Examples
from xentjax._core.rounding import pinned
from xentjax._softmax.logits import Logits
from xentjax._softmax.statistics import Statistics


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Softmax:
    """The options that concern classes. An option that is not used is None."""

    class_mask: Checked
    class_weights: Checked
    label_smoothing: Checked
    z_loss: Checked
    softcap: Checked
    axis: int = dataclasses.field(metadata={"static": True})
    axis_name: Any = dataclasses.field(metadata={"static": True})
    shards: int | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def check(
        cls,
        shape: Shape,
        axis: int,
        *,
        class_mask: Data | None = None,
        class_weights: Data | None = None,
        label_smoothing: ArrayLike = 0.0,
        z_loss: ArrayLike = 0.0,
        softcap: ArrayLike | None = None,
        axis_name: Any = None,
    ) -> Self:
        """Checks the options against the logits' `shape`."""
        return cls(
            arguments.check_class_mask(class_mask, shape, axis),
            arguments.check_class_weights(class_weights, shape[axis]),
            arguments.check_number("label_smoothing", label_smoothing, at_most=1, off=0),
            arguments.check_number("z_loss", z_loss, off=0),
            None if softcap is None else arguments.check_number("softcap", softcap, positive=True),
            axis,
            tuple(axis_name) if isinstance(axis_name, list) else axis_name,
        )

    def sharded_like(self, array: jax.Array, axis: int) -> Self:
        """Notes how the classes are sharded, before `left_to_compiler` hides it."""
        return dataclasses.replace(self, shards=meshes.known_shards(array, axis))

    def read(self, values: jax.Array, live: jax.Array | None, **more: Any) -> Logits:
        """The recipe for the scores of `values` under these options."""
        dtype, axis = accumulation_dtype(values.dtype), self.axis
        ids = arguments.along(self.class_ids(values.shape[axis]), axis, values.ndim)
        weights = self.class_weights
        if weights is not None:
            weights = arguments.along(weights.astype(dtype), axis, values.ndim)
        recipe = Logits(
            values,
            meshes.sharded_along(ids, values, axis),
            live=None if live is None else jnp.expand_dims(live, axis),
            class_mask=self.class_mask,
            softcap=None if self.softcap is None else self.softcap.astype(dtype),
            class_weights=weights,
            smoothed=self.label_smoothing is not None,
            axis=axis,
            axis_name=self.axis_name,
            shards=self.shards,
            **more,
        )
        # The gradient is right only if its pass reads the very numbers that the statistics saw.
        values, targets = jax.tree.map(pinned, (values, recipe.targets))
        return recipe.replace(values=meshes.varying_like(values, recipe), targets=targets)

    def class_ids(self, classes: int) -> jax.Array:
        """The ids of the `classes` that this device holds."""
        ids = jnp.arange(classes, dtype=jnp.int32)
        return ids if self.axis_name is None else ids + classes * lax.axis_index(self.axis_name)

    def weight_of(self, ids: jax.Array) -> jax.Array:
        """The class weight of each label; 0 for one that is out of range."""
        if self.axis_name is not None:
            ids = ids - self.class_ids(len(self.class_weights))[0]
        weights = self.class_weights.at[ids].get(
            mode="fill", fill_value=0, wrap_negative_indices=False
        )
        return weights if self.axis_name is None else lax.psum(weights, self.axis_name)

    def regularize(
        self, losses: jax.Array, known: Statistics, weight: jax.Array | None
    ) -> jax.Array:
        """Adds label smoothing and the z-loss, for examples of that class `weight`."""
        if self.label_smoothing is not None:
            share = self.label_smoothing.astype(losses.dtype)
            classes = lax.stop_gradient(known.masses.get("uniform", known.masses["prior"]))
            losses = weigh(1 - share, losses) + known.weighted_loss("prior") * (share / classes)
        if self.z_loss is not None:
            factor = self.z_loss.astype(losses.dtype) * (1 if weight is None else weight)
            losses += weigh(factor, jnp.square(known.top + known.log_total()))
        return losses


def count_classes(local: int, axis_name: Any) -> int:
    """The number of classes on all devices together."""
    if axis_name is None:
        return local
    try:
        return local * lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"`class_axis_name={axis_name!r}` names no mapped axis. It is for use inside "
            "`jax.shard_map`; under `jax.jit`, sharded classes need no option."
        ) from None


def labelled_loss(
    formula: Callable[[Statistics, jax.Array | None], jax.Array],
    measure: Callable[[jax.Array | None, jax.Array], Statistics],
    values: jax.Array,
    classes: int,
    examples: Examples,
    softmax: Softmax,
) -> jax.Array:
    """A loss on the hard labels `values`, by the label rules.

    `measure(live, ids)` gives the statistics, and `formula(statistics, class_weight)` the losses.
    """
    live, ids = examples.live(values), values.astype(jnp.int32)
    known = per_example(measure(live, jnp.expand_dims(ids, softmax.axis)), softmax.axis)
    dtype = known.top.dtype
    weight = None if softmax.class_weights is None else softmax.weight_of(ids).astype(dtype)
    losses = formula(known, weight) * labels.poison(values, live, classes).astype(dtype)
    return examples.reduce(losses, live, weight)


def per_example(known: Statistics, axis: int) -> Statistics:
    """The statistics without their class axis."""
    return jax.tree.map(lambda v: v.squeeze(axis), known)


def on_any_mesh(loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Lets `loss(logits, examples, softmax, ...)` run on Explicit meshes too."""

    @functools.wraps(loss)
    def wrapped(logits: jax.Array, examples: Examples, softmax: Softmax, *others: Any) -> jax.Array:
        spec = meshes.spec_of(logits)
        del spec[softmax.axis]
        spec = spec if examples.reduction == "none" else []
        softmax = softmax.sharded_like(logits, softmax.axis)
        return meshes.left_to_compiler(loss, spec, logits, examples, softmax, *others)

    return wrapped
