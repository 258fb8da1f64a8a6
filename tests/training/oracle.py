"""Adam in float64 NumPy, and helpers for running and comparing optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

HALVES = [jnp.float16, jnp.bfloat16]


def f64(x):
    return np.asarray(x).astype(np.float64)


def exact_adam(
    params, grads, rate, b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0, weight_decay=0.0, nesterov=False
):
    """The parameters after one step for each row of `grads`, from the textbook formulas."""
    params, m, v = f64(params), 0.0, 0.0
    for t, g in enumerate(f64(grads), start=1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        m_hat = m / (1 - b1**t)
        if nesterov:
            m_hat = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        direction = m_hat / (np.sqrt(v / (1 - b2**t) + eps_root) + eps)
        params = params - rate * (direction + weight_decay * params)
    return params


def step(tx, params, state, grads, **extra_args):
    updates, state = tx.update(grads, state, params, **extra_args)
    return optax.apply_updates(params, updates), state


def run(tx, params, grads):
    """The parameters and the state after one step for each row of `grads`, in a `scan`."""

    def body(carry, grads):
        return step(tx, *carry, grads), None

    return jax.jit(lambda p, g: jax.lax.scan(body, (p, tx.init(p)), g)[0])(params, grads)


def distance(a, b):
    return np.linalg.norm(f64(a) - f64(b))


def assert_same_bits(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, jax.device_get((got, expected))), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), (a, b)


def assert_close(got, expected, rtol=1e-6, atol=0.0):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(f64(a), f64(b), rtol=rtol, atol=atol, equal_nan=False)
