"""Per-example softmax statistics, with one schedule per platform and shape."""
