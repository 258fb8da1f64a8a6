"""Trace one call with its arguments closed over, so that none has to be declared static."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xentjax._core.trees import PyTree, has_dtype, path_name
from xentjax._core.variables import (
    is_variable,
    parts,
    variables_in,
    with_visible_variables,
    working_copy,
)

_COMPUTED = object()  # stands for a tracer, which must not outlive its trace

_STRUCTURE_CHANGED = (
    "Under autocast, a function may update the variables of a Flax NNX object, but not add, "
    "replace or remove a variable or an array. Update with `variable[...] = value`, and "
    "take sown values out with nnx.pop before the function ends."
)

Place = tuple[int, int]  # an argument, and one of its `parts`


class Call:
    """`fun(*args, **kwargs)`. `fun` counts as the first argument, since it may be a module."""

    def __init__(self, fun: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]):
        self._given = [with_visible_variables(fun), *args, *kwargs.values()]
        self._fun, self._count, self._keywords = fun, len(args), list(kwargs)
        self._variables = variables_in(*self._given)

    def arrays(self) -> dict[Place, tuple[str, Any]]:
        """Each floating-point array of the arguments, with a path that starts at their names."""
        names = ["", *_parameter_names(self._fun, self._count), *self._keywords]
        found = {}
        for i, (name, tree) in enumerate(zip(names, self._given, strict=True)):
            with contextlib.suppress(ValueError):  # not a tree, as a dict of unsortable keys is not
                for j, (path, part) in enumerate(jax.tree.leaves_with_path(tree, is_variable)):
                    leaf = part.get_raw_value() if is_variable(part) else part
                    if has_dtype(leaf, jnp.floating) and np.ndim(leaf):
                        found[i, j] = f"{name}/{path_name(path)}".strip("/"), leaf
        return found

    def trace(self, inputs: dict[Place, Any]) -> Any:
        """The program of the call. Its arguments are `inputs`, and all else is constant."""

        def computed(*tracers: Any) -> list[Any]:
            copies: dict[int, Any] = {}
            own = [working_copy(tree, copies) for tree in self._given]
            own = _substituted(own, dict(zip(inputs, tracers, strict=True)))
            leaves, self._structure = jax.tree.flatten(self._run(own, copies))
            self._leaves = [_COMPUTED if _is_traced(leaf) else leaf for leaf in leaves]
            return list(filter(_is_traced, leaves))

        return jax.make_jaxpr(computed)(*inputs.values())

    def finish(self, computed: Sequence[Any]) -> Any:
        """The call's result, from those of its program. Changed variables are written back."""
        values = iter(computed)
        leaves = [_as_array(next(values)) if x is _COMPUTED else x for x in self._leaves]
        result, changed = self._structure.unflatten(leaves)  # type: ignore[attr-defined]
        for index, copy in changed.items():
            self._variables[index].set_raw_value(copy.get_raw_value())
        return result

    def _run(self, own: list[Any], copies: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
        objects = [tree for tree in own if variables_in(tree)]
        variables = [copies[id(variable)] for variable in self._variables]
        layout, values = parts(objects), [variable.get_raw_value() for variable in variables]
        positional, named = own[1 : 1 + self._count], own[1 + self._count :]
        result = own[0](*positional, **dict(zip(self._keywords, named, strict=True)))
        if list(map(id, parts(objects))) != list(map(id, layout)):
            raise ValueError(_STRUCTURE_CHANGED)
        return result, {i: v for i, v in enumerate(variables) if v.get_raw_value() is not values[i]}


def _substituted(trees: list[PyTree], values: dict[Place, Any]) -> list[PyTree]:
    """`trees` with `values` in their places. A variable takes its value in place."""
    for i in {i for i, _ in values}:
        structure: Any
        items, structure = jax.tree.flatten(trees[i], is_variable)
        for j, item in enumerate(items):
            if (i, j) in values and is_variable(item):
                item.set_raw_value(values[i, j])
            elif (i, j) in values:
                items[j] = values[i, j]
        trees[i] = structure.unflatten(items)
    return trees


def _parameter_names(fun: Callable[..., Any], count: int) -> list[str]:
    parameters = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = list(inspect.signature(fun).parameters.values())
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (names + [""] * count)[:count]


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _as_array(value: Any) -> Any:
    """A result that turned out to be a literal is a NumPy value or a Python number."""
    aval = jax.typeof(value)
    is_placeholder = aval.dtype == jax.dtypes.float0  # the gradient of an integer
    return np.zeros(aval.shape, aval.dtype) if is_placeholder else jnp.asarray(value)
