"""The Kullback-Leibler divergence between two softmaxes, and its derivative."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from xentjax._softmax.arithmetic import keep
from xentjax._softmax.logits import Logits
from xentjax._softmax.passes import sum_over_classes, tangent_of
from xentjax._softmax.statistics import Statistics, statistics
from xentjax._softmax.tangents import linearized
from xentjax._xla import accurate


@jax.custom_jvp
def divergence(student: Logits, teacher: Logits) -> jax.Array:
    of_student, of_teacher = statistics(student), statistics(teacher)
    constants = of_student.top, of_teacher.top, 1 + of_teacher.rest
    return from_gap(
        sum_over_classes(gap_terms, student, teacher, *constants), of_student, of_teacher
    )


def gap_terms(
    student: Logits, teacher: Logits, student_top: jax.Array, teacher_top: jax.Array, total: Any = 1
) -> jax.Array:
    """`q` times the teacher's score less the student's, each counted from its own top."""
    z, target = student.scores(), teacher.scores()
    below = target - teacher_top
    q = accurate.exp(below) / total
    term = q * (keep(q != 0, below) - keep(q != 0, z - student_top))
    return jnp.where(target == -jnp.inf, 0, jnp.where(z == -jnp.inf, jnp.inf, term))


def from_gap(expected_gap: jax.Array, of_student: Statistics, of_teacher: Statistics) -> jax.Array:
    return jnp.maximum(expected_gap + (of_student.log_total() - of_teacher.log_total()), 0)


@functools.partial(divergence.defjvp, symbolic_zeros=True)
def _divergence_jvp(primals: tuple[Logits, Logits], tangents: Any) -> tuple[jax.Array, jax.Array]:
    value, both = divergence(*primals), [statistics(logits) for logits in primals]
    return value, tangent_of(divergence_tangent, primals, tangents, value, *both)


def divergence_tangent(
    primals: tuple[Logits, Logits],
    tangents: Any,
    divergence: jax.Array,
    of_student: Statistics,
    of_teacher: Statistics,
) -> jax.Array:
    (z, target), (dz, d_target) = linearized(
        lambda *both: [one.scores() for one in both], primals, tangents
    )
    p, p_lead = of_student.probabilities(z)
    q, q_lead = of_teacher.probabilities(target)
    student_slope = jnp.where(z == -jnp.inf, 0, (p - q) + (p_lead - q_lead))
    gap = of_student.below_top(z) - of_teacher.below_top(target)
    excess = gap + (of_student.log_total() - of_teacher.log_total()) - divergence
    # An infinite excess belongs to a dropped class or an infinite divergence, where nothing moves.
    excess = jnp.where(jnp.isfinite(excess) | jnp.isnan(divergence), excess, 0)
    return jnp.sum(
        student_slope * dz + (q + q_lead) * excess * d_target, primals[0].axis, keepdims=True
    )
