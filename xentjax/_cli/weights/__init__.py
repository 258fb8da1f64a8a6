"""Finding saved weights, and reading them one array at a time. Nothing unpickles, or writes."""

from xentjax._cli.weights.entries import Skipped, Unreadable
from xentjax._cli.weights.formats import read_arrays
from xentjax._cli.weights.search import find_weights

__all__ = ["Skipped", "Unreadable", "find_weights", "read_arrays"]
