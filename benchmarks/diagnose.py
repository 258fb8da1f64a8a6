"""What `diagnose` costs on the example's training step: the table in docs/debugging.md.

python -m benchmarks.diagnose
"""

import multiprocessing
import resource
import sys
import time

import jax
import numpy as np

import xentjax
from xentjax.examples.unet import data
from xentjax.examples.unet.settings import Settings
from xentjax.examples.unet.training import Trainer

SIZES = {"4 × 64 × 64 (the default)": {}, "32 × 128 × 128": {"batch_size": 32, "crop_size": 128}}


def overflowing_step(settings):
    """The step, and arguments whose weights are large enough to overflow float16."""
    trainer = Trainer(settings, classes=2)
    state = trainer.init()
    state = state._replace(params=jax.tree.map(lambda w: 12 * np.asarray(w), state.params))
    return trainer.step, (state, data.draw_batch(data.load(settings).train, settings, step=0))


def measure(options, diagnose):
    step, args = overflowing_step(Settings(**options))
    start = time.process_time()
    if diagnose:
        assert xentjax.diagnose(step, *args).faults[0].cause == "overflow"
    else:
        jax.block_until_ready(jax.jit(step)(*args))
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{seconds:.0f} s, {peak / (2**30 if sys.platform == 'darwin' else 2**20):.1f} GiB"


if __name__ == "__main__":
    print(f"jax {jax.__version__}")
    print("| Batch | Compiling and running the step | `diagnose` |\n|---|--:|--:|")
    for title, options in SIZES.items():
        cells = []
        for diagnose in False, True:  # a process each, for its own peak and its own compilations
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                cells.append(pool.apply(measure, (options, diagnose)))
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
