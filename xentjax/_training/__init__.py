"""Policy, loss scale, guard, clipping, Adam, compensated rounding and monitoring."""

from xentjax._training.adam import adam, adamw, scale_by_adam
from xentjax._training.adam_settings import default_epsilon
from xentjax._training.clipping import clip_by_global_norm
from xentjax._training.compensation import compensate_rounding
from xentjax._training.finite import all_finite
from xentjax._training.guard import keep_if_applied, raise_if_stalled, skip_counts, skip_nonfinite
from xentjax._training.histogram import histogram
from xentjax._training.loss_scale import LossScale, scaled_value_and_grad
from xentjax._training.nonfinite import find_nonfinite
from xentjax._training.policy import Policy
from xentjax._training.precision import precision_report

__all__ = [
    "LossScale",
    "Policy",
    "adam",
    "adamw",
    "all_finite",
    "clip_by_global_norm",
    "compensate_rounding",
    "default_epsilon",
    "find_nonfinite",
    "histogram",
    "keep_if_applied",
    "precision_report",
    "raise_if_stalled",
    "scale_by_adam",
    "scaled_value_and_grad",
    "skip_counts",
    "skip_nonfinite",
]
