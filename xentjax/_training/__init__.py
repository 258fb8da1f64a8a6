"""Policy, loss scale, guard, clipping, Adam and compensated rounding."""
