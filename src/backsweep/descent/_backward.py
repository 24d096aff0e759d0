"""Jacobian descent: `backward` for several losses at once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep._eager import eagerly
from backsweep._team import Team
from backsweep.descent._arguments import (
    UNUSED,
    Params,
    WeightingFunction,
    check_shard_size,
    check_weighting,
    read_params,
    read_weights,
    trainable,
)
from backsweep.descent._shards import averaged, concatenated
from backsweep.descent._step import Report, Step
from backsweep.descent._weighting import Weighting
from backsweep.per_sample import (
    Losses,
    Tape,
    Term,
    check_chunk_size,
    check_gramian_size,
    check_samples_are_local,
    differentiating,
    gramian_of,
    read_losses,
)


class _Call(NamedTuple):
    """What a rank was asked to do."""

    losses: int
    shapes: list[torch.Size]
    per_sample: bool
    shard_size: float | None


@eagerly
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
) -> Tensor:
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
        weighting: any function from the Gramian `J @ J.T`, [m, m], to the weights, [m].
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
    steps: list[Step] = []

    def prepare() -> _Call:
        if not (tape is None or isinstance(tape, Tape)):
            raise TypeError(
                f"tape is a {type(tape).__name__}. Pass what `with bs.record(model) as tape` gives."
            )
        check_weighting(weighting)
        check_chunk_size(chunk_size)
        check_shard_size(shard_size)
        shares_rows = per_sample and team.size > 1
        values = read_losses(losses, allow_empty=shares_rows, allow_scaled=True)
        steps.append(step := Step(values, trainable(read_params(params)), features))
        if shares_rows and step.graph:
            check_samples_are_local(step.graph)
        return _Call(len(values), [p.shape for p in step.parameters], per_sample, shard_size)

    calls, (step,) = team.share(prepare), steps
    count = _count_objectives(calls)
    check_gramian_size(count)
    if isinstance(weighting, Weighting):
        weighting.check_count(count)

    with differentiating(step.jacobian.device):
        reports = team.share(lambda: step.differentiate(tape, chunk_size))
        _check_reports(reports)
        share, start = _place(team, calls)
        gramian = _gramian(team, step, calls, reports, count)
        if gramian is None or not gramian.isfinite().all():
            weights = step.parameters[0].new_full((count,), torch.nan, dtype=step.jacobian.dtype)
            own = None
        else:
            weights = _weigh(team, weighting, gramian)
            own = weights[start : start + len(step.losses)]
        updates = step.updates(own, _on_any([report.reached for report in reports]))
        if team.size > 1:
            for _, update in updates:
                team.add(update.mul_(share) if share else update.zero_())
        step.apply(updates, retain_graph)
    narrow = weights.to(step.jacobian.dtype)
    return weights if narrow.isinf().any() else narrow  # A tiny gradient can have a huge weight.


def _count_objectives(calls: Sequence[_Call]) -> int:
    counts = [call.losses for call in calls]
    if any(
        (call.shapes, call.per_sample) != (calls[0].shapes, calls[0].per_sample) for call in calls
    ):
        raise ValueError(
            "The ranks passed different params, or only some passed a tape. Make the same call on "
            "each, or pass distributed=False for a step of this rank alone."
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


def _gramian(
    team: Team, step: Step, calls: Sequence[_Call], reports: Sequence[Report], count: int
) -> Tensor | None:
    """Return the Gramian of the whole batch, or None if a rank already knows of an overflow."""
    jacobian = step.jacobian
    if any(report.overflowed for report in reports):
        return None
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


def _weigh(team: Team, weighting: WeightingFunction, gramian: Tensor) -> Tensor:
    def weigh() -> Tensor:
        with torch.enable_grad():  # Some weightings learn.
            weights = read_weights(weighting(gramian.clone()), gramian)
        return weights if team.size == 1 else weights.cpu()

    return team.share(weigh)[0].to(gramian.device)  # One rank's, in case the weighting is random.


def _on_any(flags: Sequence[Sequence[bool]]) -> list[bool]:
    return [any(column) for column in zip(*flags, strict=True)]
