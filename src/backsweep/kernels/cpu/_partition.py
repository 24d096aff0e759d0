"""How a sweep is shared between threads."""

import numpy as np
from numpy.typing import NDArray

from backsweep.kernels._interface import Schedule

# In bytes of weights multiplied, the least work that repays waking a thread.
_TASK_WORK = 1 << 20

# Weights beyond this size no longer stay in a core's own cache, and fetching them takes longer
# than multiplying a few rows by them.
_CACHED_WEIGHTS = 3 << 19
_FEW_ROWS = 12

# Below this size, a product is too short to share out at each step.
_SMALL_WEIGHTS = 1 << 19


def waits_for_weights(rows: int, weight_bytes: int, threads: int) -> bool:
    """Whether sharing out the rows would leave each thread bound by memory, not by arithmetic."""
    if weight_bytes > _CACHED_WEIGHTS:
        return rows < threads * _FEW_ROWS
    return weight_bytes > _SMALL_WEIGHTS and rows <= max(1, threads // 2)


def partition(rows: int, steps: int, weight_bytes: int, threads: int) -> tuple[list[int], bool]:
    """Return the bounds of each task's rows, and whether to split matrix products instead."""
    if threads > 1 and waits_for_weights(rows, weight_bytes, threads):
        return [0, rows], True
    if rows * steps <= _FEW_ROWS:  # A thread had better multiply by the panels that it packed.
        return [0, rows], threads > 1 and weight_bytes > _SMALL_WEIGHTS
    tasks = min(threads, rows, 1 + rows * steps * weight_bytes // _TASK_WORK)
    return [task * rows // tasks for task in range(tasks + 1)], False


def balanced(schedule: Schedule, groups: int, batch: int, steps: int, tasks: int) -> list[int]:
    """Return bounds that give the tasks equal numbers of tokens, or nothing if any bounds do."""
    if (lengths := _lengths(schedule, batch, steps)) is None:
        return []
    work = np.broadcast_to(lengths + 1, (groups, batch)).cumsum()
    return [*np.searchsorted(work, np.arange(tasks + 1) * work[-1] // tasks, "right").tolist()]


def _lengths(schedule: Schedule, batch: int, steps: int) -> NDArray[np.int64] | None:
    """Return the live tokens of each row, [G, B] or [B], unless they are all the same."""
    if schedule.batch_sizes is not None:
        return np.searchsorted(-schedule.batch_sizes.numpy(), -np.arange(batch))
    if schedule.live is not None:
        return np.asarray(schedule.live.numpy().reshape(-1, steps, batch).sum(1, dtype=np.int64))
    return None
