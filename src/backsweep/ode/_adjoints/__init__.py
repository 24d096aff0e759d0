"""The backward pass: the discrete, interpolating and backsolve adjoints, and backprop."""
