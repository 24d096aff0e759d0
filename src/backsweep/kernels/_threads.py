"""How many threads a kernel may use."""

import os

import torch

_forks: list[None] = []  # between the process that imported this and the present one
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


def thread_count() -> int:
    # After a fork, GNU OpenMP waits for ever on threads that were not copied.
    return 1 if _forks else torch.get_num_threads()
