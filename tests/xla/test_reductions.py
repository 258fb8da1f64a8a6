"""StableHLO's canonicaliser crashes on an unused reduction whose body holds a call."""

import jax
import jax.numpy as jnp
import pytest

import xentjax
from benchmarks.workarounds import count_calls_in_reductions


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 3), 1), ((2, 600), 1), ((2, 600, 2), 1), ((2**14, 3), 1)]
)
def test_no_reduction_calls_a_function(shape, axis):
    tx = xentjax.skip_nonfinite(xentjax.adam(0.1))

    def loss(x):
        labels, options = jnp.zeros(x.sum(axis).shape), {"axis": axis, "reduction": "mean"}
        smoothed = xentjax.cross_entropy(x, labels, label_smoothing=0.1, **options)
        soft = xentjax.soft_cross_entropy(x, x, **options) + xentjax.kl_divergence(x, x, **options)
        return smoothed + soft + xentjax.dice_loss(x, labels, **options)

    def step(x):
        grads = xentjax.clip_by_global_norm(1.0).update(jax.grad(loss)(x), ())[0]
        return tx.update(grads, tx.init(x), x), xentjax.histogram(x)

    program = jax.make_jaxpr(step)(jnp.zeros(shape, jnp.float16))
    assert " reduce[" in str(program)
    assert count_calls_in_reductions(program.jaxpr) == 0
