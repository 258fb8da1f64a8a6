"""Layers know each other by marks, so the names of a user's functions mean nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xentjax
from xentjax._core import marks

BFLOAT16 = xentjax.Policy.from_name("mixed_bfloat16")


def test_a_function_named_like_the_fused_loss_is_rounded_like_any_other():
    @jax.jit
    def _linear_cross_entropy(x, w):
        return x @ w

    x, w = np.ones((2, 257), np.float32), np.ones((257, 2), np.float32)
    np.testing.assert_array_equal(xentjax.autocast(_linear_cross_entropy, BFLOAT16)(x, w), 256)

    fused = marks.marked(marks.FUSED_LOSS)(_linear_cross_entropy)
    np.testing.assert_array_equal(xentjax.autocast(fused, BFLOAT16)(x, w), 257)


def test_a_scope_whose_name_only_starts_like_a_mark_is_no_mark():
    fun = jax.named_call(jnp.matmul, name=marks.FULL_PRECISION + "_test")
    x = np.ones((2, 257), np.float32)
    np.testing.assert_array_equal(xentjax.autocast(fun, BFLOAT16)(x, x.T), 256)


@pytest.mark.parametrize("name", ["_flag_bad_labels", "_flag_bad_targets"])
def test_a_function_named_like_the_label_check_is_looked_into(name):
    def fun(x):
        return jnp.log(x)

    fun.__name__ = name
    (fault,) = xentjax.diagnose(jax.jit(fun), np.zeros(2, np.float32)).faults
    assert (fault.cause, fault.operation) == ("log", "log")
