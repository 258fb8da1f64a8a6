"""Every loss's value, gradient, forward mode and second derivative, against mpmath.

Each loss is written as a function of one vector that holds all its differentiable inputs.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xentjax
from tests.losses import exact, reference
from tests.marks import slow_but

INF = np.inf
# Class 0 is the label: ordinary, confident, hopeless, tied, offset, and with a dropped class.
ROWS = [
    [0.5, -1.25, 2],
    [12, 7, 6],
    [20, 0, -1],
    [30, -1, -30],
    [0, 20, 1],
    [-30, 30, 2],
    [3, 3, 3],
    [1, 4, 4],
    [1024, 1016, 1032],
    [-4096, -4096, -4128],
    [1, -INF, 3],
]
SOFT = [[*row, 0.25, 0, 0.75] for row in ROWS] + [[0.5, -1, 2, 0.5, 1, 0.25]]
PAIRS = [[*a, *b] for a, b in itertools.pairwise(ROWS)] + [2 * ROWS[-1]]
BINARY = [[x, t] for x in (0, 0.5, -3, 20, -20, 40, -40) for t in (0, 0.25, 1)]
PIXELS = [
    [0.5, -1, 2, 0.25, 1, 3],
    [20, 0, 0, 20, -1, 19],
    [0, 20, 20, 0, 19, -1],
    [1024, 1024, 3, 3, 1, -INF],
]
CLASS_WEIGHTS = [0.5, 2, 4]
EVERYTHING = {
    "class_weights": CLASS_WEIGHTS,
    "label_smoothing": 0.25,
    "z_loss": 2.0**-10,
    "softcap": 16,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    ours: Callable
    exact: Callable
    points: list
    # Where terms cancel, errors are measured against the largest term, whose size this gives.
    largest_term: Callable = lambda point: 0
    gaps: float = 1  # how many times the rounding of a difference of logits enters


def spread(point):
    finite = np.array([x for x in point if np.isfinite(x)])
    return np.ptp(finite)


def unit(point):
    return 1


def hard(**options):
    return Case(
        lambda v: xentjax.cross_entropy(v, 0, **options),
        lambda v: exact.cross_entropy(v, [1, 0, 0], **options),
        ROWS,
        *[lambda point: 16] * bool(options),
    )


def soft(**options):
    return Case(
        lambda v: xentjax.soft_cross_entropy(v[:3], v[3:], **options),
        lambda v: exact.cross_entropy(v[:3], v[3:], **options),
        SOFT,
        lambda point: 16 if options else 1,
    )


def focal(gamma):
    return Case(
        lambda v: xentjax.focal_loss(v, 0, gamma=gamma),
        lambda v: exact.focal(v, 0, gamma),
        ROWS,
        gaps=1 + 2 * gamma,
    )


def binary_focal(gamma, alpha):
    return Case(
        lambda v: xentjax.binary_focal_loss(v[0], 1, gamma=gamma, alpha=alpha),
        lambda v: exact.binary_focal(v[0], 1, gamma, alpha),
        [[x, 0] for x, _ in BINARY[::3]],
        gaps=1 + 2 * gamma,
    )


def kl(temperature):
    return Case(
        lambda v: xentjax.kl_divergence(v[:3], v[3:], temperature=temperature),
        lambda v: exact.kl(v[:3], v[3:], temperature),
        PAIRS,
        lambda point: 1 + (spread(point[:3]) + spread(point[3:])) / 8,
        gaps=0,
    )


def dice(channels, labels):
    return Case(
        lambda v: xentjax.dice_loss(v.reshape(1, -1, channels), [labels], smooth=2.0**-16)[0],
        lambda v: exact.dice(v, labels, 2.0**-16),
        PIXELS if channels > 1 else [[0.5, -1, 2], [-20, 20, 19], [20, -20, -19], [0, 0, 0]],
    )


CASES = {
    "hard": hard(),
    "hard with every option": hard(**EVERYTHING),
    "soft": soft(),
    "soft with every option": soft(**EVERYTHING),
    "one-hot": Case(
        lambda v: xentjax.soft_cross_entropy(v, [1, 0, 0]),
        lambda v: exact.cross_entropy(v, [1, 0, 0]),
        ROWS,
    ),
    "focal 2": focal(2),
    "focal 0.25": focal(0.25),
    "kl": kl(1),
    "kl at 3": kl(3),
    "binary": Case(
        lambda v: xentjax.binary_cross_entropy(v[0], v[1]), lambda v: exact.binary(*v), BINARY
    ),
    "binary with every option": Case(
        lambda v: xentjax.binary_cross_entropy(v[0], v[1], pos_weight=3, label_smoothing=0.25),
        lambda v: exact.binary(*v, 3, 0.25),
        BINARY,
        unit,
    ),
    "binary focal 2": binary_focal(2, 0.25),
    "binary focal 0.25": binary_focal(0.25, None),
    "binary focal, soft": Case(
        lambda v: xentjax.binary_focal_loss(v[0], v[1], gamma=0.5, alpha=0.25),
        lambda v: exact.binary_focal(*v, 0.5, 0.25),
        BINARY[1::3],
        unit,
    ),
    "dice": dice(2, [0, 1, 1]),
    "dice, one channel": dice(1, [0, 1, 1]),
}


@functools.cache
def expected(case):
    points = [exact.numbers(point) for point in case.points]
    orders = (
        case.exact,
        functools.partial(exact.gradient, case.exact),
        functools.partial(exact.hessian, case.exact),
    )
    return [exact.floats([order(point) for point in points]) for order in orders]


def assert_close(case, order, actual, computed_in, rounded_to=None):
    """Within `8 + gap / 2` epsilons; a Hessian, within twice that of its largest entry."""
    truth, eps = expected(case)[order], float(jnp.finfo(computed_in).eps)
    relative, absolute = reference.rounding(rounded_to or computed_in)
    for point, got, want in zip(case.points, np.asarray(actual, np.float64), truth, strict=True):
        gap = min(max(spread(point), abs(point[0]) * (len(point) == 2)), 64)
        size = np.abs(want) if order < 2 else 2 * np.abs(want).max()
        allowed = (8 + case.gaps * gap / 2) * eps * np.maximum(size, case.largest_term(point))
        allowed = allowed + relative * size + absolute + 1e-55  # the last is the oracle's error
        assert (np.abs(got - want) <= allowed).all(), (
            f"order {order} at {point}:\n{got}\nnot\n{want}"
        )


# Every case runs in float32, and every loss also in a half dtype and in float64.
ONE_OF_EACH = ["hard", "soft", "focal 0.25", "kl", "binary", "binary focal 0.25", "dice"]
WITH_OPTIONS = ["hard with every option", "soft with every option", "kl at 3", "dice, one channel"]
QUICK = [(name, "float32") for name in ("hard", "dice", "binary")]
TYPED = [
    *((name, "float32") for name in CASES),
    *((name, "float64") for name in [*ONE_OF_EACH, "hard with every option"]),
    *zip([*WITH_OPTIONS, *ONE_OF_EACH], itertools.cycle(["bfloat16", "float16"])),
    ("hard", "float16"),
]


@pytest.mark.parametrize(("name", "dtype"), slow_but(QUICK, TYPED))
def test_jitted(name, dtype, strict):
    case, wide = CASES[name], "float64" if dtype == "float64" else "float32"

    def orders(v):
        return (
            *jax.value_and_grad(case.ours)(v),
            jax.jacfwd(case.ours)(v),
            jax.hessian(case.ours)(v),
        )

    with jax.enable_x64(dtype == "float64"):
        value, reverse, forward, second = jax.jit(jax.vmap(orders))(jnp.array(case.points, dtype))
    assert [value.dtype, reverse.dtype, forward.dtype] == [wide, dtype, wide]
    assert_close(case, 0, value, wide)
    assert_close(case, 1, reverse, wide, dtype)
    assert_close(case, 1, forward, wide)
    assert_close(case, 2, second, wide, dtype)


@pytest.mark.parametrize("name", slow_but(["hard"], ONE_OF_EACH))
def test_eager_and_reverse_over_reverse(name):
    case = CASES[name]
    points = jnp.array(case.points, jnp.float32)
    assert_close(case, 0, [case.ours(point) for point in points], "float32")
    assert_close(case, 1, jax.vmap(jax.grad(case.ours))(points), "float32")
    assert_close(case, 2, jax.jit(jax.vmap(jax.jacrev(jax.grad(case.ours))))(points), "float32")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hard with every option", "kl"])
def test_second_derivative_through_scan_and_checkpoint(name):
    case = CASES[name]

    def scanned(v):
        step = jax.checkpoint(lambda total, scale: (total + scale * case.ours(v), None))
        return jax.lax.scan(step, 0.0, jnp.array([0.5, 0.5]))[0]

    second = jax.jit(jax.vmap(jax.hessian(scanned)))(jnp.array(case.points, jnp.float32))
    assert_close(case, 2, second, "float32")


@pytest.mark.slow
def test_numeric_options_are_differentiable():
    x, target = [0.5, -1.25, 2, -INF], [1, 0.25, -1, -INF]

    def ours(v):
        return (
            xentjax.cross_entropy(jnp.array(x), 0, softcap=v[0], label_smoothing=v[1], z_loss=v[2])
            + xentjax.kl_divergence(jnp.array(x), jnp.array(target), temperature=v[3])
            + xentjax.focal_loss(jnp.array(x), 0, gamma=v[4])
        )

    def truth(v):
        z = exact.numbers(x)
        loss = exact.cross_entropy(z, [1, 0, 0, 0], softcap=v[0], label_smoothing=v[1], z_loss=v[2])
        return loss + exact.kl(z, exact.numbers(target), v[3]) + exact.focal(z, 0, v[4])

    options = np.float32([2, 0.25, 0.125, 2, 1.5])
    want = exact.floats(exact.gradient(truth, exact.numbers(options)))
    np.testing.assert_allclose(jax.jit(jax.grad(ours))(options), want, rtol=1e-5)
