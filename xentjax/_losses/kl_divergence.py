"""The Kullback-Leibler divergence between two softmaxes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from xentjax._core import arguments, marks
from xentjax._core.arguments import Data, Reduction
from xentjax._core.arithmetic import keep
from xentjax._core.dtypes import accumulation_dtype
from xentjax._core.examples import Examples
from xentjax._core.meshes import varying_like
from xentjax._core.tangents import linearized
from xentjax._losses.softmax import Softmax, on_any_mesh
from xentjax._softmax.gradient import tangent_of
from xentjax._softmax.logits import Logits
from xentjax._softmax.statistics import Statistics, statistics, sum_over_classes


def kl_divergence(
    logits: Data,
    target_logits: Data,
    *,
    temperature: ArrayLike = 1.0,
    axis: int = -1,
    where: Data | None = None,
    class_mask: Data | None = None,
    weights: Data | None = None,
    reduction: Reduction = "none",
) -> jax.Array:
    """KL(target ‖ prediction): `Σ q × (log q − log p)`, for distillation.

    `p` and `q` are the softmaxes of `logits / temperature` and `target_logits / temperature`. There
    is no `temperature²` factor. The other options mean the same as in `cross_entropy`.

    Args:
        logits: The student's scores, `[..., classes]` or with the classes on `axis`.
        target_logits: The teacher's scores, in the same shape. They are differentiable. For
            probabilities, pass `logits_from_probabilities(q)`.
        temperature: A positive scalar.

    Returns:
        One divergence per example, or a scalar; `+inf` where only the student drops a class.
        float64 if either input is, else float32.

    Examples:
        >>> import jax.numpy as jnp, xentjax
        >>> p, q = jnp.array([0.5, 0, 0.5]), jnp.array([0.25, 0, 0.75])
        >>> print(f"{xentjax.kl_divergence(jnp.log(p), jnp.log(q)):.5f}")
        0.13081
    """
    logits = arguments.check_logits(logits)
    axis = arguments.check_axis(axis, logits.shape)
    target_logits = arguments.as_array("target_logits", target_logits)
    fix = "They are never broadcast: pass one for each logit."
    arguments.check_same_shape("target_logits", target_logits, logits.shape, axis, fix)
    target_logits = arguments.check_logits(target_logits, "target_logits")
    arguments.check_classes(logits.shape[axis], logits.shape, axis)
    examples = Examples.check(arguments.without(logits.shape, axis), where, weights, reduction)
    softmax = Softmax.check(logits.shape, axis, class_mask=class_mask)
    temperature = arguments.check_number("temperature", temperature, positive=True, off=1)
    return _kl_divergence(logits, examples, softmax, target_logits, temperature)


@marks.marked(marks.LOSS)
@jax.jit
@on_any_mesh
def _kl_divergence(
    logits: jax.Array,
    examples: Examples,
    softmax: Softmax,
    target_logits: jax.Array,
    temperature: jax.Array | None,
) -> jax.Array:
    live, dtype = examples.live(), accumulation_dtype(logits.dtype, target_logits.dtype)

    def read(values: jax.Array) -> Logits:
        recipe = softmax.read(values.astype(dtype) if dtype.itemsize > 4 else values, live)
        if temperature is None:
            return recipe
        # Dividing rounds, so the maximum goes first: a common offset then costs no digits.
        top = statistics(lax.stop_gradient(recipe)).top
        return recipe.replace(shift=top, temperature=temperature.astype(dtype))

    inputs = logits, target_logits, temperature
    divergence = _divergence(*map(read, varying_like((logits, target_logits), inputs)))
    return examples.reduce(divergence.squeeze(softmax.axis), live)


@jax.custom_jvp
def _divergence(student: Logits, teacher: Logits) -> jax.Array:
    of_student, of_teacher = statistics(student), statistics(teacher)

    def terms(student: Logits, teacher: Logits, *tops_and_total: jax.Array) -> jax.Array:
        student_top, teacher_top, total = tops_and_total
        z, target = student.scores(), teacher.scores()
        below = target - teacher_top
        q = jnp.exp(below) / total
        term = q * (keep(q != 0, below) - keep(q != 0, z - student_top))
        return jnp.where(target == -jnp.inf, 0, jnp.where(z == -jnp.inf, jnp.inf, term))

    constants = of_student.top, of_teacher.top, 1 + of_teacher.rest
    expected_gap = sum_over_classes(terms, student, teacher, *constants)
    return jnp.maximum(expected_gap + (of_student.log_total() - of_teacher.log_total()), 0)


@functools.partial(_divergence.defjvp, symbolic_zeros=True)
def _divergence_jvp(primals: tuple[Logits, Logits], tangents: Any) -> tuple[jax.Array, jax.Array]:
    divergence, known = _divergence(*primals), [statistics(logits) for logits in primals]
    return divergence, tangent_of(_tangent, primals, tangents, divergence, *known)


def _tangent(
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
    gap = (target - of_teacher.top) - (z - of_student.top)
    excess = gap + (of_student.log_total() - of_teacher.log_total()) - divergence
    # An infinite excess belongs to a dropped class or an infinite divergence, where nothing moves.
    excess = jnp.where(jnp.isfinite(excess) | jnp.isnan(divergence), excess, 0)
    return jnp.sum(
        student_slope * dz + (q + q_lead) * excess * d_target, primals[0].axis, keepdims=True
    )
