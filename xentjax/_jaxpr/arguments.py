"""Copies of a function's arguments that it may change while it is traced.

Flax NNX layers update their variables in place, and refuse to do so inside a trace that the
variables were made outside of.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax


def is_variable(node: object) -> bool:
    """Whether `node` is a Flax NNX variable. Flax is optional, so it is not imported to ask."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable)


def parts(tree: Any) -> list[Any]:
    """The leaves of `tree`, with an NNX variable counted as one."""
    return jax.tree.leaves(tree, is_leaf=is_variable)


def variables_in(tree: Any) -> list[Any]:
    """The NNX variables of `tree`, a shared one once."""
    return list({id(node): node for node in parts(tree) if is_variable(node)}.values())


def with_visible_variables(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun` as a pytree of the variables that it is bound to, if it is a method or a partial."""
    if inspect.ismethod(fun) and variables_in(fun.__self__):
        return jax.tree_util.Partial(fun.__func__, fun.__self__)
    if isinstance(fun, functools.partial) and variables_in((fun.args, fun.keywords)):
        return jax.tree_util.Partial(fun.func, *fun.args, **fun.keywords)
    return fun


def rebuilt(tree: Any, replace: Callable[[Any], Any], copies: dict[int, Any]) -> Any:
    """A copy of `tree` with `replace` applied to its leaves, in which shared variables stay so.

    `copies` receives the copy of each variable, under the `id` of the original.
    """

    def rebuild(node: Any) -> Any:
        if not is_variable(node):
            return replace(node)
        if id(node) not in copies:
            copies[id(node)] = jax.tree.map(replace, node)
        return copies[id(node)]

    return jax.tree.map(rebuild, tree, is_leaf=is_variable)
