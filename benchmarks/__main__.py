"""Race the losses against their peers on JAX's default device: `python -m benchmarks`."""

import argparse
from pathlib import Path

import jax
import matplotlib.figure
import optax

from benchmarks import suites
from benchmarks.race import Contestant, race

SUITES = {
    f.__name__: f
    for f in (
        suites.headline,
        suites.sizes,
        suites.hard,
        suites.options,
        suites.family,
        suites.head,
    )
}


def print_rows(title: str, contestants: list[Contestant]) -> None:
    for c in contestants:
        cells = [
            title if c is contestants[0] else "",
            c.name,
            f"{c.seconds * 1e3:.3g}",
            f"{contestants[0].seconds / c.seconds:.2f}×",
            "" if c.temp_bytes is None else f"{c.temp_bytes / 2**20:.1f}",
            "" if c.compile_seconds is None else f"{c.compile_seconds:.1f}",
            "" if c.error is None else f"{c.error:.1e}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def draw(results: list[tuple[str, list[Contestant]]], path: Path) -> None:
    rows = -(-len(results) // 2)
    figure = matplotlib.figure.Figure(figsize=(9, 1.7 * rows + 0.3), layout="constrained")
    figure.suptitle(
        f"Loss and gradient in milliseconds ({jax.devices()[0].device_kind}, jax {jax.__version__})"
    )
    for index, (title, contestants) in enumerate(results):
        axes = figure.add_subplot(rows, 2, index + 1)
        names, times = [c.name for c in contestants], [c.seconds * 1e3 for c in contestants]
        bars = axes.barh(
            names, times, color=["C0" if name == "xentjax" else "0.75" for name in names]
        )
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set(xticks=[], xlim=(0, 1.15 * max(times)))
        axes.set_title(title, fontsize=10, loc="left")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, action="append", help="default: all")
    parser.add_argument("--turns", type=int, default=11, help="timings of each contestant")
    parser.add_argument("--chart", type=Path, default=Path("benchmarks/results/speed.png"))
    arguments = parser.parse_args()

    print(f"jax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}\n")
    print(
        "| Input | Contestant | ms | Speed | Temporary MiB | Compile s | Error |\n"
        + "|---" * 7
        + "|"
    )
    results = []
    for name in arguments.suite or SUITES:
        for title, contestants in SUITES[name]():
            print_rows(title, race(contestants, arguments.turns))
            results.append((title, contestants))
            for contestant in contestants:
                del contestant.run  # and with it, its inputs
    draw(results, arguments.chart)
    print(f"\nChart: {arguments.chart}")


if __name__ == "__main__":
    main()
