import os

import jax
import pytest
from hypothesis import HealthCheck, settings

# Leave a GPU's memory to the other test workers, and give the sharding tests a mesh.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def strict():
    """No implicit promotion of dtypes or ranks, as careful users configure JAX."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
