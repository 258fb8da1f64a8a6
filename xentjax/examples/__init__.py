"""Complete programs built on the public API."""
