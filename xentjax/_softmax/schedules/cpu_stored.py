"""A CPU's summary of float32 logits that stores their exponentials for the gradient.

Most of a CPU's time goes on `exp`. The pass that writes the gradient has the same expression as
this one, so XLA computes it once, and later writes the gradient over it.
"""

import jax
import jax.numpy as jnp

from xentjax._softmax.arithmetic import keep
from xentjax._softmax.logits import Logits
from xentjax._softmax.schedules import blocks, cpu
from xentjax._softmax.summary import Summary
from xentjax._xla import accurate, prevent, reductions

_MOST_STORED = 2**22  # entries; past that, the memory is worth more than the time
_FEWEST_CLASSES = 48  # with fewer, the library's maximum loses more than is saved


def summarize(logits: Logits) -> Summary | None:
    """None where it does not pay, or where the scores would have to be stored as well."""
    if not suits(logits):
        return None
    whole, axis = logits.replace(live=None), logits.axis
    top = whole.scores().max(axis, keepdims=True)
    exponentials = accurate.exp(logits.scores() - keep(logits.live, top))
    rest, ones = blocks.fold(_rest_and_ones, blocks.add, exponentials, axis)
    operands = prevent.shared_work((whole, top))
    weighted = cpu.weighted_sums(operands, axis)
    summary = Summary(top, rest + (ones - 1).astype(rest.dtype), whole.label_score(axis), *weighted)
    return cpu.described(summary, operands, axis)


def suits(logits: Logits) -> bool:
    values, options = logits.values, (logits.class_mask, logits.softcap, logits.temperature)
    return (
        values.dtype == logits.dtype
        and logits.axis == values.ndim - 1
        and isinstance(values.size, int)
        and values.size <= _MOST_STORED
        and values.shape[-1] >= _FEWEST_CLASSES
        and logits.labels is not None
        and all(option is None for option in options)
    )


def _rest_and_ones(exponentials: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    is_one = exponentials == 1
    return reductions.unstored_sum_and_count(jnp.where(is_one, 0, exponentials), is_one, axis)
