"""What autograd's nodes hold, read without relying on their names."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from backsweep._torch import function_of


@contextlib.contextmanager
def building_graphs() -> Iterator[None]:
    """Let small probes build a graph, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        yield


@functools.cache
def accumulator_type() -> type:
    """Return the class of the nodes that fill `.grad`."""
    with building_graphs():
        node = torch.zeros(1, requires_grad=True).clone().grad_fn
    assert node is not None
    return type(node.next_functions[0][0])


def saved_constants(node: Node) -> list[Tensor] | None:
    """Return the saved arguments of `node` that need no gradient; None if torch hides them."""
    return _saved_constants(node) if _shows_constants() else None


def _saved_constants(node: Node) -> list[Tensor]:
    values = [*getattr(node, "saved_tensors", ())]
    for name in _saved_arguments(type(node)):
        value = getattr(node, name)
        values += value if isinstance(value, tuple) else [value]
    return [v for v in values if isinstance(v, Tensor) and v.numel() and not v.requires_grad]


@functools.lru_cache(1024)
def _saved_arguments(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_") and "result" not in name]


@functools.cache
def _shows_constants() -> bool:
    with building_graphs(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        node = torch.zeros(1, requires_grad=True)[torch.zeros(1, dtype=torch.long)].grad_fn
    return node is not None and len(_saved_constants(node)) == 1


def has_node_hooks(node: Node) -> bool:
    """Whether `node` may have hooks of its own. Those of its tensor are not among them."""
    for register in node.register_prehook, node.register_hook:
        with register(lambda *_: None) as handle:  # All the hooks of a kind share one dict.
            hooks = getattr(handle, "hooks_dict_ref", lambda: None)()
            if hooks is None or len(hooks) != 1:
                return True
    return False


def uses_batch_statistics(node: Node) -> bool:
    """Whether `node` may be one of torch's batch norms, in train mode."""
    name = type(node).__name__
    if "BatchNorm" not in name or "NoTraining" in name or "NoUpdate" in name:
        return False
    return not isinstance(node, BackwardCFunction) and getattr(node, "_saved_training", True)


def views_parameter(tensor: Tensor) -> bool:
    """Whether `tensor` is known to be a parameter, or a view of one."""
    return any(isinstance(t, nn.Parameter) for t in (tensor, getattr(tensor, "_base", None)))


def is_sync_batch_norm(node: Node) -> bool:
    """Whether `node` is from the `autograd.Function` behind `nn.SyncBatchNorm`, or a copy."""
    function = function_of(node)
    is_torchs = function is not None and function in vars(nn.modules.batchnorm).values()
    return is_torchs or type(node).__name__.startswith("SyncBatchNorm")


def innermost_mode() -> object:
    """Return the `TorchFunctionMode` that sees a call first; None if torch does not tell."""
    return torch.overrides._get_current_function_mode() if _shows_modes() else None


def without_innermost_mode() -> contextlib.AbstractContextManager[object]:
    """Suspend the mode that `innermost_mode` has returned."""
    return torch.overrides._pop_mode_temporarily()


@functools.cache
def _shows_modes() -> bool:
    try:
        with torch.overrides.BaseTorchFunctionMode() as mode:
            before = torch.overrides._get_current_function_mode()
            with without_innermost_mode():
                return before is mode is not torch.overrides._get_current_function_mode()
    except (AttributeError, TypeError):
        return False


def hook_count() -> int | None:
    """Return a number that changes whenever any hook is registered; None if torch has none."""
    return RemovableHandle.next_id if _counts_hooks() else None


@functools.cache
def _counts_hooks() -> bool:
    with building_graphs():
        tensor = torch.zeros(1, requires_grad=True).clone()
    assert tensor.grad_fn is not None
    counts = {getattr(RemovableHandle, "next_id", None)}
    for register in tensor.register_hook, tensor.grad_fn.register_hook:
        register(lambda *_: None)
        counts.add(getattr(RemovableHandle, "next_id", None))
    return len(counts) == 3
