"""A GPU's schedule for a few classes, which it merges one by one.

With no reduction in the way, XLA computes the summary and the loss in one kernel.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from xentjax._softmax.logits import Logits
from xentjax._softmax.schedules.reference import Schedule
from xentjax._softmax.summary import Summary, merge_pair, of_each_class


def summarize(logits: Logits, axis: int) -> Summary:
    def of_class(index: int) -> Summary:
        def pick(array: jax.Array) -> jax.Array:
            return (
                lax.index_in_dim(array, index % array.shape[axis], axis, keepdims=False)
                if array.ndim
                else array
            )

        return of_each_class(jax.tree.map(pick, logits))

    summary = functools.reduce(merge_pair, map(of_class, range(logits.values.shape[axis])))
    return jax.tree.map(lambda v: jnp.expand_dims(v, axis), summary)


SCHEDULE = Schedule(summarize)
