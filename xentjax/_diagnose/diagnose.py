"""Find where a function's NaN or infinity is born."""

import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from xentjax._core.trees import path_name
from xentjax._core.variables import rebuilt, variables_in, with_visible_variables
from xentjax._diagnose.faults import faults_of
from xentjax._diagnose.report import Report, some
from xentjax._diagnose.stepper import Stepper
from xentjax._diagnose.values import Value, is_finite
from xentjax._jaxpr import walker

_ANNOUNCEMENTS = {"debug_print", "debug_callback", "io_callback", "check"}


def diagnose(fun: Callable[..., Any], /, *args: Any) -> Report:
    """Run `fun(*args)`, and follow each NaN or infinity in its results back to its birth.

    The function runs one operation at a time, through `jit`, loops, branches, `checkpoint`,
    `shard_map` and custom derivatives, and every bad entry is tracked by itself. It then runs once
    compiled, for comparison. A value is blamed if it reaches a result, a variable that `fun`
    updates in place, or a guard such as `skip_nonfinite`. One that `where` discards is not, nor is
    a `-inf` mask while it stays one.

    The arguments are left as they are, even if `fun` donates or updates them, and callbacks that
    return nothing, such as `jax.debug.print`, do not run.

    Args:
        fun: Anything that `jax.jit` could trace: a loss, its gradient or a whole training step.
        *args: Its arguments, as concrete pytrees or Flax NNX objects. Arrays of numbers and
            Python floats are traced, and other leaves are passed as they are. Bind keyword
            arguments with `functools.partial`.

    Returns:
        A `Report`. Print it, or test `report.ok`.

    Examples:
        >>> import jax.numpy as jnp, xentjax
        >>> def loss(p):
        ...     return -jnp.log(p).mean()
        >>> print(xentjax.diagnose(loss, jnp.array([0.5, 0.0])))
        Log of zero
          at         ... in loss
                     return -jnp.log(p).mean()
          operation  log, in the forward pass
          operands   float32[2] from 0 to 0.5
          went bad   1 of 2 float32 entries, first -inf at [1]
          reaches    result
          cause      log(0.0) is -inf.
          fix        Stay with logits, ...
    """
    if not callable(fun):
        raise TypeError(
            f"diagnose takes a function and then its arguments, but got {type(fun).__name__}. "
            "Write diagnose(f, x), not diagnose(f(x))."
        )
    with jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
        return _examine(_trace(fun, args))


class _Traced(NamedTuple):
    program: ClosedJaxpr
    args: list[Any]
    arg_names: list[str]
    result_names: list[str]


def _trace(fun: Callable[..., Any], args: tuple[Any, ...]) -> _Traced:
    names = _parameter_names(fun, len(args))
    if variables_in(bound := with_visible_variables(fun)):  # as the model is in diagnose(model, x)
        fun, args, names = operator.call, (bound, *args), ["fun", *names]
    # An array that is passed twice, as tied weights are, is one input.
    inputs = {id(leaf): (name, leaf) for name, leaf in reversed(_named_leaves(args, names))}
    inputs = dict(reversed(inputs.items()))
    result_names: list[str] = []

    def flat(*tracers: Any) -> list[Any]:
        traced = dict(zip(inputs, tracers, strict=True))
        copies = rebuilt(args, lambda leaf: traced.get(id(leaf), leaf), {})
        results = _named_leaves([fun(*copies)], ["result"])
        unchanged = set(map(id, tracers))
        results += [item for item in _named_leaves(copies, names) if id(item[1]) not in unchanged]
        result_names[:] = [name for name, _ in results]
        return [leaf for _, leaf in results]

    leaves = [leaf for _, leaf in inputs.values()]
    program = jax.make_jaxpr(flat)(*leaves)
    under_jit = jnp.zeros(())  # a tracer there, even if no argument is
    if any(isinstance(leaf, jax.core.Tracer) for leaf in [under_jit, *leaves, *program.consts]):
        raise TypeError(
            "diagnose needs concrete values, so it cannot run under jit, grad or vmap. "
            "Put the transformation inside: diagnose(jax.grad(f), x)."
        )
    return _Traced(
        walker.without(program, _only_announces),
        [jnp.asarray(leaf) for leaf in leaves],
        [name for name, _ in inputs.values()],
        result_names,
    )


