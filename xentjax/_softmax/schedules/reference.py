"""The interface of a schedule, and the plain schedule that all others must agree with."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from xentjax._softmax.logits import Logits
from xentjax._softmax.summary import Summary, along_axis, merge, of_each_class, reduce_along

Renewal: TypeAlias = Callable[[Summary, Logits, Any], Any] | None


def summarize(logits: Logits, axis: int) -> Summary:
    """The summary of the classes along `axis`, which is kept with size 1."""
    return merge(of_each_class(logits), *along_axis(axis))


def in_one_reduction(parts: Summary, axis: int) -> Summary:
    """Merges the parts along `axis`, which is kept with size 1, reading each of them once."""
    return jax.tree.map(lambda v: jnp.expand_dims(v, axis), reduce_along(parts, axis))


def total(terms: Callable[..., Any], operands: tuple[Any, ...], axis: int) -> Any:
    """Sums each array of `terms(*operands)`, an elementwise function, over `axis`, keeping it."""
    return jax.tree.map(lambda v: jnp.sum(v, axis, keepdims=True), terms(*operands))


def sweep(
    function: Callable[..., Any], primals: tuple[Logits, ...], *others: Any, renewal: Renewal = None
) -> Any:
    """Calls `function(primals, *others)`, the elementwise pass that writes a gradient.

    Given a `renewal`, a schedule may summarise the logits again and replace the last of `others` by
    `renewal(summary, logits, last)`, so that it need not be stored.
    """
    return function(primals, *others)


class Schedule(NamedTuple):
    """The three jobs above. A schedule replaces those that it does faster or in less memory.

    `share` may give a summary that leaves some of its work for a sweep. Unlike `summarize`, it is
    told which examples are live, so that it can read them as the sweep does.
    """

    summarize: Callable[[Logits, int], Summary] = summarize
    total: Callable[[Callable[..., Any], tuple[Any, ...], int], Any] = total
    sweep: Callable[..., Any] = sweep
    share: Callable[[Logits], Summary | None] = lambda _: None

    def prepare(self, logits: Logits) -> Summary:
        """The summary of logits that a sweep will read next."""
        return self.share(logits) or self.summarize(logits.replace(live=None), logits.axis)
