"""The wrapper for Flax NNX, which is optional: this is imported only once Flax is loaded."""

from collections.abc import Callable
from typing import Any

from flax import nnx


class NNXWrapper(nnx.Module):
    """Stands for an NNX module. A model that holds it trains and saves that module's variables."""

    def __init__(self, module: Callable[..., Any], transform: Callable[..., Any]) -> None:
        self.module = nnx.data(module)
        self.transform = nnx.static(transform)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.transform(self.module, args, kwargs)
