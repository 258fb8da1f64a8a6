"""Which schedule runs where."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from jax import lax

from xentjax._softmax.schedules import cpu, cpu_few, cpu_stored, gpu, gpu_few, tpu
from xentjax._softmax.schedules.flat import flattened
from xentjax._softmax.schedules.reference import Schedule

Job: TypeAlias = Literal["summarize", "prepare", "total", "sweep"]


class Row(NamedTuple):
    platform: str  # as `lax.platform_dependent` names it
    most_classes: float
    schedule: Schedule


# A platform takes its first row that fits, and failing that, the first "default" one that does.
TABLE = (
    Row("cpu", 8, flattened(cpu_few.SCHEDULE)),
    Row("cpu", 12, flattened(cpu_few.SCHEDULE._replace(total=cpu.total))),
    Row("cpu", math.inf, flattened(cpu.SCHEDULE)._replace(share=cpu_stored.summarize)),
    Row("tpu", 8, Schedule(gpu_few.summarize)),
    Row("tpu", math.inf, tpu.SCHEDULE),
    Row("default", 8, gpu_few.SCHEDULE),
    Row("default", math.inf, gpu.SCHEDULE),
)


def fitting(classes: int) -> dict[str, Row]:
    """The row of each platform that has one for that many classes."""
    return {row.platform: row for row in reversed(TABLE) if classes <= row.most_classes}


def run(
    classes: int,
    job: Job,
    call: Callable[[Any, Any], Any],
    operands: Any,
) -> Any:
    """`call(schedule.job, operands)`, for the platform that the program is lowered for."""
    jobs = {platform: getattr(row.schedule, job) for platform, row in fitting(classes).items()}
    default = jobs.pop("default")
    special = {name: partial(call, own) for name, own in jobs.items() if own is not default}
    if not special:
        return call(default, operands)
    return lax.platform_dependent(operands, default=partial(call, default), **special)
