"""Where an equation stands: in the source, and in the calls and loops around it."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import optax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn

from xentjax._programs.walker import variables

_JAX = os.path.dirname(jax.__file__) + os.sep
_XENTJAX = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXAMPLES = _XENTJAX + "examples" + os.sep
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_LIBRARIES = (_JAX, _XENTJAX, os.path.dirname(optax.__file__) + os.sep)
_SCOPE = type(source_info_util.new_name_stack("scope").stack[0])  # and not a transformation


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        """`file:line`. A notebook's cells go by their numbers, as they do in its tracebacks."""
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        name_of = getattr(getattr(shell, "compile", None), "format_code_name", lambda file: None)
        return f"{' '.join(name_of(self.file) or [self.file])}:{self.line}"

    @property
    def in_jax(self) -> bool:
        return self.file.startswith(_JAX)

    @property
    def in_xentjax(self) -> bool:
        return self.file.startswith(_XENTJAX) and not self.file.startswith(_EXAMPLES)

    @property
    def installed_path(self) -> str | None:
        """The file's path from the top of its library, or None if it is the user's own."""
        if self.file.startswith(_EXAMPLES):
            return None
        for library in _LIBRARIES:
            if self.file.startswith(library):
                return os.path.relpath(self.file, os.path.dirname(library[:-1]))
        for folder in ("site-packages", "dist-packages"):
            if os.sep + folder + os.sep in self.file:
                return self.file.rpartition(folder + os.sep)[2]
        if self.file.startswith(_PYTHON):
            return os.path.basename(self.file)
        return None


def frames_of(eqn: JaxprEqn) -> list[Frame]:
    """The Python calls that led to `eqn`, innermost first, back to the start of its trace."""
    traceback = eqn.source_info.traceback
    if traceback is None:
        return []
    return [Frame(f.file_name, f.line_num, f.function_name) for f in traceback.frames]


def jax_frames(eqn: JaxprEqn) -> list[Frame]:
    """The calls inside JAX that led to `eqn`. They tell which of its functions made it."""
    return list(takewhile(lambda frame: author([frame]) is None, frames_of(eqn)))


def scopes_of(eqn: JaxprEqn) -> tuple[str, ...]:
    """The named scopes around `eqn`, marks included, outermost first, within its own jaxpr."""
    return tuple(entry.name for entry in eqn.source_info.name_stack.stack if type(entry) is _SCOPE)


def author(frames: list[Frame]) -> Frame | None:
    """The frame that called into JAX."""
    return next((f for f in frames if not (f.in_jax or f.file.startswith("<frozen "))), None)


def is_reduction_cast(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a cast that `jnp.sum` or one of its kin makes, and not the user."""
    if eqn.primitive.name != "convert_element_type":
        return False
    return any(f.file.endswith(os.path.join("numpy", "reductions.py")) for f in jax_frames(eqn))


@dataclass(frozen=True)
class Scope:
    """One run of a jaxpr: by which equation, and in which iteration if that is a loop."""

    jaxpr: Jaxpr
    caller: "Site | None" = None
    index: int | None = None
    active: Any = True  # under `shard_map`, which shards take this branch or iteration


@dataclass(frozen=True, eq=False)
class Site:
    """One run of an equation."""

    eqn: JaxprEqn
    scope: Scope

    @property
    def operation(self) -> str:
        return self.eqn.primitive.name

    def outwards(self) -> Iterator["Site"]:
        """This site, the one that called it, and so on."""
        site: Site | None = self
        while site is not None:
            yield site
            site = site.scope.caller

    def has_mark(self, mark: str) -> bool:
        """Whether `mark` is on this equation, or on a call or a loop around it."""
        return any(mark in scopes_of(site.eqn) for site in self.outwards())

    @cached_property
    def frames(self) -> list[Frame]:
        caller = self.scope.caller
        return frames_of(self.eqn) + (caller.frames if caller else [])

    @property
    def user_frames(self) -> list[Frame]:
        """The user's calls, innermost first, or failing those, calls in any unknown package."""
        frames = [frame for frame in self.frames if frame.installed_path is None] or [
            frame
            for frame in self.frames
            if os.sep in (path := frame.installed_path or "")
            and path.partition(os.sep)[0] not in ("jax", "xentjax", "optax", "flax")
        ]
        return list(dict.fromkeys(frames))

    @property
    def library_frame(self) -> Frame | None:
        """The call inside another library, such as optax, that the user's line led to."""
        frame = author(self.frames)
        return frame if frame and frame.installed_path and not frame.in_xentjax else None

    @cached_property
    def transposed(self) -> bool:
        """Whether this is part of a backward pass."""
        caller = self.scope.caller
        if _is_recomputed(self.eqn):
            return False
        return _is_transposed(self.eqn) or (caller is not None and caller.transposed)

    @property
    def phase(self) -> str:
        # JAX computes some factors of a derivative early, right after the value itself.
        is_factor = self._follows_same_call() and self._only_serves_backward()
        return "backward" if self.transposed or is_factor else "forward"

    @property
    def operations_of_call(self) -> set[str]:
        """All that came from the same call into JAX, as a function and its derivative do."""
        calls = _calls(self.eqn)
        return {eqn.primitive.name for eqn in self.scope.jaxpr.eqns if _calls(eqn) == calls}

    def _follows_same_call(self) -> bool:
        """Whether an earlier equation came from the same call into JAX."""
        earlier = takewhile(lambda eqn: eqn is not self.eqn, self.scope.jaxpr.eqns)
        return _calls(self.eqn) in map(_calls, list(earlier)[-1:])

    def _only_serves_backward(self) -> bool:
        """Whether this leads only to a backward pass. A loss is either returned or dropped."""
        live = set(self.eqn.outvars)
        for site in self.outwards():
            jaxpr, unread = site.scope.jaxpr, set(live)
            for eqn in jaxpr.eqns:
                if read := live.intersection(variables(eqn.invars)):
                    unread -= read
                    if not Site(eqn, site.scope).transposed:
                        live.update(eqn.outvars)
                        unread.update(eqn.outvars)
            returned: list[Any] = [var if var in live else None for var in _keys(jaxpr.outvars)]
            if unread.difference(returned):
                return False
            if site.scope.caller is None or not any(returned):
                return not any(returned)
            results = site.scope.caller.eqn.outvars
            live = {result for result, var in zip(results, returned, strict=False) if var}
        return False


def _is_transposed(eqn: JaxprEqn) -> bool:
    return "transpose(" in str(eqn.source_info.name_stack)


def _is_recomputed(eqn: JaxprEqn) -> bool:
    return "rematted_computation" in str(eqn.source_info.name_stack)


def _calls(eqn: JaxprEqn) -> list[tuple[Any, int]]:
    """The instructions outside JAX that led to `eqn`. Unlike lines, they tell `f(g(x))` apart."""
    if eqn.source_info.traceback is None:
        return []
    pairs = zip(*eqn.source_info.traceback.raw_frames(), strict=True)
    return [(code, offset) for code, offset in pairs if not code.co_filename.startswith(_JAX)]


def _keys(atoms: list[Any]) -> list[Any]:
    """`atoms` with None for each literal, since those cannot be hashed."""
    return [atom if variables([atom]) else None for atom in atoms]
