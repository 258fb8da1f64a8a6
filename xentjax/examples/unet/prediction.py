"""Labelling whole images, and scoring the labels."""

from collections.abc import Callable, Sequence
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np

from xentjax.examples.unet.data import Normalised
from xentjax.examples.unet.errors import Diverged
from xentjax.examples.unet.labels import VOID
from xentjax.examples.unet.model import REACH
from xentjax.examples.unet.training import Params, Trainer


def predictor(
    trainer: Trainer, params: Params, tile: int = 256
) -> Callable[[Normalised], np.ndarray]:
    """A function from a normalised image to its class ids.

    It works in tiles of one size, so images of any size share one compiled program and need
    little device memory. Tiles overlap by the model's reach, which leaves no seams.
    """
    params = jax.device_put(params, jax.devices()[0])
    span = tile + 2 * REACH

    @jax.jit
    def label_tile(params: Params, channels: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = trainer.logits(params, channels[None])[0, REACH:-REACH, REACH:-REACH]
        return logits.argmax(axis=-1), jnp.isfinite(logits).all()

    def predict(image: Normalised) -> np.ndarray:
        height, width, _ = image.pixels.shape
        margins = [(REACH, REACH + -side % tile) for side in (height, width)]
        padded = np.pad(image.pixels, [*margins, (0, 0)], mode="symmetric")
        labels = np.empty(padded.shape[:2], np.uint8)
        for row, column in product(range(0, height, tile), range(0, width, tile)):
            piece = image._replace(pixels=padded[row : row + span, column : column + span])
            ids, finite = label_tile(params, piece.channels())
            if not finite:  # argmax would turn NaN into a class
                raise Diverged(
                    "The trained model's logits are not finite. Train again with a lower "
                    "--learning-rate."
                )
            labels[row : row + tile, column : column + tile] = ids
        return labels[:height, :width]

    return predict


def pooled_dice(
    truths: Sequence[np.ndarray], predictions: Sequence[np.ndarray], classes: int
) -> list[float | None]:
    """Each class's Dice over all labelled pixels together; None if it is in neither input."""
    overlap, total = np.zeros(classes), np.zeros(classes)
    for truth, prediction in zip(truths, predictions, strict=True):
        true, predicted = truth[truth != VOID], prediction[truth != VOID]
        overlap += np.bincount(true[true == predicted], minlength=classes)
        total += np.bincount(true, minlength=classes) + np.bincount(predicted, minlength=classes)
    return [float(2 * a / b) if b else None for a, b in zip(overlap, total, strict=True)]
