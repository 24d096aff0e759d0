"""CUDA graphs, imitated on a CPU: a capture changes nothing, and a replay runs no caller's code."""

import contextlib
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from backsweep import fusion
from backsweep.fusion import _cuda, _scan


def _tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


class Graph(TorchDispatchMode):
    forbidden = ("_local_scalar_dense", "nonzero", "lift_fresh")  # They involve the host.
    captures = 0

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.overloadpacket.__name__ in self.forbidden:
            raise RuntimeError(f"{operation} is not permitted when stream is capturing")
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            self._calls.append((operation, args, kwargs, []))
            return args[0]
        result = operation(*args, **kwargs)
        if operation is not torch.ops.aten._unsafe_view.default:
            self._calls.append((operation, args, kwargs, [t.detach() for t in _tensors(result)]))
            for each in _tensors(result):
                each.fill_(torch.nan if each.is_floating_point() else 0)
        return result

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        with torch.inference_mode():
            for operation, args, kwargs, outputs in self._calls:
                results = _tensors(operation(*args, **kwargs))
                for output, result in zip(outputs, results, strict=False):
                    output.copy_(result)


class Studio:
    lock, recording = threading.Lock(), contextlib.nullcontext

    def begin(self):
        Graph.captures += 1
        return Graph().__enter__()


def imitate(monkeypatch):
    """Send every job down the route that CUDA tensors take."""
    monkeypatch.setattr(_cuda, "_studio", lambda device: Studio())
    for module in fusion, _scan:
        monkeypatch.setattr(module, "launch", _cuda.launch)
        monkeypatch.setattr(module, "prepare", lambda job: None)
