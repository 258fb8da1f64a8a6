"""Policy, loss scale, guard, clipping, Adam, compensated rounding and monitoring."""
