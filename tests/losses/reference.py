"""Cross-entropy in float64 NumPy, with PyTorch's rules for weights and the mean."""

import jax.numpy as jnp
import numpy as np

EPS = 2.0**-23


def plain(logits, labels):
    """The losses and their gradients, with the classes last. Accurate in both tails."""
    x = np.asarray(logits, np.float64)
    is_label = np.arange(x.shape[-1]) == np.asarray(labels)[..., None]
    shifted = x - x.max(-1, keepdims=True)
    e = np.exp(shifted)
    own, others = np.where(is_label, shifted, 0).sum(-1), np.where(is_label, 0, e).sum(-1)
    losses = np.log1p(others + np.expm1(own)) - own
    return losses, np.where(is_label, -others[..., None], e) / e.sum(-1, keepdims=True)


def with_options(
    logits,
    labels,
    *,
    where=True,
    class_mask=True,
    ignore_index=None,
    weights=1.0,
    class_weights=None,
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
    reduction="none",
):
    """The reduced loss, and the gradient of its sum, with the classes last."""
    x, labels = np.asarray(logits, np.float64), np.asarray(labels)
    live = np.broadcast_to(where, labels.shape) & (labels != ignore_index)
    x = np.where(live[..., None], x, 0)
    present = np.broadcast_to(class_mask, x.shape) & (x != -np.inf) | ~live[..., None]
    x = np.where(present, x, 0)
    z, slope = (
        (x, 1) if softcap is None else (softcap * np.tanh(x / softcap), np.cosh(x / softcap) ** -2)
    )
    logsumexp = np.logaddexp.reduce(np.where(present, z, -np.inf), -1, keepdims=True)
    p = np.exp(np.where(present, z - logsumexp, -np.inf))

    one_hot = np.arange(x.shape[-1]) == labels[..., None]
    class_weights = 1.0 if class_weights is None else np.asarray(class_weights, np.float64)
    uniform = present / present.sum(-1, keepdims=True)
    mass = class_weights * ((1 - label_smoothing) * one_hot + label_smoothing * uniform)
    own_weight = (class_weights * one_hot).sum(-1, keepdims=True)
    scale = np.where(live, weights, 0)[..., None]
    if reduction == "mean":
        total = (scale * own_weight).sum()
        scale = scale / total if total else 0 * scale

    losses = (mass * (logsumexp - z)).sum(-1, keepdims=True) + z_loss * own_weight * logsumexp**2
    gradient = p * (mass.sum(-1, keepdims=True) + 2 * z_loss * own_weight * logsumexp) - mass
    losses = (scale * losses)[..., 0]
    return losses if reduction == "none" else losses.sum(), scale * gradient * slope


def rounding(dtype):
    """The relative and the absolute error of one rounding to `dtype`."""
    info = jnp.finfo(dtype)
    return float(info.eps) / 2, max(float(info.smallest_subnormal) / 2, 1.2e-38 * (info.bits < 64))
