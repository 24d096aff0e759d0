"""Each parameter's importance, from per-sample gradients: the diagonal Fisher, and MAS's."""
