"""What `watch` adds to a step: `python -m benchmarks.watch`.

The watched and the plain loop take turns. Each turn is two whole tapes long, and ends when the
device has finished.
"""

import statistics
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import xentjax
from benchmarks.optimizer import transformer
from xentjax.examples import small_unet

CALLS, TURNS = 64, 7


def unet():
    """The one-file example's step, which updates Flax NNX objects in place."""
    model = small_unet.UNet(1, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, xentjax.skip_nonfinite(xentjax.adam(1e-3)), wrt=nnx.Param)
    batch = small_unet.draw_batch(*small_unet.load(), np.random.default_rng(0))

    def advance(step, scale):
        return step(model, optimizer, scale, *batch)[0]

    return small_unet.train_step, advance, small_unet.POLICY.loss_scale()


def mostly_optimizer():
    """Guarded Adam on donated state, with a gradient that costs almost nothing."""
    tx, rng = xentjax.skip_nonfinite(xentjax.adam(1e-3)), np.random.default_rng(0)
    width, layers = (512, 2) if jax.default_backend() == "cpu" else (2048, 8)
    shapes = transformer(width, layers, vocabulary=8192)
    params = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]

    def step(state, x):
        params, opt_state = state
        updates, opt_state = tx.update([x * p for p in params], opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), params[-1].sum()

    def advance(step, state):
        return step(state, np.float32(0.1))[0]

    return jax.jit(step, donate_argnums=0), advance, (params, jax.jit(tx.init)(params))


def seconds_per_step(step, advance, state):
    times = {"plain": [], "watched": []}
    with tempfile.TemporaryDirectory() as folder, xentjax.watch(step, folder, stop=True) as watched:
        for _ in range(1 + TURNS):
            for name, call in ("plain", step), ("watched", watched):
                start = time.perf_counter()
                for _ in range(CALLS):
                    state = advance(call, state)
                jax.block_until_ready(state)
                times[name].append((time.perf_counter() - start) / CALLS)
    return [statistics.median(seconds[1:]) for seconds in times.values()]


if __name__ == "__main__":
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}\n")
    print("| Step | Plain, ms | Watched / plain |\n|---|--:|--:|")
    for problem in unet, mostly_optimizer:
        plain, watched = seconds_per_step(*problem())
        print(f"| {problem.__name__} | {plain * 1e3:.3g} | {watched / plain:.2f} |", flush=True)
