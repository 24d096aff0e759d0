"""How many threads a kernel may use."""

import os

import torch

_IMPORTING_PROCESS = os.getpid()


def thread_count() -> int:
    # After a fork, GNU OpenMP waits for ever on threads that were not copied.
    return torch.get_num_threads() if os.getpid() == _IMPORTING_PROCESS else 1
