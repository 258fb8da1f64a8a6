"""The ways a run ends early. Each message is complete, and is shown without a traceback."""


class InputError(Exception):
    """A file, folder or setting cannot be used."""


class Diverged(Exception):
    """The model no longer gives finite numbers."""


class Interrupted(Exception):
    """A signal stopped the run, which was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
