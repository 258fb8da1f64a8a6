"""The matmuls that the strings in `keep=` name: by a weight, by a scope or by a line."""

import difflib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn

from xentjax._autocast import rules
from xentjax._autocast.marking import Cache, with_marks
from xentjax._core import marks
from xentjax._jaxpr import primitives, walker
from xentjax._jaxpr.layers import Layers, module_name
from xentjax._jaxpr.sources import Frame, frames_of
from xentjax._jaxpr.walker import Program


@dataclass(frozen=True)
class Names:
    """All that one matmul may be called."""

    leaves: tuple[str, ...]
    scopes: tuple[str, ...]
    frames: tuple[Frame, ...]  # innermost first

    def match(self, name: str) -> bool:
        paths = (*self.leaves, "/".join(self.scopes), module_name(self.scopes))
        if any(has_segments(path, name) for path in paths):
            return True
        file, _, line = name.rpartition(":")
        return any(
            str(frame.line) == line and (str(frame) == name or _ends_path(frame.file, file))
            for frame in self.frames
        )


def has_segments(path: str, name: str) -> bool:
    """Whether `name` is whole segments of `path`. A dot, as in PyTorch's names, ends one too."""
    return f"/{name}/".replace(".", "/") in f"/{path}/".replace(".", "/")


def line_name(frame: Frame) -> str:
    """`frame` as `keep=` takes it: `model.py:42`."""
    return os.path.basename(str(frame))


def is_matmul(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a matmul, a convolution, or a loss that holds an output layer."""
    return eqn.primitive.name in primitives.MATMULS or rules.is_fused_loss(eqn)


def mark_kept(
    program: Program, layers: Layers, keep: Sequence[str], paths: Iterable[str], cache: Cache
) -> Program:
    """`program` with `FULL_PRECISION` on what `keep` names. `paths` are those of all leaves."""
    matmuls: list[Names] = []

    def marked(program: Program, layers: Layers, callers: tuple[Frame, ...]) -> Program:
        chosen, bodies = set(), {}
        for eqn in layers.jaxpr.eqns:
            if is_matmul(eqn):
                names = Names(layers.leaves(eqn), layers.scopes(eqn), (*frames_of(eqn), *callers))
                matmuls.append(names)
                if any(map(names.match, keep)):
                    chosen.add(eqn)
                continue
            for body, _ in walker.bodies(eqn):
                new = marked(body, layers.inside(eqn, body), (*frames_of(eqn), *callers))
                # A custom derivative is not traced yet, so it is kept along with the whole call.
                if new is not body and eqn.primitive.name.startswith("custom_"):
                    chosen.add(eqn)
                else:
                    bodies[eqn, body] = new
        chosen |= _derivatives(chosen, layers.jaxpr.eqns)
        return with_marks(program, marks.FULL_PRECISION, chosen, bodies, cache)

    result = marked(program, layers, ())
    for name in keep:
        if not any(names.match(name) for names in matmuls):
            raise ValueError(_no_match(name, matmuls, list(paths)))
    return result


def _derivatives(chosen: set[JaxprEqn], eqns: Sequence[JaxprEqn]) -> set[JaxprEqn]:
    """The matmuls that `grad` made from those `chosen`: a weight's gradient takes no weight."""
    calls = {id(eqn.source_info.traceback) for eqn in chosen} - {id(None)}
    made = (eqn for eqn in eqns if id(eqn.source_info.traceback) in calls)
    return {eqn for eqn in made if is_matmul(eqn) and rules.is_backward(eqn)}


def _ends_path(path: str, end: str) -> bool:
    return f"/{path}".replace(os.sep, "/").endswith("/" + end.replace(os.sep, "/").lstrip("/"))


def _no_match(name: str, matmuls: list[Names], paths: list[str]) -> str:
    problem = f"keep names {name!r}, which matches no matmul or convolution."
    if not matmuls:
        return f"{problem} The function has none."
    if leaf := next((path for path in paths if has_segments(path, name)), None):
        problem += f" None takes the leaf {leaf!r} as it is, or after mere casts and moves."
    known = [path for path in paths if not has_segments(path, name)]
    known += [module_name(names.scopes) for names in matmuls]
    candidates = {run for path in known if path for run in _runs(path, name.count("/") + 1)}
    lines = {line_name(f) for names in matmuls for f in names.frames if f.installed_path is None}
    nearest = difflib.get_close_matches(name, sorted(candidates | lines), cutoff=0)
    return (
        f"{problem} The nearest names are {', '.join(map(repr, nearest))}. A name is whole "
        "segments of the path of an argument's leaf, a scope or a Linen module, or a line such as "
        "'model.py:42'."
    )


def _runs(path: str, length: int) -> list[str]:
    """Each `length` segments in a row of `path`, or all of it if it has fewer."""
    parts = path.split("/")
    return ["/".join(parts[i : i + length]) for i in range(max(len(parts) - length, 0) + 1)]
