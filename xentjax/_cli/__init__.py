"""The `xentjax` command."""

from xentjax._cli.command import main

__all__ = ["main"]
