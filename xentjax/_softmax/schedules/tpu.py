"""A TPU's schedule: one reduction over all the classes.

A TPU keeps its arrays in tiles, so it would copy the logits to cut them into a GPU's blocks.
"""

from xentjax._softmax.logits import Logits
from xentjax._softmax.schedules.reference import Schedule, in_one_reduction
from xentjax._softmax.summary import Summary, of_each_class


def summarize(logits: Logits, axis: int) -> Summary:
    return in_one_reduction(of_each_class(logits), axis)


SCHEDULE = Schedule(summarize)
