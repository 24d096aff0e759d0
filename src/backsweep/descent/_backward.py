"""Jacobian descent: `backward` for several losses at once."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backsweep._dynamo import dynamo_disabled
from backsweep._process_group import ProcessGroup
from backsweep.descent._arguments import UNUSED, Params, read_params, trainable
from backsweep.descent._update._aggregation import Aggregation, read_weighting
from backsweep.descent._update._local import GradientSummary, LocalGradients
from backsweep.descent._update._shards import RankRequest, Shards, check_shard_size
from backsweep.kernels import send
from backsweep.per_sample import Tape
from backsweep.per_sample._graph import differentiating
from backsweep.per_sample._losses import Losses, read_losses
from backsweep.per_sample._tape import (
    check_chunk_size,
    check_samples_are_local,
    keeping_retained_grads,
)
from backsweep.per_sample.jacobian._real_view import real_shape


@dynamo_disabled
def backward(
    losses: Losses,
    params: Params,
    weighting: Callable[[Tensor], Tensor],
    *,
    tape: Tape | None = None,
    features: Tensor | Sequence[Tensor] | None = None,
    chunk_size: int | None = None,
    retain_graph: bool = False,
    distributed: bool = True,
    group: "torch.distributed.ProcessGroup | None" = None,
    per_sample: bool | None = None,
    shard_size: float | None = None,
) -> Tensor | None:
    """Take a step of Jacobian descent: add `w @ J` to `.grad`, where `w = weighting(J @ J.T)`.

    Row i of `J` is the gradient of loss i. Use it in place of `sum(losses).backward()` if the
    losses may conflict. If a gradient is not finite, the weights and `.grad` are NaN, so that a
    `GradScaler` skips the step. A complex number has two columns in `J`, one for each part.

    Example:
        >>> p = torch.zeros(3, requires_grad=True)
        >>> losses = torch.tensor([[-4.0, 1, 1], [6, 1, 1]]) @ p
        >>> bs.descent.backward(losses, [p], bs.descent.UPGrad()), p.grad
        (tensor([1.1111, 0.7895]), tensor([0.2924, 1.9006, 1.9006]))

    Args:
        losses: a tensor [m], or a list of scalars.
        params: the tensors to update. Frozen and unused ones keep their `.grad`.
        weighting: any function from the Gramian `J @ J.T`, [m, m], to the weights, [m]. Or any
            TorchJD `Weighting` or `Aggregator`, which gets the matrix that it expects.
        tape: from `bs.record`, if there is one loss for each sample. `J` then takes one sweep.
        features: the trunk's output, a tensor or several. What lies between it and the losses is a
            head, and gets the ordinary gradient of their sum, whether or not it is in `params`.
        chunk_size: the most losses in one batched backward pass. By default it is chosen from the
            size of the activations.
        retain_graph: keep the graph for another backward pass.
        distributed: if `torch.distributed` is initialised, take the step of the whole batch
            together with the other ranks, which must all make this call.
        group: those ranks; by default all.
        per_sample: whether the ranks have different objectives, rather than the same ones on
            different data. By default, whether there is a `tape`. The weights are then for all the
            ranks' losses, in order of rank.
        shard_size: for the same objectives, the number of samples that this rank's losses are
            means over. By default the ranks count equally.

    Returns:
        The weights, [m]; or None for a TorchJD aggregator that has none.

    Raises:
        ValueError: if the losses are not finite, use none of `params`, or are too many for the
            weighting. After any error, `.grad` and the graph are as they were.

    References:
        Quinton and Rey, "Jacobian Descent for Multi-Objective Optimization", arXiv, 2024.
    """
    ranks = ProcessGroup(distributed, group)
    per_sample = tape is not None if per_sample is None else per_sample
    with ranks:  # An error on one is raised on all.
        if not (tape is None or isinstance(tape, Tape)):
            raise TypeError(
                f"tape is a {type(tape).__name__}. Pass what `with bs.record(model) as tape` gives."
            )
        aggregation = read_weighting(weighting)
        check_chunk_size(chunk_size)
        check_shard_size(shard_size)
        shares_rows = per_sample and ranks.size > 1
        values = read_losses(losses, allow_empty=shares_rows, allow_scaled=True)
        local = LocalGradients(values, trainable(read_params(params)), features)
        if shares_rows and local.graph:
            check_samples_are_local(local.graph)
        form = [real_shape(p) for p in local.parameters], aggregation._replace(function=None)
    shards = Shards(ranks, ranks.gather(RankRequest(len(values), per_sample, shard_size, form)))
    aggregation.check_size(shards.count, local.parameters)
    with differentiating(local.jacobian.device), keeping_retained_grads(tape):
        with ranks:
            own = local.differentiate(tape, chunk_size)
        summaries = ranks.gather(own)
        shared = _on_any([summary.shared for summary in summaries])
        if not any(shared):
            raise ValueError(UNUSED)
        if any(summary.extras != own.extras for summary in summaries):
            raise ValueError(
                "The ranks' losses use different heads, which cannot be matched up. "
                "Pass model.parameters() as params, so that every head has its place."
            )
        weights, sums = _aggregate(shards, local, aggregation, summaries, shared)
        updates = local.updates(sums, _on_any([summary.reached for summary in summaries]))
        if ranks.size > 1:
            # An aggregator's update is already that of the whole batch.
            aggregated = itertools.compress(local.parameters, shared)
            whole = set(map(id, aggregated)) if aggregation.gives_update else set()
            for parameter, update in updates:
                if id(parameter) not in whole:
                    shards.reduce(update)
        local.apply(updates, retain_graph)
    if weights is None:
        return None
    narrow = weights.to(local.jacobian.dtype)  # A tiny gradient can have a huge weight.
    return send(weights if narrow.isinf().any() else narrow, local.jacobian.device)


def _aggregate(
    shards: Shards,
    local: LocalGradients,
    aggregation: Aggregation,
    summaries: Sequence[GradientSummary],
    shared: Sequence[bool],
) -> tuple[Tensor | None, Sequence[Tensor | None] | None]:
    """Return the weights, if there are any, on the CPU; and the `sums` for `local.updates`."""
    # Unused parameters keep their columns, so that an aggregator's state keeps its shape.
    has_heads = any(summary.has_heads for summary in summaries)
    columns = [used or not has_heads for used in shared]
    ranks, weights, update = shards.ranks, None, None
    if not any(summary.overflowed for summary in summaries):
        if aggregation.takes_jacobian:
            matrix = shards.jacobian(local.matrix(columns))
        else:
            matrix = shards.gramian(local.jacobian, [summary.factors for summary in summaries])
        # The result may be random, so rank 0's is used. All make the call, to advance their state.
        with ranks, torch.enable_grad():  # Some weightings learn.
            weights, update = aggregation(matrix)
        weights = ranks.gather(weights)[0]
    if update is not None:
        if ranks.size > 1:
            update = ranks.all_reduce(torch.zeros_like(update) if ranks.rank else update.clone())
        return weights, local.unflatten(update, columns)
    if weights is None:  # A gradient is not finite.
        nans = torch.full((shards.count,), torch.nan, dtype=local.jacobian.dtype, device="cpu")
        return nans if aggregation.gives_weights else None, None
    own = weights[shards.start : shards.start + len(local.losses)]
    return weights, local.jacobian.weighted(send(own, local.jacobian.device))


def _on_any(flags: Sequence[Sequence[bool]]) -> list[bool]:
    return list(map(any, zip(*flags, strict=True)))
