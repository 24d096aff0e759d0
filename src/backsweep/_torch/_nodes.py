"""The nodes of autograd's graph, and what autograd notes on tensors."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

from backsweep._torch._checks import attribute, fault, has, probe, require
from backsweep._torch._engine import in_backward


def _example() -> tuple[Tensor, Any]:
    """Return a leaf, and a built-in node that has saved it."""
    x = torch.ones(2, requires_grad=True)
    return x, x.sin().grad_fn


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        return x.clone()


class Output(Protocol):
    """A result of the operation that made a node."""

    shape: list[int]
    dtype: torch.dtype
    device: torch.device
    is_nested_tensor: bool


def outputs_of(node: Node) -> Sequence[Output]:
    require("Node._input_metadata")
    return node._input_metadata


@probe("Node._input_metadata")
def _describes_results() -> bool:
    x, node = _example()
    (output,) = node._input_metadata
    found = list(output.shape), output.dtype, output.device, output.is_nested_tensor
    return found == ([2], x.dtype, x.device, False)


def saved(node: Node, name: str) -> Any:
    """Return the argument or result `name`, which a built-in node keeps for its backward."""
    value = attribute(node, f"_saved_{name}")
    return value.detach() if isinstance(value, Tensor) else value


def free_saved(node: Node, message: str) -> None:
    """Drop the tensors that `node` keeps. Reading them afterwards raises `message`."""

    def refuse(_: None) -> NoReturn:
        raise RuntimeError(message)

    for name in _attributes(type(node), "_raw_saved_") if has("Node._raw_saved_*") else ():
        slots = getattr(node, name)
        for slot in slots if isinstance(slots, tuple) else [slots]:
            with contextlib.suppress(RuntimeError):  # It is empty, or has hooks already.
                slot.register_hooks(lambda _: None, refuse)


@functools.lru_cache(1024)
def _attributes(kind: type, prefix: str, without: str = " ") -> list[str]:
    return [name for name in dir(kind) if name.startswith(prefix) and without not in name]


@probe("Node._raw_saved_*")
def _exposes_saved_tensors() -> bool:
    packed, (_, node) = list[Tensor](), _example()
    node._raw_saved_self.register_hooks(packed.append, lambda _: packed[0])
    return len(packed) == 1


def leaf_of(node: Node | None) -> Tensor | None:
    """Return the leaf whose gradient `node` accumulates, if it does."""
    require("AccumulateGrad.variable")
    return None if isinstance(node, FunctionCtx) else getattr(node, "variable", None)


@probe("AccumulateGrad.variable")
def _names_its_leaf() -> bool:
    x, node = _example()
    return node.next_functions[0][0].variable is x


def function_of(node: Node | None) -> type | None:
    """Return the `autograd.Function` that made `node`, if one did."""
    require("BackwardCFunction")
    if not isinstance(node, FunctionCtx):
        return None
    require("Node._forward_cls")
    return attribute(node, "_forward_cls")


@probe("BackwardCFunction")
def _custom_nodes_are_contexts() -> bool:
    x, node = _example()
    return isinstance(_Copy.apply(x).grad_fn, FunctionCtx) and not isinstance(node, FunctionCtx)


@probe("Node._forward_cls")
def _names_its_function() -> bool:
    return _Copy.apply(_example()[0]).grad_fn._forward_cls is _Copy


def is_builtin(node: Node) -> bool:
    """Whether `node` is one of PyTorch's own, and not from TorchScript or a custom function."""
    require("torch._C._functions")
    return _is_registered(node)


def _is_registered(node: Node) -> bool:
    return getattr(torch._C._functions, type(node).__name__, None) is type(node)


@probe("torch._C._functions")
def _lists_builtin_nodes() -> bool:
    return _is_registered(_example()[1]) and not hasattr(torch._C._functions, "CppFunction")


def starts_static_graph(node: Node) -> bool:
    """Whether running `node` would be the pass that a DDP with `static_graph` learns from."""
    if not (isinstance(node, FunctionCtx) and dist.is_available() and dist.is_initialized()):
        return False
    require("torch.nn.parallel.distributed._DDPSink")
    if function_of(node) is not torch.nn.parallel.distributed._DDPSink:
        return False
    model = attribute(node, "ddp_weakref")()
    return bool(
        model is not None
        and model.static_graph
        and not attribute(model, "_static_graph_delay_allreduce_enqueued")
    )


def serial_number(node: Node | None = None) -> int:
    """Return the number of `node`, or of the next node that this thread will make."""
    if node is None:
        require("torch._C._autograd._get_sequence_nr")
        return torch._C._autograd._get_sequence_nr()
    require("Node._sequence_nr")
    return node._sequence_nr()


