"""States saved by earlier releases still open, and mean what docs/stored-state.md says."""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import xentjax
from tests.training.oracle import assert_close, assert_same_bits, exact_adam, f64
from tests.training.saved_runs import GRADS, HALFWAY, PARAMS, RATE, advance, fresh

pytestmark = pytest.mark.parametrize(
    "directory", sorted((Path(__file__).parent / "saved").iterdir()), ids=lambda path: path.name
)


def test_saved_run_resumes(directory):
    saved = serialization.from_bytes(fresh(), (directory / "flax.msgpack").read_bytes())
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_bits(checkpointer.restore(directory.resolve() / "orbax", fresh()), saved)
    assert jax.tree.map(jax.typeof, saved) == jax.tree.map(jax.typeof, fresh())
    assert xentjax.skip_counts(saved["runs"]["default"]) == (2, 2)
    assert tuple(saved["scale"].adjust(True)) == (128, 0, 2, 0.5, 256)

    exact = exact_adam(PARAMS["single"], GRADS, RATE)
    for name, run in advance(saved["runs"], GRADS[HALFWAY:]).items():
        assert_same_bits(run["params"]["half"], exact.astype(PARAMS["half"].dtype))
        assert_close(run["params"]["single"], exact, rtol=1e-4 if name == "low_memory" else 1e-6)


def test_saved_fields_mean_what_is_documented(directory):
    saved = serialization.msgpack_restore((directory / "flax.msgpack").read_bytes())
    run = saved["runs"]["default"]
    adam, grads = run["state"]["inner_state"], f64(GRADS[:HALFWAY])
    age = np.arange(HALFWAY)[::-1]
    assert adam["count"] == HALFWAY
    assert adam["residual"]["single"] is None
    assert_close(adam["mu"]["half"], 0.1 * 0.9**age @ grads)
    assert_close(adam["sqrt_nu"]["half"], np.sqrt(0.001 * 0.999**age @ grads**2), rtol=1e-5)
    weight = f64(run["params"]["half"]) + adam["residual"]["half"]
    assert_close(weight, exact_adam(PARAMS["half"], grads, RATE), rtol=1e-7)
