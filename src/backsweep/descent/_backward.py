"""Jacobian descent: `backward` for several losses at once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep._dynamo import dynamo_disabled
from backsweep._process_group import Team
from backsweep.descent._arguments import (
    UNUSED,
    Params,
    WeightingFunction,
    check_jacobian_size,
    check_shard_size,
    read_params,
    trainable,
)
from backsweep.descent._update._aggregation import Aggregation, read_weighting
from backsweep.descent._update._local import Report, Step
from backsweep.descent._update._shards import averaged, concatenated
from backsweep.descent._weighting import Weighting
from backsweep.kernels import send
from backsweep.per_sample import Tape
from backsweep.per_sample._graph import differentiating
from backsweep.per_sample._losses import Losses, check_gramian_size, read_losses
from backsweep.per_sample._tape import check_chunk_size, check_samples_are_local
from backsweep.per_sample.jacobian._blocks import Term
from backsweep.per_sample.jacobian._jacobian import gramian_of


class _Call(NamedTuple):
    """What a rank was asked to do."""

    losses: int
    shapes: list[torch.Size]
    per_sample: bool
    kind: Aggregation  # without its function
    shard_size: float | None


@dynamo_disabled
def backward(
    losses: Losses,
    params: Params,
    weighting: WeightingFunction,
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
    """Add `weights @ J` to `.grad`, where `J` is the Jacobian of `losses`, and return the weights.

    ```python
    bs.descent.backward([loss_a, loss_b], model.parameters(), bs.descent.UPGrad())
    optimiser.step()
    ```

    If it raises, `.grad` and the graph are as they were. If a gradient is not finite, the weights
    and `.grad` are NaN, so that a `GradScaler` skips the step.

    Args:
        losses: a tensor [m], or a list of scalars.
        params: the tensors to update. Frozen and unused ones keep their `.grad`.
        weighting: any function from the Gramian `J @ J.T`, [m, m], to the weights, [m]. Or any
            TorchJD `Weighting` or `Aggregator`, which gets the matrix that it expects. An
            aggregator's result is the update, and if it has no weights, None is returned.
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
    """
    team = Team(distributed, group)
    per_sample = tape is not None if per_sample is None else per_sample
    prepared: list[tuple[Step, Aggregation]] = []

    def prepare() -> _Call:
        if not (tape is None or isinstance(tape, Tape)):
            raise TypeError(
                f"tape is a {type(tape).__name__}. Pass what `with bs.record(model) as tape` gives."
            )
        aggregation = read_weighting(weighting)
        check_chunk_size(chunk_size)
        check_shard_size(shard_size)
        shares_rows = per_sample and team.size > 1
        values = read_losses(losses, allow_empty=shares_rows, allow_scaled=True)
        step = Step(values, trainable(read_params(params)), features)
        prepared.append((step, aggregation))
        if shares_rows and step.graph:
            check_samples_are_local(step.graph)
        shapes, kind = [p.shape for p in step.parameters], aggregation._replace(function=None)
        return _Call(len(values), shapes, per_sample, kind, shard_size)

    calls, ((step, aggregation),) = team.share(prepare), prepared
    count = _count_objectives(calls)
    if aggregation.takes_jacobian:
        check_jacobian_size(count, sum(parameter.numel() for parameter in step.parameters))
    else:
        check_gramian_size(count)
    if isinstance(aggregation.function, Weighting):
        aggregation.function.check_count(count)

    with differentiating(step.jacobian.device):
        reports = team.share(lambda: step.differentiate(tape, chunk_size))
        _check_reports(reports)
        weights, sums = _aggregate(team, step, aggregation, calls, reports, count)
        updates = step.updates(sums, _on_any([report.reached for report in reports]))
        if team.size > 1:
            share = _place(team, calls)[0]
            # An aggregator's update is already that of the whole batch.
            shared = itertools.compress(step.parameters, _on_any([r.shared for r in reports]))
            whole = set(map(id, shared)) if aggregation.gives_update else set()
            for parameter, update in updates:
                if id(parameter) not in whole:
                    team.add(update.mul_(share) if share else update.zero_())
        step.apply(updates, retain_graph)
    if weights is None:
        return None
    narrow = weights.to(step.jacobian.dtype)  # A tiny gradient can have a huge weight.
    return send(weights if narrow.isinf().any() else narrow, step.jacobian.device)


def _count_objectives(calls: Sequence[_Call]) -> int:
    counts = [call.losses for call in calls]
    forms = [(call.shapes, call.per_sample, call.kind) for call in calls]
    if any(form != forms[0] for form in forms):
        raise ValueError(
            "The ranks passed different params or kinds of weighting, or only some passed a tape. "
            "Make the same call on each, or pass distributed=False for a step of this rank alone."
        )
    if calls[0].per_sample:
        if not any(counts):
            raise ValueError("losses is empty on every rank. Skip this batch.")
        return sum(counts)
    if len(set(counts)) > 1:
        raise ValueError(
            f"The ranks have {counts} losses, but per task each needs the same ones. "
            "If there is a loss for each sample, pass tape= or per_sample=True."
        )
    sizes = [call.shard_size for call in calls]
    if sizes.count(None) != len(sizes) and (None in sizes or not any(sizes)):
        raise ValueError(
            f"The ranks passed shard_size {sizes}. Pass it on all or on none, and not zero on all."
        )
    return counts[0]


def _check_reports(reports: Sequence[Report]) -> None:
    if not any(any(report.shared) for report in reports):
        raise ValueError(UNUSED)
    if any(report.extras != reports[0].extras for report in reports):
        raise ValueError(
            "The ranks' losses use different heads, which cannot be matched up. "
            "Pass model.parameters() as params, so that every head has its place."
        )


def _place(team: Team, calls: Sequence[_Call]) -> tuple[float, int]:
    """Return what this rank's gradients count for, and the first of its rows."""
    if calls[0].per_sample:
        return 1, sum(call.losses for call in calls[: team.rank])
    sizes = [1 if call.shard_size is None else call.shard_size for call in calls]
    return sizes[team.rank] / sum(sizes), 0


