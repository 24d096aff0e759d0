"""A driver as CUDA graphs: one for each stretch of code between two branches.

Its Python runs once, under capture. After that a step costs the host a few replays, and the reading
of a flag for each branch.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from backsweep._warnings import SlowPathWarning
from backsweep.fusion._job import Job
from backsweep.fusion._machine import Body
from backsweep.fusion._plain import Plain


class _NotCaptured(Exception):
    pass


def launch(job: Job) -> list[Tensor]:
    try:
        return _Graphs(job).run()
    except _NotCaptured as error:  # Nothing has run yet.
        reason = str(error.__cause__).partition("\n")[0]
    warnings.warn(
        f"CUDA cannot capture {job.title}, so it is a Python loop: {reason}",
        SlowPathWarning,
        stacklevel=1,
    )
    return Plain(job).run()


class _Studio:
    """Where a device's graphs are made. They share one pool, which the last of them keeps alive."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self.lock = device, torch.cuda.Stream(device), threading.Lock()
        self.last: Any = None
        with self.recording():  # cuBLAS cannot make its workspace during a capture.
            torch.ones(2, 2, device=device).matrix_power(2)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield

    def begin(self) -> Any:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.last and self.last.pool(), capture_error_mode="thread_local")
        return graph


_studio = functools.cache(_Studio)


def _play(steps: list[Body]) -> None:
    for step in steps:
        step()


class _Graphs(Plain):
    def _run(self, driver: Body) -> None:
        self._studio, self._steps = _studio(self.device), list[Body]()
        self._spare = torch.empty((), device=self.device)
        with self._studio.lock:
            with self._studio.recording():
                try:
                    steps = self._capture(driver)
                except RuntimeError as error:
                    with contextlib.suppress(RuntimeError):
                        self._graph.capture_end()
                    raise _NotCaptured from error
            _play(steps)
            self._spare.item()  # The next user of the pool may be on another stream.

    def when(self, rows: Tensor, body: Body, otherwise: Body | None = None) -> None:
        flag = rows.any()
        with self._pause():
            branches = self._capture(otherwise) if otherwise else [], self._capture(body)
            self._steps.append(lambda: _play(branches[bool(flag)]))

    def loop(self, rows: Callable[[], Tensor], body: Body) -> None:
        flag = rows().any()

        def repeat() -> None:
            while flag:
                _play(steps)

        def body_and_test() -> None:
            body()
            flag.copy_(rows().any())

        with self._pause():
            steps = self._capture(body_and_test)
            self._steps.append(repeat)

    def _capture(self, body: Body) -> list[Body]:
        outer, self._steps = self._steps, []
        self._graph = self._studio.begin()
        body()
        self._end()
        inner, self._steps = self._steps, outer
        return inner

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        self._end()
        yield
        self._graph = self._studio.begin()

    def _end(self) -> None:
        self._spare.zero_()  # Torch warns of an empty graph.
        self._graph.capture_end()
        self._studio.last = self._graph
        self._steps.append(self._graph.replay)
