"""The Jacobian of any losses, and its Gramian."""

from collections.abc import Sequence

from torch import Tensor

from backsweep._dynamo import dynamo_disabled
from backsweep.descent._arguments import UNUSED, Params, read_params, trainable
from backsweep.per_sample._graph import Graph, differentiating
from backsweep.per_sample._losses import Losses, check_gramian_size, read_losses
from backsweep.per_sample._tape import check_chunk_size
from backsweep.per_sample.jacobian._jacobian import Jacobian
from backsweep.per_sample.jacobian._pullback import Pullback


@dynamo_disabled
def jacobian(losses: Losses, params: Params, chunk_size: int | None = None) -> list[Tensor]:
    """Return the gradient of each of m losses: for each of `params`, a tensor [m, *shape].

    Frozen and unused parameters get zeros. `.grad` and the graph are left as they are.

    Args:
        losses: a tensor [m], or a list of scalars.
        chunk_size: the most losses in one batched backward pass. By default it is chosen from the
            size of the activations.
    """
    values, tensors = read_losses(losses), read_params(params)
    with differentiating(values.device):
        parameters = trainable(tensors)
        rows = dict(
            zip(map(id, parameters), _whole(values, parameters, chunk_size).dense(), strict=True)
        )
        return [
            rows[id(t)] if id(t) in rows else t.new_zeros(len(values), *t.shape) for t in tensors
        ]


@dynamo_disabled
def gramian(losses: Losses, params: Params, chunk_size: int | None = None) -> Tensor:
    """Return `J @ J.T`, [m, m], in at least float32. The arguments are those of `jacobian`."""
    values, parameters = read_losses(losses), trainable(read_params(params))
    check_gramian_size(len(values))
    with differentiating(values.device):
        whole = _whole(values, parameters, chunk_size)
        whole.hold()
        return whole.gramian().to(whole.dtype)


def _whole(losses: Tensor, parameters: Sequence[Tensor], chunk_size: int | None) -> Jacobian:
    check_chunk_size(chunk_size)
    graph, result = Graph(losses, parameters), Jacobian(len(losses), parameters, losses.device)
    if not graph.used:
        raise ValueError(UNUSED)
    result.pullbacks.append(Pullback.from_losses(graph, graph.used, chunk_size))
    return result
