"""`xentjax selftest` passes on this machine, and fails when an error is planted."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import xentjax
from xentjax._cli import selftest


def off_by(factor):
    return lambda loss: lambda *args, **options: factor * loss(*args, **options)


def with_wrong_gradient(loss):
    return lambda x, *args, **options: loss(
        x + 1e-4 * (x - jax.lax.stop_gradient(x)), *args, **options
    )


def clamping_labels(loss):
    return lambda x, y, **options: loss(x, jnp.where(y == -100, y, y.clip(0, 2).round()), **options)


def refusing(loss):
    def refuse(*args, **options):
        raise RuntimeError("no kernel\nfor this card")

    return refuse


def casting_everything(autocast):
    return lambda fun, policy: lambda *args: fun(*policy.cast_to_compute(args))


@pytest.mark.parametrize(
    ("check", "name", "plant"),
    [
        ("binary_cross_entropy, float32", "binary_cross_entropy", off_by(1 + 1e-5)),
        ("binary_cross_entropy, float32", "binary_cross_entropy", off_by(jnp.nan)),
        ("binary_cross_entropy, float32", "binary_cross_entropy", with_wrong_gradient),
        ("binary_cross_entropy, float32", "binary_cross_entropy", refusing),
        ("labels: a bad one", "cross_entropy", clamping_labels),
        ("adam, 200 steps on bfloat16", "adam", lambda f: functools.partial(f, compensate=False)),
        ("skip_nonfinite", "skip_nonfinite", lambda guard: lambda tx: guard(optax.chain(tx, tx))),
        pytest.param("autocast, float16", "autocast", casting_everything, marks=pytest.mark.slow),
    ],
)
def test_a_planted_error_fails(command, monkeypatch, check, name, plant):
    monkeypatch.setattr(xentjax, name, plant(getattr(xentjax, name)))
    chosen = [c for c in selftest.checks() if c.name.startswith((check, "loss scale"))]
    monkeypatch.setattr(selftest, "checks", lambda: chosen)
    status, out, _ = command("selftest")
    verdicts = {line[5:].startswith(check): line[:4] for line in out.splitlines()[3:5]}
    assert (status, verdicts) == (1, {True: "FAIL", False: "ok  "})
    assert "1 of 2 checks FAILED" in out


@pytest.mark.slow
def test_it_passes_without_the_extras():
    program = """
import sys
from xentjax._cli.command import _EXTRA_MODULES, main
sys.modules.update(dict.fromkeys(_EXTRA_MODULES))
sys.exit(main(["selftest"]))
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert jax.devices()[0].device_kind in done.stdout.splitlines()[0]
    passed = [line for line in done.stdout.splitlines() if line.startswith("ok")]
    losses = [name for name in xentjax.__all__ if name.endswith(("entropy", "_loss", "divergence"))]
    assert all(any(line[5:].startswith(f"{name},") for line in passed) for name in losses)
    assert "bfloat16 [" in done.stdout
