"""Every use of a private PyTorch API. Each has a test that fails if its behaviour changes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.backends.cudnn.rnn import get_cudnn_mode
from torch.nn.modules import module as modules
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode


def forward_ad_enabled() -> contextlib.AbstractContextManager[None]:
    """Turn forward AD back on inside `Function.jvp`, which PyTorch runs with it off."""
    return forward_ad._set_fwd_grad_enabled(True)


def in_dual_level() -> bool:
    """Whether tensors may carry tangents. A hint only: compiled graphs do not report it."""
    return forward_ad._current_level >= 0


class _DualLevel:
    lock, users = threading.Lock(), 0


@contextlib.contextmanager
def shared_dual_level() -> Iterator[None]:
    """Open forward mode's one level, which threads share, without `in_dual_level` saying so."""
    if in_dual_level():
        yield
        return
    with _DualLevel.lock:
        if not _DualLevel.users:
            torch._C._enter_dual_level()
        _DualLevel.users += 1
    try:
        yield
    finally:
        with _DualLevel.lock:
            _DualLevel.users -= 1
            if not _DualLevel.users:
                torch._C._exit_dual_level(level=0)


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    """As in `forward_ad`, but for `shared_dual_level`, and without its slow imports."""
    return torch._make_dual(primal, tangent, 0)


