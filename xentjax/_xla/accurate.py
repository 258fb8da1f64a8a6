"""Elementary functions in their most accurate form.

A TPU's default forms trade accuracy for speed: its `log1p` may be off by thousands of ulps. A
platform with only one form ignores the request.
"""

from functools import partial

from jax import lax

_HIGHEST = lax.AccuracyMode.HIGHEST

exp = partial(lax.exp, accuracy=_HIGHEST)
expm1 = partial(lax.expm1, accuracy=_HIGHEST)
log = partial(lax.log, accuracy=_HIGHEST)
log1p = partial(lax.log1p, accuracy=_HIGHEST)
tanh = partial(lax.tanh, accuracy=_HIGHEST)
