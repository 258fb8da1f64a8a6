"""Have the backward pass compute an activation such as GELU again. This changes no value.

XLA repeats cheap arithmetic by itself, but it stores a `tanh`. Under `autocast` that is a float32
array as wide as the widest layer, beside the half-precision one that it was computed from.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from xentjax._autocast import rules
from xentjax._autocast.rules import Rule
from xentjax._jaxpr import primitives, walker
from xentjax._jaxpr.walker import Program

_ELEMENTWISE = primitives.ELEMENTWISE | {"broadcast_in_dim", "reshape"}  # those two for a bias


def with_checkpoints(program: Program) -> Program:
    """`program` with a checkpoint on each elementwise run after a matmul that hides a tanh."""
    jaxpr = walker.opened(program)
    if not any(map(_is_tanh, jaxpr.eqns)):
        return program
    last_read = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in walker.variables(eqn.invars)}
    last_read.update(dict.fromkeys(walker.variables(jaxpr.outvars), len(jaxpr.eqns)))
    matmuls = (eqn for eqn in jaxpr.eqns if eqn.primitive.name in primitives.MATMULS)
    rounded = {eqn.outvars[0] for eqn in matmuls if rules.rule_for(eqn, False) is Rule.MATMUL}
    eqns: list[JaxprEqn] = []
    end = 0
    for is_elementwise, group in itertools.groupby(jaxpr.eqns, _is_elementwise):
        run = list(group)
        end += len(run)
        results = [var for eqn in run for var in eqn.outvars if last_read.get(var, 0) >= end]
        hides = is_elementwise and any(_is_tanh(e) and e.outvars[0] not in results for e in run)
        reads_half = any(rounded.intersection(walker.variables(eqn.invars)) for eqn in run)
        eqns += [_checkpoint(run, results)] if hides and reads_half and results else run
    new = jaxpr.replace(eqns=eqns)
    return new if jaxpr is program else ClosedJaxpr(new, program.consts)


def _is_tanh(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "tanh"


def _is_elementwise(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _ELEMENTWISE


def _checkpoint(run: Sequence[JaxprEqn], results: list[Any]) -> JaxprEqn:
    """One equation that does what `run` does."""
    made = {var for eqn in run for var in eqn.outvars}
    read = (var for eqn in run for var in walker.variables(eqn.invars))
    inputs = list(dict.fromkeys(var for var in read if var not in made))

    def evaluate(*args: Any) -> list[Any]:
        values = dict(zip(inputs, args, strict=True))
        for eqn in run:
            operands = [x.val if isinstance(x, Literal) else values[x] for x in eqn.invars]
            with walker.source_of(eqn):
                values.update(zip(eqn.outvars, walker.bind(eqn, operands), strict=True))
        return [values[var] for var in results]

    with run[0].ctx.manager:
        (call,) = jax.make_jaxpr(jax.checkpoint(evaluate))(*(var.aval for var in inputs)).eqns
    source = call.source_info.replace(traceback=None)  # each equation inside has its whole own
    return call.replace(invars=inputs, outvars=results, source_info=source)
