"""Run a program one operation at a time, through its calls, loops and branches."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from xentjax._diagnose.labels import is_label_check
from xentjax._diagnose.ledger import Ledger
from xentjax._diagnose.shards import Shards, Whole
from xentjax._diagnose.values import Value, aligned, compact, is_finite
from xentjax._jaxpr import primitives, walker
from xentjax._jaxpr.sites import Scope, Site
from xentjax._jaxpr.walker import Program


@dataclass(frozen=True)
class Stepper:
    """Evaluates programs on `Value`s. A `jax.Ref` is a `Value` whose array is replaced."""

    ledger: Ledger = field(default_factory=Ledger)
    refs: dict[int, Value] = field(default_factory=dict)  # stand-ins for the user's, by `id`
    shards: Whole = field(default_factory=Whole)
    bodies: dict[JaxprEqn, Shards] = field(default_factory=dict)  # kept for their compilations
    active: Any = True

    def run(
        self,
        program: Program,
        args: Sequence[Value],
        caller: Site | None = None,
        index: int | None = None,
    ) -> list[Value]:
        scope = Scope(walker.opened(program), caller, index, self.active)
        return walker.walk(
            program,
            args,
            lambda eqn, operands: self._visit(Site(eqn, scope), operands),
            lambda value, aval, eqn: self._constant(
                value, aval, Site(eqn, scope) if eqn else caller
            ),
        )

    def _constant(self, value: Any, aval: Any, site: Site | None) -> Value:
        if isinstance(value, jax.Ref):
            if id(value) not in self.refs:
                self.refs[id(value)] = self.ledger.admit(value[...], site, "a jax.Ref")
            return self.refs[id(value)]
        array = value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype)
        return self.ledger.admit(self.shards.spread(array), site)

    def _visit(self, site: Site, operands: list[Value]) -> Sequence[Value]:
        match site.operation:
            case "scan":
                return self._scan(site, operands)
            case "while":
                return self._while(site, operands)
            case "cond":
                return self._cond(site, operands)
            case "shard_map":
                return self._shard_map(site, operands)
            case name if name in primitives.IDENTITIES:
                return [replace(operand) for operand in operands]
        if (callee := walker.callee(site.eqn)) is not None and not is_label_check(site):
            return self.run(callee, operands, site)
        if any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in site.eqn.invars):
            return self._with_refs(site, operands)
        return self.ledger.apply(site, self.shards.operation(site.eqn), operands)

    def _scan(self, site: Site, operands: list[Value]) -> list[Value]:
        consts, carry, xs = walker.scan_operands(site.eqn, operands)
        params, axis = site.eqn.params, len(self.shards.counts)
        if not params["length"]:
            return carry + self._empty(site.eqn.outvars[len(carry) :])
        indices = range(params["length"])
        rows: dict[int, list[Value]] = {}
        for index in reversed(indices) if params["reverse"] else indices:
            row = [_take(x, index, axis) for x in xs]
            results = self.run(params["jaxpr"], [*consts, *carry, *row], site, index)
            carry, rows[index] = results[: len(carry)], results[len(carry) :]
        columns = zip(*(rows.pop(index) for index in indices), strict=True)
        stack = partial(_stack, axis=axis)
        return carry + [self.ledger.move(stack, column)[0] for column in columns]

    def _empty(self, results: Sequence[Any]) -> list[Value]:
        return [Value(self.shards.spread(jnp.zeros(r.aval.shape, r.aval.dtype))) for r in results]

    def _while(self, site: Site, operands: list[Value]) -> list[Value]:
        test_consts, body_consts, carry = walker.while_operands(site.eqn, operands)
        for index in itertools.count():
            (test,) = self.run(site.eqn.params["cond_jaxpr"], test_consts + carry, site, index)
            # Under `vmap` or `shard_map` there are many tests, and some may end before others.
            going = np.asarray(test.array)
            if not going.any():
                break
            body = site.eqn.params["body_jaxpr"]
            following = self._where(going).run(body, body_consts + carry, site, index)
            carry = self._merge(going, following, carry)
        return carry

    def _cond(self, site: Site, operands: list[Value]) -> list[Value]:
        chosen = np.asarray(operands[0].array)
        results: list[Value] = []
        for branch in np.unique(chosen):  # shards may differ in their choice
            body = site.eqn.params["branches"][branch]
            taken = self._where(chosen == branch).run(body, operands[1:], site)
            results = self._merge(chosen == branch, taken, results) if results else taken
        return results

    def _where(self, mask: np.ndarray) -> "Stepper":
        """A stepper that finds no fault on the shards that `mask` leaves out."""
        counts = self.shards.counts
        shards = mask.reshape(*counts, -1).any(axis=-1)
        return replace(self, active=shards & aligned(np.asarray(self.active), counts))

    def _merge(self, mask: np.ndarray, new: list[Value], old: list[Value]) -> list[Value]:
        if mask.all():
            return new

        def select(new: Any, old: Any) -> list[Any]:
            return [jnp.where(aligned(mask, new.shape), new, old)]

        return [self.ledger.move(select, pair)[0] for pair in zip(new, old, strict=True)]

    def _shard_map(self, site: Site, operands: list[Value]) -> list[Value]:
        shards = self.bodies.setdefault(site.eqn, Shards(site.eqn, self.shards))
        args = [self.ledger.move(shards.entry(i), [x])[0] for i, x in enumerate(operands)]
        results = replace(self, shards=shards).run(site.eqn.params["jaxpr"], args, site)
        return [self.ledger.move(shards.exit(i), [x])[0] for i, x in enumerate(results)]

    def _with_refs(self, site: Site, operands: list[Value]) -> list[Value]:
        """Run an operation on fresh refs, and count their final contents among its results."""
        avals = [atom.aval for atom in site.eqn.invars]
        refs = [i for i, aval in enumerate(avals) if isinstance(aval, jax.ref.AbstractRef)]

        def run(*arrays: Any) -> list[Any]:
            given = [jax.new_ref(x) if i in refs else x for i, x in enumerate(arrays)]
            return walker.bind(site.eqn, given) + [jax.freeze(given[i]) for i in refs]

        pure = Site(site.eqn.replace(effects=frozenset()), site.scope)
        results = self.ledger.apply(pure, self.shards.on_each(jax.jit(run)), operands)
        for i, final in zip(refs, results[-len(refs) :], strict=True):
            operands[i].array, operands[i].blame = final.array, final.blame
        return results[: -len(refs)]


def _take(value: Value, index: int, axis: int) -> Value:
    array = jax.lax.dynamic_index_in_dim(value.array, index, axis, keepdims=False)
    if not value.is_bad or is_finite(array):
        return replace(value, array=array, blame=0)
    blame = compact(value.blame.take(index, axis)) if np.ndim(value.blame) else value.blame
    return replace(value, array=array, blame=blame)


def _stack(*arrays: Any, axis: int) -> list[Any]:
    """Stack in groups: compiling one operation with thousands of operands is slow."""
    parts = [jnp.expand_dims(array, axis) for array in arrays]
    while len(parts) > 1:
        parts = [jax.lax.concatenate(parts[i : i + 16], axis) for i in range(0, len(parts), 16)]
    return parts
