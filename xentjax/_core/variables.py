"""Finding and copying the variables of Flax NNX, which is optional and so never imported here.

NNX layers update their variables in place, and refuse to do so inside a trace that the variables
were made outside of. So whatever traces a user's function gives it copies, and reads them after.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from xentjax._core.trees import PyTree


def is_nnx(node: object, kind: str) -> bool:
    """Whether `node` is an instance of the class `flax.nnx.<kind>`."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, getattr(nnx, kind))


def is_variable(node: object) -> bool:
    return is_nnx(node, "Variable")


def parts(tree: PyTree) -> list[Any]:
    """The leaves of `tree`, with a variable counted as one."""
    return jax.tree.leaves(tree, is_leaf=is_variable)


def variables_in(*trees: PyTree) -> list[Any]:
    """The variables of `trees`, a shared one once."""
    found = []
    for tree in trees:
        with contextlib.suppress(ValueError):  # not a tree, as a dict of unsortable keys is not
            found += parts(tree)
    return list({id(node): node for node in found if is_variable(node)}.values())


def distinct_leaves(tree: PyTree) -> list[Any]:
    """The leaves of `tree` in the order that `rebuilt` replaces them: a shared variable's once."""
    distinct = {id(part) if is_variable(part) else -i: part for i, part in enumerate(parts(tree))}
    return jax.tree.leaves(list(distinct.values()))


def with_visible_variables(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun` as a pytree of the variables that it is bound to, if it is a method or a partial."""
    if inspect.ismethod(fun) and variables_in(fun.__self__):
        return jax.tree_util.Partial(fun.__func__, fun.__self__)
    if isinstance(fun, functools.partial) and variables_in((fun.args, fun.keywords)):
        return jax.tree_util.Partial(fun.func, *fun.args, **fun.keywords)
    return fun


def rebuilt(tree: PyTree, replace: Callable[[Any], Any], copies: dict[int, Any]) -> PyTree:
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


def working_copy(tree: PyTree, copies: dict[int, Any]) -> PyTree:
    """`tree` with variables that the present trace may update; `tree` itself if it has none."""
    return rebuilt(tree, lambda leaf: leaf, copies) if variables_in(tree) else tree