def _aggregate(
    team: Team,
    step: Step,
    aggregation: Aggregation,
    calls: Sequence[_Call],
    reports: Sequence[Report],
    count: int,
) -> tuple[Tensor | None, Sequence[Tensor | None] | None]:
    """Return the weights, if there are any, on the CPU; and the `sums` of `Step.updates`."""
    # Unused parameters keep their columns, so that an aggregator's state keeps its shape.
    has_heads = any(report.has_heads for report in reports)
    columns = [used or not has_heads for used in _on_any([report.shared for report in reports])]
    if any(report.overflowed for report in reports):
        matrix = None
    elif aggregation.takes_jacobian:
        matrix = _jacobian(team, step, calls, columns)
    else:
        matrix = _gramian(team, step, calls, reports, count)
    weights, update = (None, None) if matrix is None else _agree(team, aggregation, matrix)
    if update is not None:
        return weights, step.unflatten(update, columns)
    if weights is None:  # A gradient is not finite.
        nans = torch.full((count,), torch.nan, dtype=step.jacobian.dtype, device="cpu")
        return nans if aggregation.gives_weights else None, None
    start = _place(team, calls)[1]
    own = weights[start : start + len(step.losses)]
    return weights, step.jacobian.weighted(send(own, step.jacobian.device))


def _jacobian(team: Team, step: Step, calls: Sequence[_Call], columns: Sequence[bool]) -> Tensor:
    """Return the Jacobian of the whole batch."""
    own = step.matrix(columns)
    if team.size == 1:
        return own
    if calls[0].per_sample:
        return team.concatenate(own, [call.losses for call in calls])
    share = _place(team, calls)[0]
    return team.add(own.mul_(share) if share else own.zero_())


def _gramian(
    team: Team, step: Step, calls: Sequence[_Call], reports: Sequence[Report], count: int
) -> Tensor:
    """Return the Gramian of the whole batch."""
    jacobian = step.jacobian
    if team.size == 1:
        return jacobian.gramian()

    def terms() -> Iterator[Term]:
        if calls[0].per_sample:
            counts, tokens = [call.losses for call in calls], [report.tokens for report in reports]
            return concatenated(team, jacobian, counts, tokens)
        used = _on_any([report.shared for report in reports])
        return averaged(team, jacobian, used, _place(team, calls)[0])

    # The mean is the same on every rank to the last bit, and so is what they decide from it.
    return gramian_of(
        count, terms, jacobian.dtype, jacobian.device, lambda g: team.add(g / team.size)
    )


def _agree(
    team: Team, aggregation: Aggregation, matrix: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Return the first rank's weights and update, in case they are random.

    Every rank makes the call, so that each one's state moves on.
    """
    updates: list[Tensor | None] = []

    def aggregate() -> Tensor | None:
        with torch.enable_grad():  # Some weightings learn.
            weights, update = aggregation(matrix)
        updates.append(update)
        return weights

    weights, (update,) = team.share(aggregate)[0], updates
    if update is not None and team.size > 1:
        update = team.add(torch.zeros_like(update) if team.rank else update.clone())
    return weights, update


def _on_any(flags: Sequence[Sequence[bool]]) -> list[bool]:
    return [any(column) for column in zip(*flags, strict=True)]
