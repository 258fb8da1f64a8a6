"""The ways to walk over the classes, and the table that picks one by platform and shape."""
