"""Rules that form per-sample gradients from the cotangents of one backward pass."""
