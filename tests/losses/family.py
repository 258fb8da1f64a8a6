"""Every loss behind one signature: `loss(logits, labels, where, **options)`, classes last."""

import jax
import jax.numpy as jnp
import numpy as np

import xentjax


def _one_hot(logits, labels):
    return (labels[..., None] == jnp.arange(logits.shape[-1])[(None,) * labels.ndim]).astype(
        jnp.float32
    )


def _hard(loss):
    return lambda logits, labels, where, **options: loss(logits, labels, where=where, **options)


def _dense(loss):
    return lambda logits, labels, where, **options: loss(
        logits, _one_hot(logits, labels), where=where, **options
    )


def _binary(loss):
    return lambda logits, labels, where, **options: _dense(loss)(
        logits, labels, where[..., None], **options
    )


LOSSES = {
    "cross_entropy": _hard(xentjax.cross_entropy),
    "soft_cross_entropy": _dense(xentjax.soft_cross_entropy),
    "focal_loss": _hard(xentjax.focal_loss),
    "kl_divergence": _dense(xentjax.kl_divergence),
    "dice_loss": _hard(xentjax.dice_loss),
    "binary_cross_entropy": _binary(xentjax.binary_cross_entropy),
    "binary_focal_loss": _binary(xentjax.binary_focal_loss),
}


def batch(shape, seed=0):
    """Logits, labels, and a mask that keeps most examples."""
    rng = np.random.default_rng(seed)
    logits = 3 * rng.standard_normal(shape, np.float32)
    return logits, rng.integers(0, shape[-1], shape[:-1], np.int32), rng.random(shape[:-1]) < 0.7


def with_gradient(loss, **options):
    """Jitted: `loss`'s value and its gradient for the first argument."""
    return jax.jit(jax.value_and_grad(lambda *args, **more: loss(*args, **options, **more).sum()))
