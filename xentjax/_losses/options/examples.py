"""What every loss does above its per-example values: drop, weight and reduce them."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from xentjax._losses.options import arguments, labels
from xentjax._losses.options.arguments import Checked, Data, Reduction, Shape
from xentjax._softmax.arithmetic import keep, weigh
from xentjax._xla.sums import driftless_total


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Examples:
    """The options that concern examples. An option that is not used is None."""

    where: Checked
    weights: Checked
    reduction: Reduction = dataclasses.field(metadata={"static": True})
    ignore_index: Checked = None

    @classmethod
    def check(
        cls,
        shape: Shape,
        where: Data | None,
        weights: Data | None,
        reduction: Reduction,
        *,
        per_class: bool = True,
    ) -> Self:
        """Checks the options against the `shape` of the unreduced loss."""
        arguments.check_reduction(reduction)
        if where is not None:
            where = arguments.check_mask("where", where, ", or use `weights` to scale examples")
            advice = " To drop classes, use `class_mask`." if per_class else ""
            where = arguments.check_per_example("where", where, shape, advice)
        if weights is not None:
            weights = arguments.as_array("weights", weights)
            advice = " To weight classes, use `class_weights`." if per_class else ""
            weights = arguments.check_per_example("weights", weights, shape, advice)
        return cls(where, weights, reduction)

    def check_labels(
        self, values: Checked, ignore_index: ArrayLike | None, classes: int | None
    ) -> tuple[Self, Checked]:
        """Applies the label rules as far as Python can. `classes=None` means binary targets."""
        index = labels.check_ignore_index(ignore_index, values)
        if classes is not None:
            labels.check_label_dtype(values, classes)
        labels.check_label_values(values, self.where, index, classes)
        return self.ignoring(index), labels.narrowed(values)

    def ignoring(self, index: Checked) -> Self:
        return (
            self
            if index is None
            else dataclasses.replace(self, ignore_index=labels.narrowed(index))
        )

    def live(self, values: jax.Array | None = None) -> jax.Array | None:
        """Which examples count, given their labels; None if all do."""
        if self.ignore_index is None or values is None:
            return self.where
        kept = ~labels.is_ignored(values, self.ignore_index)
        return kept if self.where is None else kept & self.where

    def result_spec(self, unreduced: list[Any]) -> list[Any]:
        """The Explicit mesh axes of the result, given those of the unreduced loss."""
        return unreduced if self.reduction == "none" else []

    def reduce(
        self, losses: jax.Array, live: jax.Array | None, class_weight: jax.Array | None = None
    ) -> jax.Array:
        """Weights and reduces `losses`, which hold their `class_weight` already."""
        if self.weights is not None:
            losses = weigh(keep(live, self.weights.astype(losses.dtype)), losses)
        losses = keep(live, losses)
        if self.reduction == "none":
            return losses
        if self.reduction == "mean":
            total = jax.lax.stop_gradient(
                self.total(losses.shape, losses.dtype, live, class_weight)
            )
            # Dividing first keeps the mean of huge losses finite.
            losses = losses * (1 / jnp.where(total == 0, jnp.inf, total))
        return driftless_total(losses)

    def total(
        self, shape: Shape, dtype: DTypeLike, live: jax.Array | None, class_weight: jax.Array | None
    ) -> jax.Array:
        """The live examples' total weight."""
        weight = class_weight
        if self.weights is not None:
            weight = self.weights.astype(dtype) * (1 if weight is None else weight)
        if weight is not None:
            return driftless_total(jnp.broadcast_to(keep(live, weight), shape))
        if live is not None:
            return driftless_total(jnp.broadcast_to(live, shape).astype(dtype))
        return jnp.asarray(1, dtype) * math.prod(jnp.asarray(n, dtype) for n in shape)