@probe("Node._sequence_nr")
def _numbers_nodes_in_order() -> bool:
    before, (_, node) = torch._C._autograd._get_sequence_nr(), _example()
    return bool(before == node._sequence_nr() < torch._C._autograd._get_sequence_nr())


def norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return each tensor's norm, in at least float32 and without a graph, in few launches."""
    with torch.no_grad():
        wide = [tensor if tensor.itemsize > 2 else tensor.float() for tensor in tensors]
        if wide and has("torch._foreach_norm"):
            return list(torch._foreach_norm(wide))
        return list(map(torch.linalg.vector_norm, wide))


def version(tensor: Tensor) -> int:
    """Return how often `tensor` has been changed in place."""
    require("Tensor._version")
    return tensor._version


def versions(tensors: Iterable[Tensor]) -> list[int]:
    require("Tensor._version")
    return [each._version for each in tensors]


@probe("Tensor._version")
def _counts_changes() -> bool:
    before = (x := torch.ones(2))._version
    x[1:].add_(1)
    return x._version > before


def has_gradient_hooks(tensor: Tensor) -> bool:
    require("Tensor._backward_hooks")
    return bool(tensor._backward_hooks)


@probe("Tensor._backward_hooks")
def _holds_hooks() -> bool:
    x = torch.ones((), requires_grad=True)
    with x.register_hook(Tensor.clone):
        was_held = bool(x._backward_hooks)
    return was_held and not x._backward_hooks


def saved_constants(node: Node) -> list[Tensor] | None:
    """Return the saved arguments of `node` that need no gradient; None if torch hides them."""
    return None if fault("Node._saved_*") else _saved_constants(node)


def _saved_constants(node: Node) -> list[Tensor]:
    values = [*getattr(node, "saved_tensors", ())]
    for name in _attributes(type(node), "_saved_", "result"):
        value = getattr(node, name)
        values += value if isinstance(value, tuple) else [value]
    return [v for v in values if isinstance(v, Tensor) and v.numel() and not v.requires_grad]


@probe("Node._saved_*")
def _shows_constants() -> bool:
    node = _example()[0][torch.zeros(1, dtype=torch.long)].grad_fn
    return node is not None and len(_saved_constants(node)) == 1


def has_edge_hooks(node: Node, number: int) -> bool:
    """Whether `node`, or the tensor that was its result `number`, may have a hook.

    A hook on a computed tensor outlives the tensor, and nothing lists it. So the edge is sent a
    sentinel gradient, in a pass that runs no node, and has a hook if that is read or replaced.
    """
    for register in node.register_prehook, node.register_hook:
        with register(lambda *_: None) as handle:  # All the hooks of a kind share one dict.
            hooks = getattr(handle, "hooks_dict_ref", lambda: None)()
            if hooks is None or len(hooks) != 1:
                return True

    class Sentinel(Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:
            uses.append(in_backward())
            return super().__torch_function__(func, *args, **kwargs)

    output, ends, uses = outputs_of(node)[number], [GradientEdge(node, number)], list[bool]()
    if not output.dtype.is_floating_point:
        return False
    zeros = torch.zeros(output.shape, dtype=output.dtype, device=output.device)
    sentinel = zeros.as_subclass(Sentinel)
    (result,) = torch.autograd.grad(ends, ends, [sentinel], retain_graph=True)
    return any(uses) or result is not sentinel


def uses_batch_statistics(node: Node) -> bool:
    """Whether `node` may be one of torch's batch norms, in train mode."""
    name = type(node).__name__
    if "BatchNorm" not in name or "NoTraining" in name or "NoUpdate" in name:
        return False
    return not isinstance(node, FunctionCtx) and getattr(node, "_saved_training", True)


def views_parameter(tensor: Tensor) -> bool:
    """Whether `tensor` is known to be a parameter, or a view of one."""
    return any(isinstance(t, nn.Parameter) for t in (tensor, getattr(tensor, "_base", None)))


def is_sync_batch_norm(node: Node) -> bool:
    """Whether `node` is from the `autograd.Function` behind `nn.SyncBatchNorm`, or a copy."""
    function = function_of(node)
    is_torchs = function is not None and function in vars(nn.modules.batchnorm).values()
    return is_torchs or type(node).__name__.startswith("SyncBatchNorm")


def hook_count() -> int | None:
    """Return a number that changes whenever any hook is registered; None if torch has none."""
    return None if fault("RemovableHandle.next_id") else RemovableHandle.next_id


@probe("RemovableHandle.next_id")
def _counts_hooks() -> bool:
    (x, node), before = _example(), RemovableHandle.next_id
    x.register_hook(print)
    between = RemovableHandle.next_id
    node.register_hook(print)
    return before < between < RemovableHandle.next_id
