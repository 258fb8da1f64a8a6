"""Cross-entropy losses, Adam and NaN diagnosis for half-precision training in JAX."""

from xentjax._losses.binary_cross_entropy import binary_cross_entropy as binary_cross_entropy
from xentjax._losses.binary_focal_loss import binary_focal_loss as binary_focal_loss
from xentjax._losses.cross_entropy import cross_entropy as cross_entropy
from xentjax._losses.dice_loss import dice_loss as dice_loss
from xentjax._losses.focal_loss import focal_loss as focal_loss
from xentjax._losses.kl_divergence import kl_divergence as kl_divergence
from xentjax._losses.linear_cross_entropy import linear_cross_entropy as linear_cross_entropy
from xentjax._losses.logits_from_probabilities import (
    logits_from_probabilities as logits_from_probabilities,
)
from xentjax._losses.soft_cross_entropy import soft_cross_entropy as soft_cross_entropy
from xentjax._losses.total_weight import total_weight as total_weight
from xentjax._programs import *  # noqa: F403
from xentjax._training import *  # noqa: F403
