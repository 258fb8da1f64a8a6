"""An output layer, and the matmuls on one chunk of its classes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from xentjax._core.meshes import varying_like
from xentjax._softmax.logits import Logits
from xentjax._softmax.passes import shards_of
from xentjax._softmax.tangents import Moving
from xentjax._xla import prevent


class Change(NamedTuple):
    """A tangent or a gradient of a `Head`. What is not differentiated is None, or left out."""

    hidden: jax.Array | None  # in the wide dtype, so that it is summed before it is rounded
    kernel: jax.Array | None
    recipe: Moving


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    hidden: jax.Array  # [..., width]
    kernel: jax.Array  # [width, classes]
    recipe: Logits  # for the bias, to which each chunk's product is added
    chunk_size: int = dataclasses.field(metadata={"static": True})
    precision: Any = dataclasses.field(metadata={"static": True})

    def in_shards(self) -> Self:
        """With the classes as `[shards, classes / shards]`, so that slicing never gathers them."""
        shards = shards_of(self.recipe, self.kernel)
        if shards == 1:  # XLA would copy the kernel to give it an axis of size 1
            return dataclasses.replace(self, recipe=self.recipe.replace(shards=1))
        recipe = split_classes(self.recipe, shards).replace(axis=self.hidden.ndim, shards=1)
        size = -(-self.chunk_size // shards)
        return dataclasses.replace(
            self, kernel=split_classes(self.kernel, shards), recipe=recipe, chunk_size=size
        )

    @property
    def is_split(self) -> bool:
        return self.kernel.ndim == 3

    def split(self, tree: Any) -> Any:
        """Arrays with classes last, in the shape that `in_shards` gave this head's."""
        return split_classes(tree, self.kernel.shape[1]) if self.is_split else tree

    def chunk(self, start: Any, size: int) -> Self:
        kernel, start = prevent.hoisted_widening(self.kernel, start)
        kernel, recipe = slice_classes((kernel, self.recipe), start, size)
        if recipe.class_mask is not None:  # a NaN in a dropped class must not reach `hidden`
            used = recipe.class_mask.any(tuple(range(self.hidden.ndim - 1)))
            kernel = jnp.where(used[None], kernel, 0)
        return dataclasses.replace(self, kernel=kernel, recipe=recipe)

    def logits(self) -> Logits:
        return self.recipe.replace(
            values=self.project(self.hidden, self.kernel) + self.recipe.values
        )

    def project(self, hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        return self.matmul("...w,wc->...c", hidden, kernel)

    def zeros(self, like: Change) -> Change:
        """A zero change of the arrays that `like` has an entry for."""
        return Change(
            None if like.hidden is None else jnp.zeros_like(self.hidden, self.recipe.dtype),
            None if like.kernel is None else jnp.zeros_like(self.kernel),
            {name: jnp.zeros_like(getattr(self.recipe, name)) for name in like.recipe},
        )

    def pull_back(self, slope: jax.Array, hidden_t: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The wide gradients of `hidden` and `kernel`, given that of their product."""
        unit = _unit(slope) if self.hidden.dtype == jnp.float16 else 1.0
        of_hidden = self.matmul("...c,wc->...w", slope / unit, self.kernel) * unit
        return of_hidden, self.matmul("w...,...c->wc", hidden_t, slope / unit) * unit

    def matmul(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = prevent.folded_transpose(a.astype(self.hidden.dtype)), b.astype(self.hidden.dtype)
        return jnp.einsum(
            subscripts.replace("c", "sc") if self.is_split else subscripts,
            a,
            b,
            precision=self.precision,
            preferred_element_type=self.recipe.dtype,
        )

    def fold(self, step: Callable[[Any, Self, Any, int], Any], carry: Any) -> Any:
        """Calls `carry = step(carry, chunk, start, size)` for each chunk."""
        carry, classes = varying_like(carry, self), self.kernel.shape[-1]
        size = min(self.chunk_size, classes)
        count, left_over = divmod(classes, size)

        def visit(carry: Any, start: Any, size: int) -> Any:
            return step(carry, self.chunk(start, size), start, size)

        if left_over:  # first, so that the loop writes straight into the result's buffer
            carry = visit(carry, count * size, left_over)
        starts = jnp.arange(count, dtype=jnp.int32) * size
        return lax.scan(lambda carry, start: (visit(carry, start, size), None), carry, starts)[0]


def _unit(slope: jax.Array) -> jax.Array:
    """A power of two that puts the largest slope near 2⁸, where float16 has room on both sides."""
    _, exponent = jnp.frexp(jnp.max(jnp.abs(lax.stop_gradient(slope)), initial=0))
    return jnp.ldexp(jnp.ones((), slope.dtype), jnp.maximum(exponent, -100) - 8)


def split_classes(tree: Any, shards: int) -> Any:
    def one(array: jax.Array) -> jax.Array:
        if array.ndim == 0:
            return array
        *leading, classes = array.shape
        return (
            array[..., None] if classes == 1 else array.reshape(*leading, shards, classes // shards)
        )

    return jax.tree.map(one, tree)


def slice_classes(tree: Any, start: Any, size: int) -> Any:
    def one(array: jax.Array) -> jax.Array:
        if array.ndim == 0 or array.shape[-1] == 1:
            return array
        return lax.dynamic_slice_in_dim(array, start, size, -1, allow_negative_indices=False)

    return jax.tree.map(one, tree)
