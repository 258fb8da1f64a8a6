"""Give a rewritten function the custom derivative rule of the original, rewritten likewise.

A rule is recovered by differentiating the original call, in the dtypes it was traced with.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.interpreters import ad

from xentjax._autocast.rules import dtype_of, is_float
from xentjax._jaxpr import walker
from xentjax._jaxpr.walker import Program

# Evaluates a program in mixed precision, for arguments and the results' dtypes.
Replay = Callable[[Program, Sequence[Any], Sequence[Any]], list[Any]]


def with_jvp_rule(
    eqn: JaxprEqn, body: Program, replay: Replay, wide_tangents: bool
) -> Callable[..., list[Any]]:
    """`body`, with the rule of the `custom_jvp` call `eqn`."""
    function = jax.custom_jvp(lambda *args: jaxpr_as_fun(body)(*args))
    avals, dtypes = [atom.aval for atom in eqn.invars], _result_dtypes(body)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moving = [
            i
            for i, tangent in enumerate(tangents)
            if is_float(eqn.invars[i]) and not isinstance(tangent, SymbolicZero)
        ]

        def original(args: list[Any], tangents: list[Any]) -> Any:
            return jax.jvp(_varying(eqn, args, moving), [args[i] for i in moving], tangents)

        program = jax.make_jaxpr(original)(avals, [avals[i].to_tangent_aval() for i in moving])
        given = [tangents[i] for i in moving]
        if wide_tangents:
            given = [t.astype(dtype_of(eqn.invars[i])) for t, i in zip(given, moving, strict=True)]
        flat = replay(program, [*primals, *given], dtypes * 2)
        return flat[: len(dtypes)], flat[len(dtypes) :]

    function.defjvp(rule, symbolic_zeros=True)
    return function


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Saved:
    """Residuals, with the backward pass that reads them and the arguments it has gradients for."""

    residuals: list[Any]
    backward: Callable[[], Program] = field(metadata={"static": True})
    moving: tuple[int, ...] = field(metadata={"static": True})


def with_vjp_rule(
    eqn: JaxprEqn, body: Program, replay: Replay, replay_backward: Replay, arg_dtypes: Sequence[Any]
) -> Callable[..., list[Any]]:
    """`body`, with the rule of the `custom_vjp` call `eqn`."""
    function = jax.custom_vjp(lambda *args: jaxpr_as_fun(body)(*args))
    dtypes = _result_dtypes(body)

    def forward(*primals: Any) -> tuple[list[Any], _Saved]:
        moving = tuple(i for i, p in enumerate(primals) if p.perturbed and is_float(eqn.invars[i]))

        def original(*args: Any) -> Any:
            return jax.vjp(_varying(eqn, args, moving), *(args[i] for i in moving))

        trace = jax.make_jaxpr(original, return_shape=True)
        program, (_, pullback) = trace(*(atom.aval for atom in eqn.invars))
        saved = program.out_avals[len(dtypes) :]
        flat = replay(program, [p.value for p in primals], dtypes + [None] * len(saved))

        def backward() -> Program:
            structure: Any = jax.tree.structure(pullback)
            cotangents = [var.aval.to_ct_aval() for var in eqn.outvars]
            return jax.make_jaxpr(lambda r, g: structure.unflatten(r)(g))(saved, cotangents)

        return flat[: len(dtypes)], _Saved(flat[len(dtypes) :], backward, moving)

    def pull_back(saved: _Saved, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        args = [*saved.residuals, *map(_instantiated, cotangents)]
        grads = replay_backward(saved.backward(), args, [arg_dtypes[i] for i in saved.moving])
        return tuple(map(dict(zip(saved.moving, grads, strict=True)).get, range(len(arg_dtypes))))

    function.defvjp(forward, pull_back, symbolic_zeros=True)
    return function


def linear_map(eqn: JaxprEqn, operands: Sequence[Any], replay: Replay) -> list[Any]:
    """The hand-written derivative `eqn` of a loss, with both its directions rewritten.

    They compute the logits again, and must get those that the rewritten loss saw.
    """
    avals = [atom.aval for atom in eqn.invars]
    held = [jax.typeof(operand).dtype for operand in operands]

    def forward(*leaves: Any) -> list[Any]:
        program = jax.make_jaxpr(eqn.params["forward"])(*avals)
        return replay(program, leaves, _result_dtypes(program))

    def transposed(cotangents: list[Any], *leaves: Any) -> list[Any]:
        known = [None if ad.is_undefined_primal(leaf) else leaf for leaf in leaves]
        types = [None if leaf is None else aval for leaf, aval in zip(known, avals, strict=True)]
        trace = jax.make_jaxpr(eqn.params["transposed"], return_shape=True)
        program, grads = trace(cotangents, *types)
        dtypes = [dtype for dtype, grad in zip(held, grads, strict=True) if grad is not None]
        flat = replay(program, jax.tree.leaves((cotangents, known)), dtypes)
        return jax.tree.unflatten(jax.tree.structure(grads), flat)

    return walker.bind(eqn, operands, forward=forward, transposed=transposed)


def _varying(eqn: JaxprEqn, args: Sequence[Any], moving: Sequence[int]) -> Callable[..., Any]:
    """The call `eqn`, as a function of only those arguments that are differentiated."""

    def call(*values: Any) -> list[Any]:
        given = dict(zip(moving, values, strict=True))
        return walker.bind(eqn, [given.get(i, arg) for i, arg in enumerate(args)])

    return call


def _result_dtypes(body: Program) -> list[Any]:
    return [dtype_of(atom) for atom in walker.opened(body).outvars]


def _instantiated(cotangent: Any) -> Any:
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    return ad.instantiate_zeros(ad.Zero(cotangent.aval))
