"""A TPU is asked for the accurate form of every elementary function."""

import re

import jax
import jax.numpy as jnp
import pytest

import xentjax
from tests.marks import slow_but

LOSSES = {
    "cross_entropy": lambda x, y: xentjax.cross_entropy(x, y, softcap=30.0, z_loss=1e-4),
    "entropy": lambda x, y: xentjax.cross_entropy(x, y, return_statistics=True)[1].entropy,
    "focal": xentjax.focal_loss,
    "soft": lambda x, y: xentjax.soft_cross_entropy(x, x),
    "kl": lambda x, y: xentjax.kl_divergence(x, xentjax.logits_from_probabilities(x)),
    "dice": xentjax.dice_loss,
    "binary": lambda x, y: xentjax.binary_cross_entropy(x, x),
    "binary_focal": lambda x, y: xentjax.binary_focal_loss(x, x),
    "fused": lambda x, y: xentjax.linear_cross_entropy(x, x[0], y, chunk_size=4),
    "fused_kl": lambda x, y: xentjax.linear_kl_divergence(x, x[0], x, x[1]),
}


@pytest.mark.parametrize("name", slow_but(["cross_entropy"], LOSSES))
def test_a_loss_and_its_gradient(name):
    both = jax.jit(jax.value_and_grad(lambda x, y: LOSSES[name](x, y).sum()))
    traced = both.trace(jnp.zeros((2, 9, 9), jnp.bfloat16), jnp.zeros((2, 9), int))
    module = traced.lower(lowering_platforms=("tpu",)).as_text("hlo")
    calls = re.findall(r" (?:exponential|log|tanh|power)[a-z-]*\(.*", module)
    assert calls
    assert [call for call in calls if "mode=highest" not in call] == []
