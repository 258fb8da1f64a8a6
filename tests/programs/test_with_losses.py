"""xentjax's own losses, under `diagnose` and under `autocast`."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import xentjax
from benchmarks.diagnose import overflowing_step
from xentjax.examples.unet import model
from xentjax.examples.unet.settings import Settings

BFLOAT16 = xentjax.Policy.from_name("mixed_bfloat16")
LOGITS = np.array([[12.0, 7, 6], [0, 1, 2]], np.float32)
LABELS = np.array([0, 2])


def mean_loss(logits, labels, **options):
    return xentjax.cross_entropy(logits, labels, reduction="mean", **options)


@pytest.mark.parametrize(
    ("fun", "label"),
    [(mean_loss, 255), (jax.grad(mean_loss), -100), (jax.vmap(mean_loss), 1.5)],
)
def test_a_bad_label_is_named_with_its_value(fun, label):
    report = xentjax.diagnose(fun, LOGITS, np.array([0, label]))
    (fault,) = report.faults
    assert (fault.cause, fault.file, fault.count) == ("label", __file__, 1)
    assert f"out of range: {label}\n" in str(report)
    assert "from 0 to 2" in str(report)


def test_a_bad_binary_target_is_named_with_its_value():
    report = xentjax.diagnose(xentjax.binary_cross_entropy, LOGITS[0], np.array([0, 255, 1]))
    assert [fault.cause for fault in report.faults] == ["label"]
    assert "out of range: 255\n" in str(report)


@pytest.mark.parametrize("loss", [xentjax.cross_entropy, xentjax.kl_divergence, xentjax.dice_loss])
def test_overflowed_logits_are_blamed_and_not_the_loss(loss):
    def fun(x):
        logits = x * x
        return loss(logits, LOGITS if loss is xentjax.kl_divergence else LABELS).sum()

    report = xentjax.diagnose(jax.value_and_grad(fun), (30 * LOGITS).astype(np.float16))
    assert [(f.cause, f.source) for f in report.faults] == [("overflow", "logits = x * x")], report


@pytest.mark.parametrize("mask", [[False, True, True], [False, False, False]])
def test_a_label_on_a_masked_class(mask):
    report = xentjax.diagnose(partial(mean_loss, class_mask=np.array(mask)), LOGITS, LABELS)
    assert report.faults[0].file == __file__
    assert "masked" in str(report)


def test_masked_classes_and_ignored_nans_are_healthy():
    logits = np.array([[1, -np.inf, 3], [np.nan] * 3], np.float32)
    fun = partial(mean_loss, ignore_index=-100, label_smoothing=0.1)
    report = xentjax.diagnose(jax.value_and_grad(fun), logits, np.array([2, -100]))
    assert report.ok, report


@pytest.mark.parametrize("outside", [True, False])
def test_autocast_keeps_the_losses_accurate(outside):
    def fun(x):
        return mean_loss(x @ np.eye(3, dtype=np.float32), LABELS[:1])

    mixed = partial(xentjax.autocast, policy=BFLOAT16)
    step = mixed(jax.value_and_grad(fun)) if outside else jax.value_and_grad(mixed(fun))
    value, grad = jax.jit(step)(LOGITS[:1])
    odds = np.exp(LOGITS[:1].astype(np.float64) - 12)
    np.testing.assert_allclose(value, np.log(odds.sum()), rtol=1e-6)
    np.testing.assert_array_equal(grad, (odds / odds.sum() - [1, 0, 0]).astype(jnp.bfloat16))


@pytest.mark.slow
def test_the_examples_step_overflows_in_its_model():
    step, args = overflowing_step(Settings())
    (fault,) = xentjax.diagnose(step, *args).faults
    assert (fault.cause, fault.operation) == ("overflow", "conv_general_dilated")
    assert fault.file == model.__file__


def fused_loss(hidden, kernel, labels, **options):
    return xentjax.linear_cross_entropy(
        hidden, kernel, labels, chunk_size=2, reduction="mean", **options
    )


def matmuls_of(fun, *args):
    """The dtypes of the operands and the result of each matmul."""
    lines = re.findall(r"stablehlo.dot_general.*", jax.jit(fun).lower(*args).as_text())
    return {tuple(re.findall(r"[<x](b?f\d+)>", line)) for line in lines}


def per_example(hidden, kernel, labels):
    return jax.vmap(fused_loss, (0, None, 0))(hidden[:, None], kernel, labels[:, None]).mean()


gradients = partial(jax.value_and_grad, argnums=(0, 1))
FUSED_STEPS = {
    "inside": lambda mixed: gradients(mixed(fused_loss)),
    "outside": lambda mixed: mixed(gradients(fused_loss)),
    "vmap": lambda mixed: mixed(gradients(per_example)),
}


@pytest.mark.parametrize(
    ("order", "half"), [("inside", "bf16"), ("outside", "f16"), ("vmap", "bf16")]
)
def test_autocast_gives_the_fused_loss_half_operands_and_float32_logits(order, half):
    policy = BFLOAT16 if half == "bf16" else xentjax.Policy.from_name("mixed_float16")
    step = FUSED_STEPS[order](partial(xentjax.autocast, policy=policy))
    # Logits near 1000, which rounding would move by far more than the tolerances.
    hidden = np.array([[1000.2, 0.3, 0.7], [1000.2, -1.1, 0.2]], np.float32)
    kernel = np.array([[1.0001, 1, 1, 1], [0.1, 0.9, -0.4, 0], [0.6, 0.2, 1.3, 0]], np.float32)
    assert matmuls_of(step, hidden, kernel, LABELS) == {(half, half, "f32")}

    value, grads = jax.jit(step)(hidden, kernel, LABELS)
    hidden, kernel = (x.astype(policy.compute_dtype).astype(np.float64) for x in (hidden, kernel))
    odds = np.exp(hidden @ kernel - 1000)
    p = odds / odds.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(value, -np.log(p[[0, 1], LABELS]).mean(), atol=2e-4)
    slope = (p - np.eye(4)[LABELS]) / 2
    for grad, (a, b) in zip(grads, [(slope, kernel.T), (hidden.T, slope)], strict=True):
        assert grad.dtype == np.float32
        assert (abs(grad - a @ b) <= jnp.finfo(policy.compute_dtype).eps * (abs(a) @ abs(b))).all()


@pytest.mark.parametrize(
    "fun", [xentjax.full_precision(fused_loss), partial(fused_loss, precision="highest")]
)
def test_the_fused_loss_can_be_kept_in_float32(fun):
    step = gradients(xentjax.autocast(fun, BFLOAT16))
    assert matmuls_of(step, LOGITS, np.eye(3, dtype=np.float32), LABELS) == {("f32",) * 3}


def test_autocast_keeps_the_gradient_of_dice():
    def fun(x):
        logits = x @ np.eye(3, dtype=np.float32)
        return xentjax.dice_loss(logits[None], LABELS[None], smooth=1.0, reduction="mean")

    def exact(x):
        p, truth = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), np.eye(3)[LABELS]
        return (1 - (2 * (p * truth).sum(axis=0) + 1) / ((p + truth).sum(axis=0) + 1)).mean()

    nudges = 1e-5 * np.eye(6).reshape(6, 2, 3)
    expected = [(exact(LOGITS + nudge) - exact(LOGITS - nudge)) / 2e-5 for nudge in nudges]
    grad = jax.jit(jax.grad(xentjax.autocast(fun, BFLOAT16)))(LOGITS)
    np.testing.assert_allclose(grad.ravel(), expected, rtol=2**-8)


def test_the_label_check_stays_dormant_under_autocast():
    """An effect would send each call of a jitted step through Python."""
    fun = xentjax.autocast(mean_loss, BFLOAT16)
    assert not jax.make_jaxpr(jax.grad(fun))(LOGITS, LABELS).effects
    error, _ = jax.jit(checkify.checkify(fun))(LOGITS, LABELS + 5)
    assert "holds 5" in error.get()


@pytest.mark.slow
def test_diagnose_follows_a_fault_through_the_fused_loss():
    def fun(x):
        hidden = jnp.sqrt(x)
        return fused_loss(hidden, np.eye(3, dtype=np.float32), LABELS)

    assert xentjax.diagnose(jax.value_and_grad(fun), LOGITS + 1).ok
    (fault,) = xentjax.diagnose(jax.value_and_grad(fun), LOGITS - 0.5).faults
    assert (fault.cause, fault.source) == ("root", "hidden = jnp.sqrt(x)")
