"""Non-negative quadratic programs that share one matrix: on the host, and large ones on a GPU."""
