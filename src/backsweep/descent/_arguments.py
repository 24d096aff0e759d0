"""The checks of what a user passes, other than the losses."""

import numbers
from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch
from torch import Tensor, nn

from backsweep.per_sample import check_parameters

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


def check_weighting(weighting: object) -> None:
    if isinstance(weighting, type):
        name = weighting.__name__
        raise TypeError(f"weighting is the class {name}. Pass an instance: {name}().")
    if not callable(weighting):
        raise TypeError(
            f"weighting is a {type(weighting).__name__}, but must be a function from the Gramian "
            "to the weights, such as bs.descent.UPGrad()."
        )
    # Given a Gramian, it would take it for a Jacobian and return a result of the right shape.
    if any(
        k.__name__ == "Aggregator" and k.__module__.startswith("torchjd")
        for k in type(weighting).__mro__
    ):
        name = type(weighting).__name__
        raise TypeError(
            f"weighting is TorchJD's aggregator {name}, which takes a Jacobian. "
            f"Pass its {name}Weighting, which takes the Gramian."
        )


def check_shard_size(shard_size: object) -> None:
    if shard_size is not None and not (
        isinstance(shard_size, numbers.Real) and 0 <= float(shard_size) < torch.inf
    ):
        raise ValueError(
            f"shard_size must be the number of samples on this rank, but it is {shard_size!r}."
        )


def read_weights(weights: object, gramian: Tensor) -> Tensor:
    if not isinstance(weights, Tensor) or weights.is_complex():
        raise TypeError(
            f"The weighting returned a {type(weights).__name__}, but must return a real tensor."
        )
    if weights.shape != gramian.shape[:1]:
        raise ValueError(
            f"The weighting returned weights of shape {list(weights.shape)}, but there are "
            f"{len(gramian)} losses. It must return one weight for each: shape [{len(gramian)}]."
        )
    if not weights.isfinite().all():
        raise ValueError(
            "The weighting returned weights that are not finite, from a finite Gramian. "
            "Have it handle zero gradients, or use one of bs.descent's."
        )
    return weights.detach().to(gramian)
