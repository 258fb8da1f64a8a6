"""An array in a diagnosed program, and what is known of its past."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from xentjax._jaxpr.sites import Site

_LARGE = 2**20  # from here on, compiling a test costs less than running NumPy's


@dataclass(frozen=True)
class Hint:
    """Why a value may hold zeros, which is worth saying if one of them then causes a fault."""

    kind: Literal["epsilon", "floor", "one", "flushed", "root", "where", "overflow"]
    site: Site
    argument: str | None = None


@dataclass(eq=False)
class Value:
    """An array, with the origin of each of its non-finite entries.

    Origins are numbered from 1 in order of birth, and the number is negated for an infinity that
    seems deliberate. `blame` is 0 for a finite array, one number if it holds for every bad entry,
    and otherwise an array of numbers with 0 at the finite entries.
    """

    array: Any
    blame: Any = 0
    witness: int = 0  # for integers and booleans: a fault that they were computed from
    hint: Hint | None = None
    argument: str | None = None  # its path among the arguments, if it is one or nearly so
    made_by: str = ""

    @property
    def is_bad(self) -> bool:
        return bool(np.ndim(self.blame) or self.blame)

    @property
    def origins(self) -> list[int]:
        return [int(number) for number in np.unique(self.blame) if number]

    @property
    def first_fault(self) -> int:
        """The oldest origin behind this value that is not deliberate, or 0."""
        if not np.ndim(self.blame):
            return self.witness or max(self.blame, 0)
        faults = self.blame[self.blame > 0]
        return int(faults.min()) if faults.size else 0

    def numbers(self) -> np.ndarray:
        """The origin of each entry."""
        if np.ndim(self.blame):
            return self.blame
        if not self.blame:
            return np.broadcast_to(np.int32(0), np.shape(self.array))
        return np.where(np.isfinite(np.asarray(self.array)), np.int32(0), np.int32(self.blame))


def compact(numbers: np.ndarray) -> Any:
    """`numbers` in the shortest form that `Value.blame` allows."""
    present = numbers[numbers != 0]
    if present.size and present.min() != present.max():
        return numbers
    return int(present[0]) if present.size else 0


def is_inexact(array: Any) -> bool:
    dtype = getattr(array, "dtype", None)
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))


def is_finite(array: Any) -> bool:
    if not is_inexact(array):
        return True
    if array.size >= _LARGE:
        return bool(_all_finite(array))
    return bool(np.isfinite(np.asarray(array)).all())


@jax.jit
def _all_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def placed_like(host: np.ndarray, array: Any) -> Any:
    """`host` on the devices that hold `array`."""
    spread = isinstance(array, jax.Array) and array.committed
    return jax.device_put(host, array.sharding) if spread else host


def aligned(host: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """An elementwise operand at its result's shape. Under `shard_map` a scalar has shard axes."""
    return np.broadcast_to(host.reshape(host.shape + (1,) * (len(shape) - host.ndim)), shape)
