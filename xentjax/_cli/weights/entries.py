"""What a reader or a search gives for each thing that it meets, so that none goes unmentioned."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

import numpy as np

PICKLED = "it is pickled, and unpickling can run any code. Save the weights as safetensors or .npz"
_OTHER_WEIGHTS = {
    *(".bin", ".ckpt", ".joblib", ".pickle", ".pkl", ".pt", ".pth"),
    *(".gguf", ".onnx", ".ot", ".pb", ".tflite"),
}


class Unreadable(Exception):
    """Says why, as a clause that follows "cannot read PATH:". It fails the check.

    A reader raises it if it cannot go on, and yields it if the other arrays can still be read.
    """


class Skipped(NamedTuple):
    """Something left alone on purpose. It is listed, and does not fail the check."""

    reason: str

    @classmethod
    def file(cls, name: str) -> "Skipped":
        if PurePath(name).suffix.lower() in _OTHER_WEIGHTS:
            return cls("may hold weights, but pickled or in another format")
        return cls("not named as a weight file")


Entries: TypeAlias = Iterator[tuple[str, np.ndarray | Unreadable | Skipped]]
