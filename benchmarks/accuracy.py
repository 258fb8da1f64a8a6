"""The losses' errors against mpmath, next to optax's: `python -m benchmarks.accuracy`.

optax is given the logits upcast to float32, as a careful user would.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import xentjax
from tests.losses import exact

INF = np.inf
ONE_HOT = np.float32([1, 0, 0])
TEACHER = np.float32([0, -1, 2])
LOSSES: dict[str, tuple[Callable[..., Any], ...]] = {  # ours, optax's, exact; the label is 0
    "cross_entropy": (
        lambda x: xentjax.cross_entropy(x, 0),
        lambda x: optax.softmax_cross_entropy_with_integer_labels(x, jnp.array(0)),
        lambda x: exact.cross_entropy(x, [1] + [0] * len(x)),
    ),
    "soft_cross_entropy": (
        lambda x: xentjax.soft_cross_entropy(x, ONE_HOT),
        lambda x: optax.softmax_cross_entropy(x, ONE_HOT),
        lambda x: exact.cross_entropy(x, [1, 0, 0]),
    ),
    "kl_divergence": (
        lambda x: xentjax.kl_divergence(x, TEACHER),
        lambda x: optax.kl_divergence(jax.nn.log_softmax(x), jax.nn.softmax(TEACHER)),
        lambda x: exact.kl(x, exact.numbers(TEACHER)),
    ),
    "binary_cross_entropy": (
        lambda x: xentjax.binary_cross_entropy(x[0], 1),
        lambda x: optax.sigmoid_binary_cross_entropy(x[0], 1.0),
        lambda x: exact.binary(x[0], 1),
    ),
    "binary_focal_loss": (
        lambda x: xentjax.binary_focal_loss(x[0], 1),
        lambda x: optax.sigmoid_focal_loss(x[0], 1.0),
        lambda x: exact.binary_focal(x[0], 1, 2),
    ),
}
CASES = [
    ("cross_entropy", "float32", [0.5, -1.25, 2]),
    ("cross_entropy", "bfloat16", [12, 7, 6]),
    ("cross_entropy", "float16", [20, 0]),
    ("cross_entropy", "float16", [-331, 382, 380]),
    ("cross_entropy", "float32", [5e7, 5e7, 5e7]),
    ("soft_cross_entropy", "bfloat16", [12, 2, 1]),
    ("soft_cross_entropy", "float32", [3, -INF, 1]),
    ("kl_divergence", "bfloat16", [0.5, -1.25, 2]),
    ("binary_cross_entropy", "bfloat16", [20]),
    ("binary_focal_loss", "bfloat16", [10]),
]


def epsilons(got: Any, want: Any) -> str:
    """The largest relative error among the entries that float32 can hold."""
    got, want = np.atleast_1d(np.float64(got)), np.atleast_1d(exact.floats(want))
    if not np.isfinite(got).all():
        return "NaN"
    held = np.abs(want) > np.finfo(np.float32).tiny
    error = np.abs(got[held] / want[held] - 1).max() / np.finfo(np.float32).eps
    return f"{error:.1f}" if error < 100 else f"{error:,.0f}"


def main() -> None:
    print(f"jax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}\n")
    print(
        "| Loss | Logits | Loss: optax | xentjax | Gradient: optax | xentjax |\n" + "|---" * 6 + "|"
    )
    for name, dtype, values in CASES:
        ours, theirs, truth = LOSSES[name]
        logits = jnp.array(values, dtype)
        point, wide = exact.numbers(logits), logits.astype(jnp.float32)
        # Forward mode gives each gradient entry in float32, before its final rounding.
        gradients = jax.jit(jax.grad(theirs))(wide), jax.jit(jax.jacfwd(ours))(logits)
        cells = [epsilons(value, truth(point)) for value in (jax.jit(theirs)(wide), ours(logits))]
        cells += [epsilons(gradient, exact.gradient(truth, point)) for gradient in gradients]
        shown = ", ".join(f"{value:g}" for value in values)
        print(f"| `{name}` | {dtype} `[{shown}]` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
