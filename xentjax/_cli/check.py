"""`xentjax check`: find NaN and infinity in saved weights."""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from xentjax._cli.messages import complain, printable
from xentjax._cli.weights import Unreadable, find_weights, read_arrays

SUMMARY = "find NaN and infinity in saved weights"
DESCRIPTION = (
    "Find NaN and infinity in Orbax checkpoints and in Flax msgpack, .npz, .npy and safetensors "
    "files. The exit status is 0 if all are clean, 1 if not, and 2 if one cannot be read."
)
_FLOAT16_OVERFLOW = 65520.0  # the smallest number that float16 rounds to infinity
_BLOCK = 2**20


@dataclasses.dataclass
class _Finding:
    """What is wrong with one array. The field names are those of `--json`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    float16_overflow: int = 0
    largest_finite: float = 0.0

    @property
    def nonfinite(self) -> int:
        return self.nan + self.posinf + self.neginf


@dataclasses.dataclass
class _Result:
    path: str
    error: str | None = None
    arrays: int = 0
    findings: list[_Finding] = dataclasses.field(default_factory=list)

    @property
    def status(self) -> int:
        return 2 if self.error else int(any(finding.nonfinite for finding in self.findings))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a file or a folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    results = []
    for result in _check_all(args.paths):
        results.append(result)
        if not args.json:
            for line in _describe(result):
                print(printable(line), flush=True)
        if result.error:
            complain(f"cannot read {result.path}: {result.error}.")
    status = max(result.status for result in results)
    if args.json:
        print(json.dumps({"ok": not status, "files": list(map(_as_json, results))}, indent=2))
    return status


def _check_all(paths: Sequence[Path]) -> Iterator[_Result]:
    for path in paths:
        try:
            found = find_weights(path)
        except OSError as error:
            yield _Result(str(path), _cause(error, path))
            continue
        yield from map(_check, found)
        if not found:
            yield _Result(str(path), "it holds no finished Orbax checkpoint and no weight file")


def _check(path: Path) -> _Result:
    result = _Result(str(path))
    try:
        for name, array in read_arrays(path):
            result.arrays += 1
            finding = _inspect(name, array)
            if finding.nonfinite or finding.float16_overflow:
                result.findings.append(finding)
            del array  # before the next one is read
    except ModuleNotFoundError:
        raise
    except Exception as error:  # each format's library has errors of its own
        result.error = _cause(error, path)
    if not result.arrays and not result.error:
        result.error = "it holds no arrays"
    return result


def _inspect(name: str, array: np.ndarray) -> _Finding:
    finding = _Finding(name, array.dtype.name, array.shape)
    for block in _real_blocks(array):
        if not (finite := np.isfinite(block)).all():
            finding.nan += int(np.isnan(block).sum())
            finding.posinf += int(np.isposinf(block).sum())
            finding.neginf += int(np.isneginf(block).sum())
            block = block[finite]
        sizes = np.abs(block)
        finding.float16_overflow += int(np.count_nonzero(sizes >= _FLOAT16_OVERFLOW))
        finding.largest_finite = max(finding.largest_finite, float(sizes.max(initial=0)))
    return finding


def _real_blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The floating-point values, in pieces that keep the temporary arrays small."""
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return
    flat = array.ravel(order="K")
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        if np.iscomplexobj(block):
            yield from (block.real, block.imag)
        else:
            yield block.astype(np.float32) if block.itemsize < 4 else block


def _cause(error: Exception, path: Path) -> str:
    """The first line of a library's error, in plainer words where they are known."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (
            "" if error.filename in (None, str(path)) else f": {error.filename}"
        )
    text = str(error).partition("\n")[0].partition(" [")[0].rstrip(".") or type(error).__name__
    if "allow_pickle" in text or "Python objects" in text:
        return "it holds pickled objects, and unpickling can run any code. Save plain arrays"
    if isinstance(error, Unreadable):
        return text
    return f"it is truncated or damaged ({text[:200]})"


def _describe(result: _Result) -> Iterator[str]:
    bad = [finding for finding in result.findings if finding.nonfinite]
    arrays = f"{result.arrays} array{'' if result.arrays == 1 else 's'}"
    if bad:
        yield f"{result.path}: NaN or infinity in {len(bad)} of {arrays}"
    elif not result.error:
        yield f"{result.path}: clean, {arrays}"
    for finding in bad:
        counts = {"NaN": finding.nan, "+inf": finding.posinf, "-inf": finding.neginf}
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        yield f"  {_label(finding)}: {kinds}"
    for finding in result.findings:
        if finding.float16_overflow and (bad or not result.error):
            yield (
                f"  warning: {_label(finding)}: {finding.float16_overflow:,} would overflow "
                f"float16, up to {finding.largest_finite:.6g}"
            )


def _label(finding: _Finding) -> str:
    return f"{finding.name or '(unnamed)'} {finding.dtype}{list(finding.shape)}"


def _as_json(result: _Result) -> dict[str, Any]:
    return {"path": result.path, "ok": not result.status} | dataclasses.asdict(result)