def unpack_dual(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    return torch._unpack_dual(tensor, 0)


def in_custom_forward() -> bool:
    """Whether the `forward` of an `autograd.Function` is running. Inference mode hides that."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def func_transforms() -> list[str]:
    """Return the kinds of the running `torch.func` transforms, such as "Grad", "Jvp" and "Vmap"."""
    return [each.key().name for each in torch._C._functorch.get_interpreter_stack() or []]


def is_transformed(tensor: Tensor) -> bool:
    """Whether `tensor` is the wrapper of a `torch.func` transform."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def transform_level(tensor: Tensor) -> int:
    """Return the depth, from 1, of the transform that wraps `tensor`; -1 if none does."""
    return torch._C._functorch.maybe_get_level(tensor)


def untransformed(tensor: Tensor) -> Tensor:
    """Return the tensor that holds the data, with any axes that `vmap` hides."""
    while is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def in_func_transform() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def outside_func_transforms() -> contextlib.AbstractContextManager[object]:
    """Suspend the running `torch.func` transforms."""
    return (
        temporarily_clear_interpreter_stack() if in_func_transform() else contextlib.nullcontext()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is neither a subclass nor the wrapper of a transform."""
    return type(tensor) in (Tensor, nn.Parameter) and not (
        is_transformed(tensor) or is_legacy_batched(tensor)
    )


def is_intercepted() -> bool:
    """Whether a compiler, a tracer or a transform sees the operations that run."""
    return bool(
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def runs_plainly() -> bool:
    """Whether operations simply run: nothing intercepts them, and no checkpoint is watching."""
    return not (is_intercepted() or has_saved_tensor_hooks())


def is_autocasting() -> bool:
    return torch._C._is_any_autocast_enabled()


def is_checkpointing() -> bool:
    """Whether this is a run that a checkpoint will repeat, or the repeat itself."""
    if torch.compiler.is_compiling():
        return False
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return in_backward() if hooks is None else hooks[0].__module__ == "torch.utils.checkpoint"


def in_backward() -> bool:
    """Whether this thread is running part of a backward pass."""
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph` set."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def has_saved_tensor_hooks() -> bool:
    """Whether saved tensors go through hooks, as they do inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def own_saved_tensors() -> contextlib.AbstractContextManager[object]:
    """Hide our passing graphs from a checkpoint or an offloader around the call."""
    if not has_saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Check `condition` without reading it on the host. On a GPU, a failure ends the context."""
    torch._assert_async(condition, message)


def flatten_for_cudnn(
    weights: list[Tensor], mode: str, layers: int, directions: int
) -> list[Tensor]:
    """Return differentiable copies of a stack's weights, in one buffer laid out for cuDNN."""
    # Flattening moves the tensors that it is given, so it gets aliases that autograd does not
    # know as views. An alias of an inference tensor could not be moved.
    sources = (w.clone() if w.is_inference() else w for w in weights)
    aliases = [torch.ops.aten._unsafe_view.default(w.contiguous(), w.shape) for w in sources]
    count = len(weights) // (layers * directions)
    (width, inputs), outputs = weights[0].shape, weights[1].shape[1]
    sizes = (width // 4, outputs) if count % 2 else (outputs, 0)  # hidden and projection
    with torch.no_grad():
        torch._cudnn_rnn_flatten_weight(
            aliases, count, inputs, get_cudnn_mode(mode), *sizes, layers, False, directions == 2
        )
    return aliases


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in torch 2.11 is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_exported() -> bool:
    """Whether this call is being recorded as a program, by an exporter or `torch.jit.trace`."""
    return is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_exporting_to_onnx() -> bool:
    """Whether the default ONNX exporter is running. Strict export hides the public flag."""
    from torch.onnx._internal.exporter import _flags

    return _flags._is_onnx_exporting


def scan(step: Callable[[Any, Any], Any], state: Any, steps: Any) -> tuple[Any, Any]:
    """Run `step(state, slice) -> (state, output)` along axis 0, as one node of an exported graph.

    No result of `step` may alias another, or an argument.
    """
    return torch._higher_order_ops.scan(step, state, steps)


def apply_untransformed(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """Do what `function.apply` does outside `torch.func`, less its slow search for defaults."""
    arguments = unwrap_dead_wrappers(arguments)
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]


def will_execute(node: Node) -> bool:
    """Whether the running backward pass has any use for a gradient sent to `node`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # raised for a leaf that autograd.grad asks about
        return True


def will_accumulate(leaf: Tensor) -> bool:
    """Whether the running backward pass adds to `leaf.grad`, as `autograd.grad` does not."""
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(leaf).node)
    except RuntimeError:  # raised for a leaf that autograd.grad asks about
        return False


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, after DDP has written `.grad`."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


class Output(Protocol):
    """A result of the operation that made a node."""

    shape: list[int]
    dtype: torch.dtype
    device: torch.device
    is_nested_tensor: bool


def outputs_of(node: Node) -> Sequence[Output]:
    return node._input_metadata


def saved(node: Node, name: str) -> Any:
    """Return the argument or result `name`, which a built-in node keeps for its backward."""
    value = getattr(node, f"_saved_{name}")
    return value.detach() if isinstance(value, Tensor) else value


def function_of(node: Node | None) -> type | None:
    """Return the `autograd.Function` that made `node`, if one did."""
    return getattr(node, "_forward_cls", None)


def starts_static_graph(node: Node) -> bool:
    """Whether running `node` would be the pass that a DDP with `static_graph` learns from."""
    model = node.ddp_weakref() if type(node).__name__ == "_DDPSinkBackward" else None  # type: ignore[attr-defined]
    return bool(
        model is not None
        and model.static_graph
        and not model._static_graph_delay_allreduce_enqueued
    )


def free_saved(node: Node, message: str) -> None:
    """Drop the tensors that `node` keeps. Reading them afterwards raises `message`."""

    def refuse(_: None) -> NoReturn:
        raise RuntimeError(message)

    for name in _saved_slots(type(node)):
        slots = getattr(node, name)
        for slot in slots if isinstance(slots, tuple) else [slots]:
            with contextlib.suppress(RuntimeError):  # It is empty, or has hooks already.
                slot.register_hooks(lambda _: None, refuse)


@functools.lru_cache(1024)
def _saved_slots(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def serial_number(node: Node | None = None) -> int:
    """Return the number of `node`, or of the next node that this thread will make."""
    return torch._C._autograd._get_sequence_nr() if node is None else node._sequence_nr()


def version(tensor: Tensor) -> int:
    """Return how often `tensor` has been changed in place."""
    return tensor._version


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_legacy_batched(tensor: Tensor) -> bool:
    """Whether `tensor` belongs to the vmap behind `is_grads_batched` and `vectorize=True`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def expose_legacy_axis(tensor: Tensor, level: int) -> Tensor:
    """Make the axis that `level` maps over the first one; it is empty if there is none."""
    return torch._remove_batch_dim(tensor, level, 0, 0)


def hide_legacy_axis(tensor: Tensor, level: int) -> Tensor:
    """Undo `expose_legacy_axis`."""
    return torch._add_batch_dim(tensor, 0, level)


def tree_map(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Map over the leaves of tuples, lists and dicts. None is a leaf."""
    return _pytree.tree_map(function, first, *others)


def tree_leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


class DispatchMode(TorchDispatchMode):
    """Sees every ATen operation, below autograd, without importing the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def make_wrapper(cls: type[Tensor], like: Tensor, dtype: torch.dtype) -> Any:
    """Return a `cls` with no data of its own, laid out as `like` is."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=like.device
    )


def is_operator(function: Any) -> bool:
    """Whether `function` is one of the dispatcher's, such as `torch.ops.aten.gt.Scalar`."""
    return isinstance(function, torch._ops.OpOverload)


def is_mutating(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def argument_names(operation: Any) -> list[str]:
    return [argument.name for argument in operation._schema.arguments]


def decomposition_of(operation: Any) -> Callable[..., Any] | None:
    """Return `operation` in terms of others, if torch knows how."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operation)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs any hook."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    """Return the parameters by name, ten times faster than attributes give them."""
    return module._parameters


def own_modules(module: nn.Module) -> Mapping[str, Any]:
    return module._modules


def before_compiling(model: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` was given, if `model` is what it returned."""
    return dict(model.named_children()).get("_orig_mod", model)


def uncompiled_name(name: str) -> str:
    """Return the name that a parameter had before any of its modules was compiled."""
    return name.replace("_orig_mod.", "")
