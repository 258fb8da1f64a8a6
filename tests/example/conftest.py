from typing import NamedTuple

import pytest

from xentjax._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def refused(self, *phrases):
        """Whether the command gave up with one line that holds each phrase."""
        return (
            self.status == 2 and self.err.count("\n") == 1 and all(p in self.err for p in phrases)
        )


@pytest.fixture
def command(capfd):
    """Runs `xentjax ARGS...` in this process."""

    def run(*args):
        capfd.readouterr()
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capfd.readouterr())

    return run
