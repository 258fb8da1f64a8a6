"""StableHLO's canonicaliser crashes on an unused reduction whose body holds a call."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

import xentjax


def reduction_bodies(jaxpr):
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from [inner] if equation.primitive.name == "reduce" else reduction_bodies(inner)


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

    bodies = list(reduction_bodies(jax.make_jaxpr(step)(jnp.zeros(shape, jnp.float16)).jaxpr))
    assert bodies
    assert not [eqn for body in bodies for eqn in body.eqns if list(jaxprs_in_params(eqn.params))]
