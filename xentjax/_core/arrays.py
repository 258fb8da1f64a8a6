"""Reading the numbers in whatever a user hands to a check: Keras, PyTorch, plain containers.

To JAX each of these is one opaque leaf, and a check that passed over it would call it finite.
Neither library is imported here: an object of theirs can exist only once they are loaded.
"""

import collections
import dataclasses
import sys
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

import jax
import numpy as np

from xentjax._core.trees import PyTree, is_inexact, path_name

KeyPath: TypeAlias = tuple[Any, ...]


def inexact_arrays(
    tree: PyTree, prefix: KeyPath = (), within: tuple[int, ...] = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """The path and values of all in `tree` that can hold a NaN, as JAX or NumPy has them.

    `within` has the `id` of each container on the way here, since one may hold its own parent.
    """
    for path, leaf in jax.tree.leaves_with_path(tree):
        path = prefix + path
        if _is(leaf, "keras", "Variable"):
            path += (jax.tree_util.DictKey(leaf.path),)
        values = as_array(leaf, path_name(path) or "The argument")
        if is_inexact(values):
            yield path, values
        elif id(leaf) not in within:
            for key, part in _contents(values):
                inner = path if key is None else (*path, jax.tree_util.DictKey(key))
                yield from inexact_arrays(part, inner, (*within, id(leaf)))


def as_array(leaf: Any, name: str) -> Any:
    """Any library's array as one of JAX or NumPy. What is no array comes back as it is."""
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return leaf
    if isinstance(leaf, jax.Ref):
        return leaf[...]
    if _is(leaf, "keras", "Variable"):
        return as_array(leaf.value, name)
    if _is(leaf, "torch", "Tensor"):
        tensor = leaf.detach().cpu().to_dense()
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has few
        return (tensor.float() if is_narrow else tensor).numpy(force=True)
    if hasattr(type(leaf), "__jax_array__"):
        return leaf.__jax_array__()
    if hasattr(type(leaf), "__array__") or isinstance(leaf, memoryview):
        return np.asarray(leaf)
    if isinstance(getattr(leaf, "shape", None), tuple) and hasattr(leaf, "dtype"):
        raise TypeError(
            f"{name} is a {type(leaf).__name__}, whose values cannot be read. Pass them as a JAX "
            "or NumPy array."
        )
    return leaf


def _contents(leaf: Any) -> list[tuple[Any, Any]]:
    """What a container that JAX does not open holds, each part with its key or with `None`."""
    if _is(leaf, "keras", "Layer", "Optimizer", "Metric"):
        if hasattr(leaf, "jax_state_sync"):  # during `fit`, the values are not in the variables
            leaf.jax_state_sync()
        variables = {id(variable): variable for variable in leaf.variables}.values()
        return list(zip(_distinct_paths(variables), (v.value for v in variables), strict=True))
    if _is(leaf, "torch.nn", "Module"):
        return [*leaf.named_parameters(), *leaf.named_buffers()]
    if _is(leaf, "torch.optim", "Optimizer"):
        return [("state", leaf.state_dict()["state"])]
    if isinstance(leaf, np.ndarray | np.void) and leaf.dtype.names:
        return [(field, leaf[field]) for field in leaf.dtype.names]
    if isinstance(leaf, np.ndarray) and leaf.dtype == object:  # a table's rows, or ragged arrays
        floats = [item for item in leaf.flat if isinstance(item, float)]
        others = [(i, item) for i, item in enumerate(leaf.flat) if not isinstance(item, float)]
        return [(None, np.array(floats)), *others]
    if isinstance(leaf, Mapping):
        return list(leaf.items())
    if isinstance(leaf, types.SimpleNamespace):
        return list(vars(leaf).items())
    if dataclasses.is_dataclass(type(leaf)):
        return [(field.name, getattr(leaf, field.name, None)) for field in dataclasses.fields(leaf)]
    if isinstance(leaf, Sequence | Set) and not isinstance(leaf, str | bytes | bytearray | range):
        return list(enumerate(leaf))
    return []


def _distinct_paths(variables: Any) -> Iterator[str]:
    """Keras lets two variables have one path. The second gets `#2` after it."""
    seen: collections.Counter[str] = collections.Counter()
    for variable in variables:
        seen[variable.path] += 1
        yield variable.path + (f"#{seen[variable.path]}" if seen[variable.path] > 1 else "")


def _is(leaf: object, library: str, *kinds: str) -> bool:
    """Whether `leaf` is an instance of a class `<library>.<kind>`."""
    module = sys.modules.get(library)
    return isinstance(leaf, tuple(getattr(module, kind, ()) for kind in kinds))
