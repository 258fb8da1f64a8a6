"""Leave marks on some equations of a program, for the rewriter to read."""

import weakref
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from xentjax._jaxpr import walker
from xentjax._jaxpr.walker import Program

# What has been made from each program. Handing JAX the same jaxpr again reuses its compilation.
Cache: TypeAlias = weakref.WeakKeyDictionary[Program, dict[Any, Program]]

# For an equation and one of the programs that it runs, the program to run in its place.
Bodies: TypeAlias = Mapping[tuple[JaxprEqn, Program], Program]


def with_marks(
    program: Program, mark: str, eqns: Collection[JaxprEqn], bodies: Bodies, cache: Cache
) -> Program:
    """`program` with `mark` on its equations `eqns`, and with other `bodies`."""
    bodies = {(eqn, old): new for (eqn, old), new in bodies.items() if new is not old}
    if not eqns and not bodies:
        return program
    callers = {eqn for eqn, _ in bodies}

    def replaced(eqn: JaxprEqn, param: Any) -> Any:
        if type(param) is tuple:
            return tuple(replaced(eqn, item) for item in param)
        return bodies.get((eqn, param), param) if isinstance(param, Jaxpr | ClosedJaxpr) else param

    def edited(eqn: JaxprEqn) -> JaxprEqn:
        source, params = eqn.source_info, eqn.params
        if eqn in eqns:
            source = source.replace(name_stack=source.name_stack.extend(mark))
        if eqn in callers:
            params = {name: replaced(eqn, param) for name, param in params.items()}
        return eqn.replace(source_info=source, params=params)

    known, key = cache.setdefault(program, {}), (mark, frozenset(eqns), frozenset(bodies.items()))
    if key not in known:
        jaxpr = walker.opened(program)
        new = jaxpr.replace(eqns=list(map(edited, jaxpr.eqns)))
        known[key] = new if jaxpr is program else ClosedJaxpr(new, program.consts)
    return known[key]
