"""The `params` that a user passes, and their checks."""

from collections.abc import Iterable
from typing import TypeAlias

from torch import Tensor, nn

from backsweep.per_sample._tape import check_parameters

Params: TypeAlias = Tensor | Iterable[Tensor]

UNUSED = "The losses use none of params. Pass the parameters of the model that computed them."


def read_params(params: Params) -> list[Tensor]:
    """Return `params` as a list, with any that are frozen or repeated."""
    if isinstance(params, nn.Module) or not isinstance(params, Tensor | Iterable):
        raise TypeError(f"params is a {type(params).__name__}. Pass model.parameters().")
    tensors = [params] if isinstance(params, Tensor) else list(params)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"params holds a {type(tensor).__name__}, but must hold tensors. "
                "Pass model.parameters()."
            )
    if not tensors:
        raise ValueError(
            "params is empty. If it is an iterator that an earlier call used up, "
            "pass list(model.parameters())."
        )
    if not (parameters := trainable(tensors)):
        raise ValueError("None of params requires grad. Unfreeze some with .requires_grad_().")
    check_parameters(parameters)
    return tensors


def trainable(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return those of `tensors` that require grad, each once."""
    return list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())
