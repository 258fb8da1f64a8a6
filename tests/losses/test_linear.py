"""`linear_cross_entropy` against the unfused loss in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xentjax
from tests.losses import reference

CLASSES = 45


def layer(leading=(3, 5), width=7, classes=CLASSES, dtype="float32"):
    rng = np.random.default_rng(0)
    shapes = (*leading, width), (width, classes), (classes,)
    arrays = [rng.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in shapes]
    return arrays, rng.integers(0, classes, leading)


def unfused(arrays, labels, **options):
    """The loss, and the gradients of its sum for hidden, kernel and bias."""
    hidden, kernel, bias = (np.asarray(array, np.float64) for array in arrays)
    loss, slope = reference.with_options(hidden @ kernel + bias, labels, **options)
    rows, slopes = hidden.reshape(-1, len(kernel)), slope.reshape(-1, len(bias))
    return loss, [slope @ kernel.T, rows.T @ slopes, slopes.sum(0)]


def fused(labels, **options):
    return lambda arrays: xentjax.linear_cross_entropy(
        *arrays[:2], labels, bias=arrays[2], **options
    )


def loss_and_gradients(function, arrays, cotangent=1.0):
    def both(arrays):
        loss, pullback = jax.vjp(function, arrays)
        return loss, pullback(jnp.full_like(loss, cotangent))[0]

    return jax.jit(both)(arrays)


def assert_matches(actual, expected):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=3e-6 * np.abs(want).max(initial=0))


def distance(got, want):
    return np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)


def every_option(labels):
    rng = np.random.default_rng(1)
    return {
        "where": rng.random(labels.shape) < 0.8,
        "class_mask": (rng.random((*labels.shape, CLASSES)) < 0.7)
        | (np.arange(CLASSES) == labels[..., None]),
        "ignore_index": int(labels.flat[0]),
        "weights": rng.random((len(labels), 1)),
        "class_weights": rng.random(CLASSES),
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "softcap": 5.0,
        "reduction": "mean",
    }


@pytest.mark.parametrize(
    ("leading", "chunk_size"), [((), 1), ((3, 5), 13), ((0,), None), ((4,), None)]
)
def test_any_shape_and_chunk_size(leading, chunk_size, exact_matmuls):
    arrays, labels = layer(leading)
    assert_matches(
        loss_and_gradients(fused(labels, chunk_size=chunk_size), arrays), unfused(arrays, labels)
    )


def test_every_option(strict, exact_matmuls):
    arrays, labels = layer()
    options = every_option(labels)
    actual = loss_and_gradients(fused(labels, chunk_size=20, **options), arrays)
    assert_matches(actual, unfused(arrays, labels, **options))


def test_nan_in_a_dropped_token_or_class_reaches_nothing(exact_matmuls):
    arrays, labels = layer()
    labels[0, 1], labels[labels == 2] = -100, 3
    options = {"ignore_index": -100, "class_mask": np.arange(CLASSES) != 2, "reduction": "mean"}
    expected = unfused(arrays, labels, **options)
    arrays[0][0, 1] = arrays[1][:, 2] = arrays[2][2] = np.nan
    assert_matches(loss_and_gradients(fused(labels, chunk_size=15, **options), arrays), expected)


def test_bfloat16_gradients_are_as_accurate_as_unfused_ones():
    arrays, labels = layer((64,), 16, 2000, "bfloat16")
    arrays[1] /= 4
    _, expected = unfused(arrays, labels, reduction="mean")
    _, ours = loss_and_gradients(fused(labels, chunk_size=50, reduction="mean"), arrays)
    _, theirs = loss_and_gradients(
        lambda a: xentjax.cross_entropy(a[0] @ a[1] + a[2], labels, reduction="mean"), arrays
    )
    for got, peer, want in zip(ours, theirs, expected, strict=True):
        assert got.dtype == jnp.bfloat16
        assert distance(got, want) <= min(distance(peer, want), 2.0**-8)


@pytest.mark.parametrize("scale", [2.0**-8, 2.0**20])
def test_float16_slopes_neither_underflow_nor_overflow(scale):
    (hidden, kernel, bias), labels = layer((8,), 16, 4000, "float16")
    # The slopes alone, at about scale / 32,000 and scale / 8, are out of float16's range.
    hidden *= np.float16(2.0**12 if scale < 1 else 2.0**-6)
    kernel *= np.float16(2.0**-14 if scale < 1 else 2.0**-6)
    _, expected = unfused([hidden, kernel, bias], labels, reduction="mean")
    _, gradients = loss_and_gradients(
        fused(labels, reduction="mean"), [hidden, kernel, bias], scale
    )
    others = ~np.isin(np.arange(4000), labels)
    assert np.isfinite(gradients[1]).all()
    assert distance(gradients[1][:, others], scale * expected[1][:, others]) < 1e-3


@pytest.mark.slow
def test_forward_mode_and_hessian_vector_products(x64):
    arrays, labels = layer(dtype="float64")
    options = every_option(labels)
    loss, step = fused(labels, chunk_size=15, **options), 1e-6
    direction = [np.cos(7 * array) for array in arrays]
    ahead, behind = (
        unfused([a + s * d for a, d in zip(arrays, direction, strict=True)], labels, **options)
        for s in (step, -step)
    )
    slope, product = jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)

    def directional(arrays):
        return jax.jvp(loss, (arrays,), (direction,))[1]

    assert_matches(jax.jit(jax.value_and_grad(directional))(arrays), (slope, product))
    assert_matches(
        jax.jit(lambda a: jax.jvp(jax.grad(loss), (a,), (direction,))[1])(arrays), product
    )


def test_vmap_inside_and_outside_grad(exact_matmuls):
    (hidden, kernel, bias), labels = layer()

    def loss(kernel, hidden, labels):
        return xentjax.linear_cross_entropy(hidden, kernel, labels, chunk_size=15, reduction="sum")

    expected = unfused([hidden, kernel, 0 * bias], labels)[1][1]
    outside = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(kernel, hidden, labels).sum(0)
    inside = jax.jit(jax.grad(lambda k: jax.vmap(loss, (None, 0, 0))(k, hidden, labels).sum()))(
        kernel
    )
    assert_matches([outside, inside], [expected, expected])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_under_vmap_with_transposed_inputs(dtype):
    (hidden, kernel, bias), labels = layer((2, 8), 16, dtype=dtype)

    def loss(embedding, hidden_t, labels):
        return xentjax.linear_cross_entropy(
            hidden_t.T, embedding.T, labels, chunk_size=20, reduction="sum"
        )

    gradients = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(
        kernel.T, hidden.swapaxes(1, 2), labels
    )
    expected = unfused([hidden[1], kernel, 0 * bias], labels[1])[1][1]
    assert distance(gradients[1].T, expected) < jnp.finfo(dtype).eps


def test_mixed_dtypes_keep_their_own_gradients(exact_matmuls):
    (hidden, kernel, bias), labels = layer()
    arrays = [hidden.astype(jnp.bfloat16), kernel, bias]
    loss, gradients = loss_and_gradients(fused(labels), arrays)
    expected_loss, expected = unfused(arrays, labels)
    assert [g.dtype for g in gradients] == [a.dtype for a in arrays]
    assert_matches((loss, gradients[1]), (expected_loss, expected[1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": np.zeros((CLASSES, 7))}, r"\(3, 5, 7\).*\(45, 7\).*kernel\.T"),
        ({"bias": np.zeros(7)}, r"`bias` has shape \(7,\).*\(45,\)"),
        ({"chunk_size": 0}, "`chunk_size` must be a positive"),
        ({"labels": np.full((3, 5), CLASSES)}, r"holds 45 .*\[0, 44\]"),
    ],
)
def test_mistakes(change, message):
    (hidden, kernel, _), labels = layer()
    with pytest.raises(ValueError, match=message):
        xentjax.linear_cross_entropy(
            **{"hidden": hidden, "kernel": kernel, "labels": labels, **change}
        )
