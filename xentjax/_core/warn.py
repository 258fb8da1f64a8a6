"""Warnings that point at the user's line, however deep in a transformation they arise."""

import sys
import traceback
import warnings

_LIBRARIES = ("contextlib", "flax", "jax", "keras", "xentjax")


def warn(message: str) -> None:
    stack = traceback.walk_stack(sys._getframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in stack)
    levels = (level for level, name in enumerate(packages, 1) if name not in _LIBRARIES)
    warnings.warn(message, stacklevel=next(levels, 2))
