"""The transforms of `torch.func`, and the older vmap behind `is_grads_batched`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from backsweep._torch._checks import has, probe, require
from backsweep._torch._forward_mode import in_dual_level, unpack_dual

TRANSFORMS_ACTIVE = "torch._C._are_functorch_transforms_active"
_IS_WRAPPED = "torch._C._functorch.is_functorch_wrapped_tensor"
_IS_LEGACY_BATCHED = "torch._C._functorch.is_legacy_batchedtensor"

Resume: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]


def func_transforms() -> list[str]:
    """Return the kinds of the running `torch.func` transforms, such as "Grad", "Jvp" and "Vmap"."""
    require("torch._C._functorch.get_interpreter_stack")
    if not (stack := torch._C._functorch.get_interpreter_stack()):
        return []
    require("torch._C._functorch.CInterpreter.key")
    require("torch._C._functorch.TransformType")
    return [each.key().name for each in stack]


@probe("torch._C._functorch.TransformType")
def _kinds_keep_their_names() -> bool:
    kinds = torch._C._functorch.TransformType
    return all(getattr(kinds, name).name == name for name in ("Grad", "Jvp", "Vmap"))


def transform_witness(level: int) -> Tensor:
    """Return a tensor whose `transform_level` is `level` only until that transform ends."""
    require("torch._C._functorch._wrap_for_grad")
    with outside_func_transforms():
        empty = torch.empty(0, device="cpu")
    return torch._C._functorch._wrap_for_grad(empty, level)


def in_func_transform() -> bool:
    """Whether a `torch.func` transform is running."""
    if has(TRANSFORMS_ACTIVE):
        return torch._C._are_functorch_transforms_active()
    return bool(func_transforms())


def outside_func_transforms() -> contextlib.AbstractContextManager[object]:
    """Suspend the running `torch.func` transforms."""
    if not in_func_transform():
        return contextlib.nullcontext()
    require("torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack")
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


@contextlib.contextmanager
def suspended_transforms() -> Iterator[Resume]:
    """As `outside_func_transforms`, but yield a function whose context resumes them."""
    if not in_func_transform():
        yield contextlib.nullcontext
        return
    require("torch._functorch.pyfunctorch.temporarily_restore_interpreter_stack")
    restore = torch._functorch.pyfunctorch.temporarily_restore_interpreter_stack
    with outside_func_transforms() as stack:
        yield lambda: restore(stack)  # type: ignore[arg-type]


@contextlib.contextmanager
def outside_vmaps() -> Iterator[None]:
    """Suspend the `torch.func` transforms, and the older vmap's refusal of random draws."""
    require("torch._C._vmapmode_increment_nesting")
    require("torch._C._vmapmode_decrement_nesting")
    levels = torch._C._vmapmode_increment_nesting() - 1
    for _ in range(levels + 1):
        torch._C._vmapmode_decrement_nesting()
    try:
        with outside_func_transforms():
            yield
    finally:
        for _ in range(levels):
            torch._C._vmapmode_increment_nesting()


def is_transformed(tensor: Tensor) -> bool:
    """Whether `tensor` is the wrapper of a `torch.func` transform."""
    if has(_IS_WRAPPED):
        return torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return untransformed(tensor) is not tensor


def is_foreign(tensor: Tensor) -> bool:
    """Whether `tensor` belongs to a transform, or has a tangent."""
    return is_transformed(tensor) or (in_dual_level() and unpack_dual(tensor)[1] is not None)


def transform_level(tensor: Tensor) -> int:
    """Return the depth, from 1, of the transform that wraps `tensor`; -1 if none does."""
    require("torch._C._functorch.maybe_get_level")
    return torch._C._functorch.maybe_get_level(tensor)


def untransformed(tensor: Tensor) -> Tensor:
    """Return the tensor that holds the data, with any axes that `vmap` hides."""
    return torch.func.debug_unwrap(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is neither a subclass nor the wrapper of a transform."""
    return type(tensor) in (Tensor, nn.Parameter) and not (
        is_transformed(tensor) or is_legacy_batched(tensor)
    )


def apply_untransformed(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """Do what `function.apply` does outside `torch.func`, less its slow search for defaults."""
    if not has("torch._functorch.utils.unwrap_dead_wrappers", "torch._C._FunctionBase.apply"):
        return function.apply(*arguments)
    arguments = torch._functorch.utils.unwrap_dead_wrappers(arguments)
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]


@probe("torch._C._FunctionBase.apply")
def _base_class_builds_the_node() -> bool:
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx: object, x: Tensor) -> Tensor:
            return 2 * x

    x = torch.ones((), requires_grad=True)
    y = super(torch.autograd.Function, Double).apply(x)
    return y.item() == 2 and type(y.grad_fn) is type(Double.apply(x).grad_fn)


def is_legacy_batched(tensor: Tensor) -> bool:
    """Whether `tensor` belongs to the vmap behind `is_grads_batched` and `vectorize=True`."""
    if not has(_IS_LEGACY_BATCHED):
        with contextlib.suppress(NotImplementedError):  # A batched tensor has no storage.
            untransformed(tensor).untyped_storage()
            return False
        require(_IS_LEGACY_BATCHED)
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def without_legacy_vmap(
    function: Callable[[Sequence[Any]], Sequence[Any]],
    tensors: Sequence[Any],
    fold: Callable[..., Sequence[Any]],
) -> Sequence[Any]:
    """Return `function(tensors)`, where `is_grads_batched` or `vectorize=True` may batch them.

    That older vmap knows nothing of `Function.vmap`, and a Function that is applied to its
    wrappers loses its graph. So they are taken off, a level at a time, and put on the results.

    Args:
        function: takes and returns one sequence of tensors, any of which may be None.
        fold: the batching rule, which `Function.vmap` can share.
            `fold(function, tensors, dims, size)` calls `function` once for all `size` slices along
            `dims`, each an axis or None, and returns the results with that axis first.
    """
    if not any(t is not None and is_legacy_batched(t) for t in tensors):
        return function(tensors)
    require("torch._remove_batch_dim")
    require("torch._add_batch_dim")
    level = max(_legacy_level(t) for t in tensors if t is not None)
    # The new axis is empty for a tensor that this level does not batch.
    stacks = [() if t is None else torch._remove_batch_dim(t, level, 0, 0) for t in tensors]
    exposed = [stack if len(stack) else t for t, stack in zip(tensors, stacks, strict=True)]
    dims, size = [0 if len(stack) else None for stack in stacks], max(map(len, stacks))
    results = fold(lambda folded: without_legacy_vmap(function, folded, fold), exposed, dims, size)
    return [None if r is None else torch._add_batch_dim(r, 0, level) for r in results]


def _legacy_level(tensor: Tensor) -> int:
    """Return the innermost level that batches `tensor`, or 0. It must be the last to go back on."""
    level = 0
    while is_legacy_batched(tensor):
        level += 1
        if len(stack := torch._remove_batch_dim(tensor, level, 0, 0)):
            tensor = stack
    return level
