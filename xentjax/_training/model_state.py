"""What a Flax NNX model's forward pass changes: carrying it out of a gradient, or saying so."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from xentjax._core.trees import PyTree, has_dtype
from xentjax._core.variables import (
    is_nnx,
    is_variable,
    parts,
    rebuilt,
    variables_in,
    with_visible_variables,
    working_copy,
)
from xentjax._core.warn import warn

Changes: TypeAlias = dict[int, Any]  # a variable's new value, under its place in `Call.state`

_RESHAPED = (
    "The loss added, replaced or reshaped a variable or an array of a Flax NNX object, and "
    "scaled_value_and_grad does not write that back. Update with `variable[...] = value`. Take "
    "sown values out with nnx.pop, and return them with has_aux=True."
)
_PARAMETER_CHANGED = (
    "The loss changed an nnx.Param, and scaled_value_and_grad does not write parameters back. "
    "Change it after the optimizer's step, or keep it in another kind of nnx.Variable."
)
_OUTSIDE_THE_TRACE = (
    "The loss changed the state of a Flax NNX object (such as BatchNorm's statistics or dropout's "
    "counter) that was made outside the enclosing jit, scan or vmap, so the change is lost. Make "
    "the object an argument of that transformation, or part of its carry."
)
_CAST_COPY = (
    "cast_to_compute returns a copy of this Flax NNX model, so what the forward pass changes in "
    "its {kinds} never reaches the model. Leave the model uncast and wrap the loss in "
    "xentjax.autocast(loss_fn, policy), or give the layers `dtype=policy.compute_dtype`. For "
    "inference, call model.eval() first, or cast nnx.state(model) and merge that."
)


class Call:
    """One call `fun(params, *args, **kwargs)`, to be run on copies inside another trace."""

    def __init__(
        self, fun: Callable[..., Any], params: PyTree, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.fun, self.params = with_visible_variables(fun), params
        self.args, self.kwargs = args, kwargs
        found = variables_in(self.fun, params, *args, *kwargs.values())
        self.state = [variable for variable in found if not is_nnx(variable, "Param")]

    def run(self, leaves: list[Any]) -> tuple[Any, Changes]:
        """The result with `leaves` for the `distinct_leaves` of `params`, and the new state."""
        copies: dict[int, Any] = {}
        params = self.like_params(leaves, copies)
        # A parameter that another argument holds too is a constant there, as under `jax.grad`.
        weights = [copies.pop(id(v)) for v in variables_in(self.params) if is_nnx(v, "Param")]
        fun, *args = (working_copy(tree, copies) for tree in (self.fun, *self.args))
        kwargs = {name: working_copy(tree, copies) for name, tree in self.kwargs.items()}
        objects = [o for tree in (fun, params, *args, *kwargs.values()) for o in _objects(tree)]
        state = [copies[id(variable)] for variable in self.state]
        layout, old_weights, old_state = parts(objects), _values(weights), _values(state)

        result = fun(params, *args, **kwargs)

        changes = _changes(old_state, _values(state))
        fitting = {i: new for i, new in changes.items() if _shapes(new) == _shapes(old_state[i])}
        if list(map(id, parts(objects))) != list(map(id, layout)) or len(fitting) < len(changes):
            warn(_RESHAPED)
        moved = _changes(old_weights, _values(weights))
        if any(_dtypes(new) == _dtypes(old_weights[i]) for i, new in moved.items()):  # not a cast
            warn(_PARAMETER_CHANGED)
        return result, fitting

    def like_params(self, leaves: list[Any], copies: dict[int, Any]) -> PyTree:
        remaining = iter(leaves)
        return rebuilt(self.params, lambda _: next(remaining), copies)

    def write_back(self, changes: Changes, finite: Array) -> None:
        """Advances random state, and takes the other changes only if the step was `finite`."""

        def chosen(new: Any, old: Any) -> Any:
            if has_dtype(old, jnp.floating):
                new = jnp.asarray(new, jnp.result_type(old))
            return jnp.where(finite, new, old)

        for index, value in changes.items():
            variable = self.state[index]
            if not is_nnx(variable, "RngState"):
                value = jax.tree.map(chosen, value, variable.get_raw_value())
            try:
                variable.set_raw_value(value)
            except sys.modules["flax.errors"].TraceContextError:
                warn(_OUTSIDE_THE_TRACE)


def warn_if_copy_loses_state(tree: PyTree) -> None:
    """Warns if `tree` holds an NNX model whose forward pass may change it."""
    kinds = {type(variable).__name__ for model in _objects(tree) for variable in _changing(model)}
    if kinds:
        warn(_CAST_COPY.format(kinds=" and ".join(sorted(kinds - {"RngKey"}))))


def _changing(module: Any) -> Iterator[Any]:
    """The variables of `module` that are not parameters, but for those of layers in evaluation."""
    is_idle = (
        getattr(module, "use_running_average", None) is True
        or getattr(module, "deterministic", None) is True
        or (is_nnx(module, "Dropout") and module.rate == 0)
    )

    def is_child(node: object) -> bool:
        return node is not module and (is_nnx(node, "Module") or is_variable(node))

    for child in jax.tree.leaves(module, is_leaf=is_child):
        if is_nnx(child, "Module") and child is not module:
            yield from _changing(child)
        elif is_variable(child) and not (is_idle or is_nnx(child, "Param")):
            yield child


def _objects(tree: PyTree) -> list[Any]:
    """The outermost NNX objects in `tree`, such as modules and optimizers."""
    if not variables_in(tree):
        return []
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: is_nnx(node, "Pytree"))
    return [node for node in nodes if is_nnx(node, "Pytree")]


def _values(variables: list[Any]) -> list[Any]:
    return [variable.get_raw_value() for variable in variables]


def _changes(old: list[Any], new: list[Any]) -> Changes:
    return {index: value for index, value in enumerate(new) if value is not old[index]}


def _shapes(value: PyTree) -> PyTree:
    return jax.tree.map(jnp.shape, value)


def _dtypes(value: PyTree) -> PyTree:
    return jax.tree.map(jnp.result_type, value)
