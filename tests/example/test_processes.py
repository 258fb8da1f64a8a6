"""The command in processes of its own: killed, interrupted, installed, and at full length."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.example.folders import assert_same_checkpoint
from xentjax.examples.unet.settings import POLICIES

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TINY = ["--policy", "float16", "--steps", "600", "--width", "2", "--crop-size", "16"]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts `xentjax unet`. The processes share compiled programs, to save time."""
    cache = str(tmp_path_factory.mktemp("cache"))
    env = os.environ | {"PYTHONPATH": str(ROOT), "JAX_COMPILATION_CACHE_DIR": cache}
    children = []

    def start(out, *flags):
        args = [sys.executable, "-m", "xentjax", "unet", "--out", out, *flags]
        children.append(subprocess.Popen(args, env=env, stderr=subprocess.PIPE, text=True))
        return children[-1]

    yield start
    for child in children:
        child.kill()


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    finish(start(out, *TINY))
    return out


def finish(child, status=0):
    errors = child.communicate()[1]
    assert child.returncode == status, errors
    assert "Traceback" not in errors
    return errors


def wait_for(child, folder, pattern):
    while not any(folder.glob(pattern)):
        assert child.poll() is None, child.stderr.read()
        time.sleep(0.002)


def test_kill_9_at_each_stage(start, unbroken, tmp_path):
    before_any_save, during_a_save = "run.json", "checkpoints/step-240*"
    while_pruning, while_reporting = "checkpoints/step-480", "predictions"
    for moment in (before_any_save, during_a_save, while_pruning, while_reporting):
        child = start(tmp_path, *TINY, "--resume")
        wait_for(child, tmp_path, moment)
        child.kill()
        finish(child, -signal.SIGKILL)
    finish(start(tmp_path, "--resume"))
    assert_same_checkpoint(tmp_path, unbroken)
    assert (tmp_path / "metrics.json").read_text() == (unbroken / "metrics.json").read_text()


def test_ctrl_c_and_sigterm_save(start, unbroken, tmp_path):
    for number, moment in [(signal.SIGINT, "step-120"), (signal.SIGTERM, "step-360*")]:
        child = start(tmp_path, *TINY, "--resume")
        wait_for(child, tmp_path / "checkpoints", moment)
        child.send_signal(number)
        assert "Saved step" in finish(child, 128 + number)
    finish(start(tmp_path, "--resume"))
    assert_same_checkpoint(tmp_path, unbroken)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_sample_reaches_its_dice(start, tmp_path, policy):
    finish(start(tmp_path, "--policy", policy))
    assert json.loads((tmp_path / "metrics.json").read_text())["dice"] >= 0.92


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_runs_once_installed(tmp_path, source):
    """Installs xentjax alone. Its dependencies come from the environment of the tests."""

    def run(*args, **options):
        return subprocess.run(args, check=True, cwd=tmp_path, **options)

    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (requirement,) = tmp_path.glob("xentjax-*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    run(*pip, "install", "--no-deps", "--target", site, requirement)
    env = os.environ | {"PYTHONPATH": str(site)}
    probe = "import xentjax; print(xentjax.__file__)"
    assert (
        str(site) in run(sys.executable, "-c", probe, env=env, capture_output=True).stdout.decode()
    )
    run(site / "bin/xentjax", "unet", "--steps", "5", "--width", "1", env=env)
    run(site / "bin/xentjax", "check", "runs/unet", env=env)
    assert json.loads((tmp_path / "runs/unet/metrics.json").read_text())["steps"] == 5
