"""What `diagnose` costs on whole training steps: the tables in docs/debugging.md.

python -m benchmarks.diagnose            # exits with 1 if a target is missed
"""

import multiprocessing
import resource
import sys
import time
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import xentjax
from xentjax.examples.unet import data
from xentjax.examples.unet.settings import Settings
from xentjax.examples.unet.training import Trainer

MOST_FIRST_CALLS = 2.5
MOST_BYTES_PER_LOGIT = 16
MOST_GROWTH = 11  # at ten times the size
CLASSES = 32_000


class Transformer(nn.Module):
    width: int = 128
    vocabulary: int = 1000

    @nn.compact
    def __call__(self, tokens):
        half = {"dtype": jnp.float16}
        x = nn.Embed(self.vocabulary, self.width, **half)(tokens)
        for _ in range(4):
            attention = nn.MultiHeadDotProductAttention(4, **half)
            x += attention(nn.LayerNorm(**half)(x), mask=nn.make_causal_mask(tokens))
            y = nn.gelu(nn.Dense(4 * self.width, **half)(nn.LayerNorm(**half)(x)))
            x += nn.Dropout(0.1, deterministic=False)(nn.Dense(self.width, **half)(y))
        return nn.Dense(self.vocabulary, **half)(nn.LayerNorm(**half)(x))


def transformer_step(fault, batch=8, length=64):
    """A step with dropout, clipping and AdamW, and its arguments, with the given fault."""
    model, rng = Transformer(), np.random.default_rng(0)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    @jax.jit
    def step(params, opt_state, tokens, key):
        def loss(params):
            logits = model.apply({"params": params}, tokens[:, :-1], rngs={"dropout": key})
            log_p = jax.nn.log_softmax(logits.astype(jnp.float32))
            if fault == "log":
                log_p = jnp.log(jax.nn.softmax(100 * logits.astype(jnp.float32)))
            return -jnp.take_along_axis(log_p, tokens[:, 1:, None], axis=-1).mean()

        value, grads = jax.value_and_grad(loss)(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    tokens, key = rng.integers(model.vocabulary, size=(batch, length + 1)), jax.random.key(0)
    shapes = jax.eval_shape(model.init, key, tokens)["params"]
    params = jax.tree.map(lambda s: rng.normal(0, 0.3, s.shape).astype(s.dtype), shapes)
    if fault == "overflow":
        params["Dense_5"]["kernel"] *= 1e4
    opt_state = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), jax.eval_shape(tx.init, shapes))
    return step, (params, opt_state, tokens, key)


def overflowing_step(settings):
    """The UNet's step, and arguments whose weights are large enough to overflow float16."""
    trainer = Trainer(settings, classes=2)
    state = trainer.init()
    state = state._replace(params=jax.tree.map(lambda w: 12 * np.asarray(w), state.params))
    return trainer.step, (state, data.draw_batch(data.load(settings).train, settings, step=0))


def output_layer(tokens):
    """The gradient of optax's cross-entropy on float32 logits, with a bad label and a bad input."""

    def loss(kernel, hidden, labels):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, labels).mean()

    hidden, labels = np.ones((tokens, 16), np.float32), np.zeros(tokens, np.int32)
    hidden[0], hidden[1], labels[2] = np.nan, 1e38, CLASSES
    return jax.value_and_grad(loss), (np.ones((16, CLASSES), np.float32), hidden, labels)


STEPS = {
    "Transformer, healthy": (None, transformer_step, None),
    "Transformer, a matmul overflows": ("overflow", transformer_step, "overflow"),
    "Transformer, log of a softmax": ("log", transformer_step, "log"),
    "The UNet example, a convolution overflows": ("overflow", overflowing_step, Settings()),
}


class Cost(NamedTuple):
    seconds: float  # of CPU time
    bytes: int  # by which the process's peak memory rose


def peak_memory():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def cost(diagnose, cause, build, option):
    step, args = build(option)
    args = jax.device_put(args)
    start, before = time.process_time(), peak_memory()
    if diagnose:
        report = xentjax.diagnose(step, *args)
        assert report.faults[0].cause == cause if cause else report.ok, report
    else:
        jax.block_until_ready(jax.jit(step)(*args))
    return Cost(time.process_time() - start, peak_memory() - before)


def measure(*case):
    """The first call and `diagnose`, each in a new process, for its own peak and compilations."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return [pool.apply(cost, (diagnose, *case)) for diagnose in (False, True)]


def main():
    missed = []
    print(f"jax {jax.__version__}\n\n| Step | First call | `diagnose` | Ratio |\n|---|--:|--:|--:|")
    for title, case in STEPS.items():
        first, ours = (c.seconds for c in measure(*case))
        print(f"| {title} | {first:.1f} s | {ours:.1f} s | {ours / first:.1f} |", flush=True)
        if case[1] is transformer_step and ours > MOST_FIRST_CALLS * first:
            missed.append(title)

    print("\n| Logits | First call | `diagnose` | Bytes per logit |\n|---|--:|--:|--:|")
    costs = []
    for tokens in 400, 4000:
        pair = measure("input", output_layer, tokens)
        cells = " | ".join(f"{c.seconds:.1f} s, {c.bytes / 2**30:.2f} GiB" for c in pair)
        per_logit = pair[1].bytes / (tokens * CLASSES)
        print(f"| {tokens} × {CLASSES} | {cells} | {per_logit:.0f} |", flush=True)
        costs.append(pair[1])
    if per_logit > MOST_BYTES_PER_LOGIT:
        missed.append("bytes per logit")
    if any(large > MOST_GROWTH * small for small, large in zip(*costs, strict=True)):
        missed.append("growth with size")
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
