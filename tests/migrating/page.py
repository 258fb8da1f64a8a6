"""The rows of docs/migrating.md, the arrays that they speak of, and what each should give."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.losses.dice_formula import formula as dice

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text("utf-8")


class Row(NamedTuple):
    peer: str
    theirs: str
    ours: str


ROWS = [
    Row(section.split()[0], *cells)
    for section in PAGE.split("\n## From ")[1:]
    for cells in re.findall(r"^\| `(.*?)` \| `(.*?)` \|", section, re.MULTILINE)
]

rng = np.random.default_rng(0)
x, u = rng.normal(size=(2, 4, 3)).astype(np.float32)
y, b = np.array([0, 1, 2, 1]), np.float32(rng.random((4, 3)) < 0.5)
t, p = np.float32([rng.dirichlet(np.ones(3), 4), rng.uniform(0.1, 0.9, (4, 3))])
h, kernel = np.float32(rng.normal(size=(4, 2))), np.float32(rng.normal(size=(2, 3)))
w, s = np.float32([1, 2, 4]), np.float32([1, 0.5, 3, 2])
m, keep = np.array([[1, 1, 0], [1, 1, 1], [0, 0, 0], [0, 1, 1]], bool), np.arange(4) < 3
ARRAYS = dict(x=x, u=u, y=y, b=b, t=t, p=p, h=h, kernel=kernel, w=w, s=s, m=m, keep=keep)  # noqa: C408
# For Dice, the four examples are the pixels of two images.
IMAGES = {name: ARRAYS[name].reshape(2, 2, *ARRAYS[name].shape[1:]) for name in "xybt"}


def arrays_for(row):
    if "dice" not in row.ours:
        return ARRAYS
    is_first = row.peer == "MONAI"
    return ARRAYS | {
        k: v.swapaxes(1, 2) if is_first and v.ndim == 3 else v for k, v in IMAGES.items()
    }


def surprise(logits, mask=True):
    """−log softmax, in float64, with 0 for a masked class."""
    total = np.sum(np.exp(np.float64(logits)) * mask, -1, keepdims=True)
    return mask * (np.log(np.where(total == 0, 1, total)) - logits)


def binary(probability, pos_weight=1):
    return -pos_weight * b * np.log(probability) - (1 - b) * np.log1p(-probability)


hot, nll, sigma = np.eye(3)[y], surprise(x), 1 / (1 + np.exp(-np.float64(x)))
hard, soft = (nll * hot).sum(-1), (nll * t).sum(-1)
kl = (np.exp(-surprise(u)) * (nll - surprise(u))).sum(-1)
binary_focal = np.where(b, 0.25 * (1 - sigma) ** 2, 0.75 * sigma**2) * binary(sigma)
X, Y, B, T = IMAGES.values()
TVERSKY = {"false_positive_weight": 0.3, "false_negative_weight": 0.7}

# From each peer's own definitions, in the order of the page. They hold a row without its peer.
EXPECTED = {
    "optax": [
        hard,
        soft,
        soft,
        (surprise(x, m) * hot).sum(-1),
        (surprise(x, m) * t).sum(-1),
        0.9 * hard + 0.1 * nll.mean(-1),
        soft[:3].mean(),
        binary(sigma),
        binary_focal,
        kl,
        dice(X, T, smooth=2),
        dice(X, T, smooth=2, **TVERSKY),
        (w * dice(X, T, smooth=2, per_class=True))[:, 1:],
    ],
    "PyTorch": [
        (w * (0.9 * hot + 0.1 / 3) * nll).sum() / w[y].sum(),
        (w * t * nll).sum() / 4,
        (w * binary(sigma, w)).mean(),
        binary(np.float64(p)).mean(),
        kl.mean(),
        (surprise(np.float64(h) @ kernel) * hot).sum() / 4,
    ],
    "MONAI": [
        dice(X, Y).mean(),
        dice(X, B, sigmoid=True, batch=True),
        dice(X, T, per_class=True)[:, 1:],
        dice(X, T, smooth=2e-5, **TVERSKY).mean(),
    ],
    "Keras": [
        hard[1:].mean(),
        (0.9 * soft + 0.1 * nll.mean(-1)).mean(),
        binary(sigma).mean(-1),
        (0.25 * (1 - np.exp(-hard)) ** 2 * hard).mean(),
        binary_focal.mean(),
        1 - 2 * (sigma * b).sum() / (sigma + b).sum(),
        (s * hard).mean(),
        (s * binary(sigma).mean(-1)).mean(),
    ],
}