def _parameter_names(fun: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"args/{i}" for i in range(count)]


def _named_leaves(trees: Sequence[Any], names: list[str]) -> list[tuple[str, Any]]:
    """The arrays and floats of `trees`, each with its path."""
    return [
        (path_name((jax.tree_util.GetAttrKey(name), *path)), leaf)
        for name, tree in zip(names, trees, strict=True)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if _is_numeric(leaf)
    ]


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):  # a batch may hold file names or dates too
        return leaf.dtype.kind not in "OSUTMm"
    return isinstance(leaf, jax.Array | float | complex) and not isinstance(leaf, jax.Ref)


def _only_announces(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _ANNOUNCEMENTS and not eqn.outvars


def _examine(traced: _Traced) -> Report:
    stepper = Stepper()
    ledger = stepper.ledger
    args = [ledger.admit(x, None, n) for x, n in zip(traced.args, traced.arg_names, strict=True)]
    values = stepper.run(traced.program, args)
    refs = [stepper.refs[id(const)] for const in traced.program.consts if id(const) in stepper.refs]
    results = list(zip(traced.result_names + ["a jax.Ref"] * len(refs), values + refs, strict=True))

    spoiled: dict[int, list[str]] = defaultdict(list)
    masked = []
    for name, value in results:
        blamed = _blamed(value)
        for number in blamed:
            spoiled[number].append(name)
        if value.is_bad and not blamed:
            masked.append(name)
    reaches_results = bool(spoiled)
    caught = [number for number, origin in enumerate(ledger.origins, 1) if origin.caught_by]
    faults = faults_of(ledger, {number: [] for number in caught} | spoiled)

    notes, only_when = [], None
    if caught and not reaches_results:
        notes.append("The results are finite, because a check kept these values out of them.")
    else:
        bad = _bad_when_compiled(traced, results, stepper)
        if bad and not reaches_results:
            only_when = "compiled"
            notes.append(_ONLY_COMPILED.format(some(bad)))
        elif reaches_results and not bad:
            only_when = "op by op"
            notes.append(_ONLY_OP_BY_OP)
    if masked:
        notes.append(f"The -inf in {some(masked)} is taken for a deliberate mask.")
    return Report(faults, only_when, tuple(notes))


def _blamed(value: Value) -> list[int]:
    """The origins of a result's bad entries, less its masks."""
    if not value.is_bad:
        return []
    return [int(number) for number in np.unique(value.numbers()[~_is_mask(value)]) if number]


def _is_mask(value: Value) -> np.ndarray:
    return (value.numbers() < 0) & (np.asarray(value.array) == -np.inf)


def _bad_when_compiled(
    traced: _Traced, results: list[tuple[str, Value]], stepper: Stepper
) -> list[str]:
    """The names of the results that are bad when the whole program is compiled."""
    originals = traced.program.consts

    def run(consts: list[Any], args: list[Any]) -> list[Any]:
        pairs = list(zip(consts, originals, strict=True))
        consts = [jax.new_ref(x) if isinstance(old, jax.Ref) else x for x, old in pairs]
        arrays = jax.core.eval_jaxpr(traced.program.jaxpr, consts, *args)
        used = [x for x, old in zip(consts, originals, strict=True) if id(old) in stepper.refs]
        return [*arrays, *map(jax.freeze, used)]

    contents = [const[...] if isinstance(const, jax.Ref) else const for const in originals]
    return [
        name
        for (name, value), array in zip(results, jax.jit(run)(contents, traced.args), strict=True)
        if not is_finite(array)
        and not (np.isfinite(host := np.asarray(array)) | (_is_mask(value) & (host < 0))).all()
    ]


_ONLY_COMPILED = (
    "The fault appears only when compiled, in {}: op by op, all is well. The compiler reorders and "
    "fuses arithmetic and skips some roundings, so look for a value at the very edge of what an "
    "operation accepts, such as the root or log of a difference that should be zero."
)
_ONLY_OP_BY_OP = (
    "This appears only op by op: compiled, the results are finite. The compiler happens to "
    "simplify the fault away or to keep extra precision there, and on another device it may not."
)
