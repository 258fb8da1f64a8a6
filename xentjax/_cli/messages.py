"""Text for the terminal."""

import importlib.metadata
import sys


def printable(text: str) -> str:
    """`text` on one line, with control characters escaped: it may hold names from a file."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def complain(message: str) -> None:
    print(f"xentjax: {printable(message)}", file=sys.stderr)


def installed_version() -> str | None:
    """None when xentjax runs from a checkout that was never installed."""
    try:
        return importlib.metadata.version("xentjax")
    except importlib.metadata.PackageNotFoundError:
        return None


def how_to_install_extra() -> str:
    # pip adds an extra to an installed package without looking the package up.
    if installed_version():
        return 'run python -m pip install "xentjax[examples]"'
    return 'in the checkout, run python -m pip install -e ".[examples]"'
