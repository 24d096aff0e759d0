"""The running backward pass.

Only what is used inside a pass has a probe that runs one: after the first pass on a machine with a
GPU, a forked process cannot use autograd.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from backsweep._torch._checks import has, probe, require

_WILL_EXECUTE = "torch._C._will_engine_execute_node"
_KEEPS_GRAPH = "torch._C._autograd._get_current_graph_task_keep_graph"
_QUEUE_CALLBACK = "torch.autograd.Variable._execution_engine.queue_callback"


def in_backward() -> bool:
    """Whether this thread is running part of a backward pass."""
    require("torch._C._current_graph_task_id")
    return torch._C._current_graph_task_id() != -1


@probe("torch._C._current_graph_task_id")
def _has_no_task_outside_a_pass() -> bool:
    return torch._C._current_graph_task_id() == -1


def keeps_graph() -> bool:
    """Whether the running backward pass may have `retain_graph` set."""
    return not has(_KEEPS_GRAPH) or torch._C._autograd._get_current_graph_task_keep_graph()


@probe(_KEEPS_GRAPH)
def _reports_retain_graph() -> bool:
    seen, y = [], torch.ones((), requires_grad=True).clone()
    y.register_hook(lambda _: seen.append(torch._C._autograd._get_current_graph_task_keep_graph()))
    y.backward(retain_graph=True)
    y.backward()
    return seen == [True, False]


def will_execute(node: Node) -> bool:
    """Whether the running backward pass may have a use for a gradient sent to `node`."""
    return not has(_WILL_EXECUTE) or _executes(node) is not False


def will_accumulate(leaf: Tensor) -> bool:
    """Whether the running backward pass adds to `leaf.grad`, as `autograd.grad` does not."""
    require(_WILL_EXECUTE)
    return _executes(get_gradient_edge(leaf).node) is True


def _executes(node: Node) -> bool | None:
    """Return None for the node of a leaf that `autograd.grad` asks about."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return None


@probe(_WILL_EXECUTE)
def _tells_wanted_nodes() -> bool:
    a, b = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    seen, total = [], a + (inner := b.clone())
    nodes = [get_gradient_edge(each).node for each in (a, inner)]
    total.register_hook(lambda _: seen.append([_executes(node) for node in nodes]))
    torch.autograd.grad(total, a, retain_graph=True)
    torch.autograd.grad(total, inner, retain_graph=True)
    total.backward()
    return seen == [[None, False], [False, True], [True, True]]


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, after DDP has written `.grad`."""
    require(_QUEUE_CALLBACK)
    _queue_last(callback)


def _queue_last(callback: Callable[[], None]) -> None:
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


@probe(_QUEUE_CALLBACK)
def _calls_back_at_the_end() -> bool:
    seen, x = [], torch.ones((), requires_grad=True)
    (y := x.clone()).register_hook(lambda _: _queue_last(lambda: seen.append(x.grad is not None)))
    y.backward()
    return seen == [True]
