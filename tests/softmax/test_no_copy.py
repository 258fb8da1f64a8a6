"""No loss stores a copy of the logits. The gradient's buffer can hide one, so none is taken."""

import jax
import jax.numpy as jnp
import pytest

import xentjax

SOFTMAX_LOSSES = {
    "plain": xentjax.cross_entropy,
    "smoothed": lambda x, y, axis: xentjax.cross_entropy(x, y, axis=axis, label_smoothing=0.1),
    "soft": lambda x, _, axis: xentjax.soft_cross_entropy(x, x, axis=axis),
    "kl": lambda x, _, axis: xentjax.kl_divergence(x, x, axis=axis),
}


@pytest.mark.parametrize("name", SOFTMAX_LOSSES)
@pytest.mark.parametrize(
    "shape", [(61, 50257), pytest.param((2, 1001, 1024), marks=pytest.mark.slow)], ids=str
)
def test_classes_that_no_block_divides_are_not_copied(name, shape):
    logits = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    labels = jax.ShapeDtypeStruct(shape[:1] + shape[2:], jnp.int32)
    loss = jax.jit(lambda x, y: SOFTMAX_LOSSES[name](x, y, axis=1))
    temporary = loss.lower(logits, labels).compile().memory_analysis().temp_size_in_bytes
    assert temporary < 0.15 * logits.size * logits.dtype.itemsize
