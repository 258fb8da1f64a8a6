"""Dtypes, rounding, argument checks and tree helpers that every layer shares."""
