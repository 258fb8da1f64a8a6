"""A GPU's schedule for a few classes, which it merges one by one.

With no reduction in the way, XLA computes the summary and the loss in one kernel. With very few
classes, an example's statistics take as many bytes as its logits, so the gradient's kernel computes
them again.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xentjax._softmax.logits import Logits
from xentjax._softmax.schedules.reference import Renewal, Schedule
from xentjax._softmax.summary import Summary, merge_pair, of_each_class
from xentjax._xla import prevent

_MOST_RENEWED = 4  # classes; the work grows with their square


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


def sweep(
    function: Callable[..., Any], primals: tuple[Logits, ...], *others: Any, renewal: Renewal = None
) -> Any:
    logits = primals[0]
    if renewal is None or logits.values.shape[logits.axis] > _MOST_RENEWED:
        return function(primals, *others)
    logits = logits.replace(values=prevent.shared_work(logits.values))
    summary = _summary_at_each_class(lax.stop_gradient(logits))
    return function((logits,), *others[:-1], renewal(summary, logits, others[-1]))


def _summary_at_each_class(logits: Logits) -> Summary:
    """An example's `top` and `rest`, in the logits' full shape."""
    z = logits.scores()
    zeros, scores = jnp.zeros_like(z), prevent.stored_broadcasts(z, logits.axis)
    return functools.reduce(merge_pair, (Summary(one, zeros, None, {}, {}) for one in scores))


SCHEDULE = Schedule(summarize, sweep=sweep)
