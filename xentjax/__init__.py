"""Cross-entropy losses, Adam and NaN diagnosis for half-precision training in JAX."""

from xentjax._losses import *  # noqa: F403
from xentjax._programs import *  # noqa: F403
from xentjax._training import *  # noqa: F403
