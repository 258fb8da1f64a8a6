"""Dice plus cross-entropy on 637 million float16 logits: `python -m benchmarks.volume`.

The logits run from −331 to 382, so the float16 sum of the losses overflows, and the unscaled
gradient of their mean underflows. Needs about 10 GB of memory.
"""

import jax
import numpy as np

import xentjax
from benchmarks.problems import log_softmax

SHAPE = BATCH, CLASSES, *VOXELS = (16, 135, 64, 72, 64)


def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    options = {"axis": 1, "reduction": "mean"}
    return xentjax.cross_entropy(logits, labels, **options) + xentjax.dice_loss(
        logits, labels, **options
    )


def exact_share(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """One volume's part of the loss, and its gradient, in float64."""
    log_p = log_softmax(logits.reshape(CLASSES, -1), 0)
    p, truth = np.exp(log_p), np.arange(CLASSES)[:, None] == labels.ravel()
    above = 2 * np.sum(p, 1, where=truth, keepdims=True) + 1e-5
    below = p.sum(1, keepdims=True) + truth.sum(1, keepdims=True) + 1e-5
    pull = (above / below**2 - 2 * truth / below) / CLASSES
    gradient = p * (pull - (p * pull).sum(0)) + (p - truth) / labels.size
    return (1 - np.mean(above / below) - log_p[truth].mean()) / BATCH, gradient / BATCH


def main() -> None:
    rng = np.random.default_rng(0)
    logits = np.stack([rng.uniform(-331, 382, SHAPE[1:]).astype(np.float16) for _ in range(BATCH)])
    labels = rng.integers(0, CLASSES, (BATCH, *VOXELS), np.int32)
    step = jax.jit(xentjax.scaled_value_and_grad(loss))
    value, gradient, _ = jax.device_get(step(xentjax.LossScale.dynamic(), logits, labels))

    total = squared_error = squared_norm = 0.0
    for volume, volume_labels, got in zip(logits, labels, gradient, strict=True):
        share, want = exact_share(volume, volume_labels)
        total += share
        squared_error += np.sum(np.square(got.reshape(want.shape) - want))
        squared_norm += np.sum(np.square(want))
    print(f"loss {value:.7g}, off by {abs(float(value) / total - 1):.1e}")
    print(f"gradient off by {np.sqrt(squared_error / squared_norm):.1e} (relative L2)")


if __name__ == "__main__":
    main()
