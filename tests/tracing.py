"""Ways in which an earlier trace changes a later one."""

import jax


def trace_in_a_custom_derivative(fun, x):
    """Leaves jax 0.12 with a trace of `fun` that bears the derivative's lines, not its own.

    `x` must have a shape that no other test gives to what `fun` calls.
    """
    bystander = jax.custom_jvp(lambda x: x)
    bystander.defjvps(lambda tangent, _, x: tangent * fun(x))
    jax.eval_shape(jax.grad(jax.jit(lambda x: bystander(x).ravel()[0])), x)
