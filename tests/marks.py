"""Keeps the usual run short: it takes one case of each kind, and `-m slow` the others."""

import pytest


def slow_but(quick, cases):
    """`cases` for `parametrize`, of which all but the `quick` ones are marked slow."""
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=marks)
        for case in cases
        for marks in [() if case in quick else pytest.mark.slow]
    ]
