"""A volume gives the same result whether or not its last axes can be joined."""

import jax
import numpy as np
import pytest

import xentjax
from tests.losses import reference
from tests.marks import slow_but

# The number of classes, the volume, and the shape of its mask. Eight devices divide no odd plane.
CASES = [
    (19, (2, 3, 5), (2, 2, 3, 5)),
    (3, (2, 3, 5), (2, 1, 1, 1)),
    (11, (2, 3, 5), (1, 2, 3, 1)),
    (3, (1, 3, 1, 7), (2, 1, 3, 1, 7)),
    (3, (2, 4, 2), (2, 2, 4, 2)),
]


@pytest.mark.parametrize(("classes", "volume", "mask"), slow_but(CASES[:1], CASES))
def test_a_volume(classes, volume, mask):
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal((2, *volume, classes), np.float32)
    labels = rng.integers(classes, size=(2, *volume))
    options = {
        "where": np.arange(np.prod(mask)).reshape(mask) % 3 != 1,
        "class_weights": np.linspace(1, 2, classes),
        "label_smoothing": 0.1,
    }

    def loss(x):
        losses = xentjax.cross_entropy(x, labels, axis=1, **options)
        return losses.sum(), losses

    gradient, losses = jax.jit(jax.grad(loss, has_aux=True))(np.moveaxis(logits, -1, 1))
    expected, slopes = reference.with_options(logits, labels, **options)
    np.testing.assert_allclose(losses, expected, rtol=2e-6)
    np.testing.assert_allclose(np.moveaxis(gradient, 1, -1), slopes, rtol=2e-6, atol=3e-7)
