"""The checks of what a user passes, other than the losses."""

import numbers
from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch
from torch import Tensor, nn

from backsweep.per_sample._tape import check_parameters

Params: TypeAlias = Tensor | Iterable[Tensor]
WeightingFunction: TypeAlias = Callable[[Tensor], Tensor]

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
    if not trainable(tensors):
        raise ValueError("None of params requires grad. Unfreeze some with .requires_grad_().")
    check_parameters(trainable(tensors))
    return tensors


def trainable(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return those of `tensors` that require grad, each once."""
    return list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())


def check_shard_size(shard_size: object) -> None:
    if shard_size is not None and not (
        isinstance(shard_size, numbers.Real) and 0 <= float(shard_size) < torch.inf
    ):
        raise ValueError(
            f"shard_size must be the number of samples on this rank, but it is {shard_size!r}."
        )
