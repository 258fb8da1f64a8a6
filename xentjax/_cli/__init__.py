"""The `xentjax` command."""
