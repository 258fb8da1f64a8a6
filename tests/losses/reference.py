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
    temperature=1.0,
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
    z, slope = z / temperature, slope / temperature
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


def softmax(logits, class_mask=True, softcap=None, temperature=1.0):
    """The log-probabilities, the logsumexp, and the slope of the scores in the logits."""
    x = np.where(class_mask, np.asarray(logits, np.float64), 0)
    z, slope = (
        (x, 1) if softcap is None else (softcap * np.tanh(x / softcap), np.cosh(x / softcap) ** -2)
    )
    z = np.where(class_mask, z / temperature, -np.inf)
    logsumexp = np.logaddexp.reduce(z, -1, keepdims=True)
    return z - logsumexp, logsumexp[..., 0], slope / temperature


def statistics(logits, labels, live, **options):
    """The four statistics, and the gradient of the sum of each float, with the classes last."""
    log_p, logsumexp, slope = softmax(np.where(live[..., None], logits, 0), **options)
    p, finite = np.exp(log_p), np.where(log_p == -np.inf, 0, log_p)
    is_label = np.arange(p.shape[-1]) == labels[..., None]
    entropy = -(p * finite).sum(-1)
    values = np.where(is_label, log_p, 0).sum(-1), logsumexp, entropy, log_p.argmax(-1)
    slopes = is_label - p, p, -p * (finite + entropy[..., None])
    return [np.where(live, v, 0) for v in values], [live[..., None] * slope * s for s in slopes]


def divergence(logits, target_logits, **options):
    """KL(target ‖ prediction), and its gradients for the two."""
    (log_p, _, slope), (log_q, *_) = softmax(logits, **options), softmax(target_logits, **options)
    p, q = np.exp(log_p), np.exp(log_q)
    ratio = np.where(q > 0, log_q, 0) - np.where(q > 0, log_p, 0)
    value = (q * ratio).sum(-1)
    return value, slope * (p - q), slope * q * (ratio - value[..., None])


def rounding(dtype):
    """The relative and the absolute error of one rounding to `dtype`."""
    info = jnp.finfo(dtype)
    return float(info.eps) / 2, max(float(info.smallest_subnormal) / 2, 1.2e-38 * (info.bits < 64))
