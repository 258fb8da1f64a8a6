"""The Dice loss with all its options, from its definition."""

import numpy as np


def formula(
    x,
    t,
    *,
    smooth=1e-5,
    include_background=True,
    where=True,
    class_weights=1,
    reduction="none",
    sigmoid=False,
    batch=False,
    per_class=False,
    false_positive_weight=0.5,
    false_negative_weight=0.5,
):
    """The definition in float64, for `[batch, pixels, classes]`."""
    x = np.float64(x)
    t = np.float64(t) if np.ndim(t) == 3 else np.eye(x.shape[-1])[t]
    live = np.broadcast_to(where[..., None] if np.ndim(where) == 2 else where, x.shape)
    p = 1 / (1 + np.exp(-x)) if sigmoid else np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    hit, extra, missed = (
        np.sum(terms, (0, 1) if batch else 1, where=live)
        for terms in (p * t, p * (1 - t), (1 - p) * t)
    )
    error = 2 * false_positive_weight * extra + 2 * false_negative_weight * missed
    included = slice(0 if include_background else 1, None)
    weights = (np.ones(x.shape[-1]) * class_weights)[included]
    losses = (1 - (2 * hit + smooth) / (2 * hit + error + smooth))[..., included] * weights
    losses = losses if per_class else losses.sum(-1) / weights.sum()
    if batch or reduction == "none":
        return losses
    return losses.sum(0) / (live.any((1, 2)).sum() if reduction == "mean" else 1)
