"""The bodies of a solve's kernels: torch code against a `KernelBuilder`."""
