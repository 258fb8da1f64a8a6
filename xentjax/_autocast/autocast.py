"""Mixed precision as a function transformation."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from xentjax._autocast.rewriter import Rewriter
from xentjax._core import marks
from xentjax._core.dtypes import is_half
from xentjax._core.variables import parts, variables_in, with_visible_variables, working_copy
from xentjax._training.policy import Policy

Params = ParamSpec("Params")
Result = TypeVar("Result")

_COMPUTED = object()  # stands for a tracer, which must not outlive its trace


def autocast(fun: Callable[Params, Result], policy: Policy) -> Callable[Params, Result]:
    """Run a function in mixed precision, with no change to its code.

    Matmuls and convolutions take their operands in `policy.compute_dtype`, forwards and
    backwards, accumulate in float32, and round their result once. Arithmetic, sums and linear
    algebra run in float32. Operations that only move or pick entries, such as ReLU, reshapes,
    concatenation and max pooling, run in half precision wherever that changes no value. Anything
    else runs as it was traced.

    The results have the shapes and dtypes that `fun` gives, and gradients have their parameters'.
    It composes with `jit`, `grad`, `vmap` and `scaled_value_and_grad` in any order. In float16,
    gradients still need a loss scale.

    Args:
        fun: Any function that JAX can trace, or a Flax NNX module. What it changes in NNX objects
            among its arguments, such as running statistics, is written back to them.
        policy: Only its `compute_dtype` is used. If that is float32, `fun` itself is returned.

    Returns:
        A function with the signature of `fun`.

    Examples:
        >>> import jax.numpy as jnp, xentjax
        >>> def energy(w, x):
        ...     return jnp.sum((x @ w) ** 2)
        >>> mixed = xentjax.autocast(energy, xentjax.Policy.from_name("mixed_float16"))
        >>> mixed(jnp.ones((300, 2)), jnp.ones((1, 300)))  # past 65504, the largest float16
        Array(180000., dtype=float32)
    """
    _require_function(fun, "autocast")
    if not isinstance(policy, Policy):
        raise TypeError(
            f"autocast needs a xentjax.Policy, not {policy!r}. "
            'Make one with xentjax.Policy.from_name("mixed_bfloat16").'
        )
    if not is_half(policy.compute_dtype):
        return fun
    if policy.compute_dtype not in (jnp.float16, jnp.bfloat16):
        raise ValueError(f"autocast computes in float16 or bfloat16, not {policy.compute_dtype}.")
    rewriter = Rewriter(np.dtype(policy.compute_dtype))

    @functools.wraps(fun, updated=())
    def mixed(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        return _call(rewriter, fun, args, kwargs)

    return mixed


def full_precision(fun: Callable[Params, Result]) -> Callable[Params, Result]:
    """Mark a function that `autocast` must leave as it was written, derivatives included.

    Its arguments arrive in the dtypes they would have without `autocast`, though with whatever
    rounding they have already had. Outside `autocast` the mark has no effect.

    Examples:
        >>> import jax.numpy as jnp, xentjax
        >>> policy = xentjax.Policy.from_name("mixed_bfloat16")
        >>> x = jnp.full((1, 1), 257.0)
        >>> print(xentjax.autocast(jnp.matmul, policy)(x, x))
        [[65536.]]
        >>> print(xentjax.autocast(xentjax.full_precision(jnp.matmul), policy)(x, x))
        [[66049.]]
    """
    _require_function(fun, "full_precision")
    return marks.marked(marks.FULL_PRECISION)(fun)


def _require_function(fun: object, name: str) -> None:
    if not callable(fun):
        raise TypeError(
            f"{name} takes a function, but got {type(fun).__name__}. "
            f"Wrap the function, and then call what {name} returns."
        )


def _call(
    rewriter: Rewriter, fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Trace `fun` with its arguments closed over, so that none has to be declared static."""
    given = [with_visible_variables(fun), *args, *kwargs.values()]
    variables = variables_in(*given)
    traced: dict[str, Any] = {}

    def arrays() -> list[Any]:
        copies: dict[int, Any] = {}
        own = [working_copy(x, copies) for x in given]
        objects = [copy for copy, x in zip(own, given, strict=True) if copy is not x]
        before = parts(objects)
        positional, named = own[1 : 1 + len(args)], own[1 + len(args) :]
        result = own[0](*positional, **dict(zip(kwargs, named, strict=True)))
        if list(map(id, parts(objects))) != list(map(id, before)):
            raise ValueError(_STRUCTURE_CHANGED)
        changed = {
            index: copies[id(variable)]
            for index, variable in enumerate(variables)
            if copies[id(variable)].get_raw_value() is not variable.get_raw_value()
        }
        leaves, traced["structure"] = jax.tree.flatten((result, changed))
        traced["leaves"] = [_COMPUTED if _is_traced(leaf) else leaf for leaf in leaves]
        return list(filter(_is_traced, leaves))

    computed = iter(rewriter.run(jax.make_jaxpr(arrays)(), []))
    leaves = [_as_array(next(computed)) if x is _COMPUTED else x for x in traced["leaves"]]
    result, changed = traced["structure"].unflatten(leaves)
    for index, copy in changed.items():
        variables[index].set_raw_value(copy.get_raw_value())
    return result


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _as_array(value: Any) -> Any:
    """A result that turned out to be a literal is a NumPy value or a Python number."""
    aval = jax.typeof(value)
    is_placeholder = aval.dtype == jax.dtypes.float0  # the gradient of an integer
    return np.zeros(aval.shape, aval.dtype) if is_placeholder else jnp.asarray(value)


_STRUCTURE_CHANGED = (
    "Under autocast, a function may update the variables of a Flax NNX object, but not add, "
    "replace or remove a variable or an array. Update with `variable[...] = value`, and "
    "take sown values out with nnx.pop before the function ends."
)
