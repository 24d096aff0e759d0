"""The Jacobian of any losses, and its Gramian."""

from collections.abc import Sequence

from torch import Tensor

from backsweep._dynamo import dynamo_disabled
from backsweep.descent._arguments import UNUSED, Params, read_params, trainable
from backsweep.per_sample._graph import LossGraph, differentiating
from backsweep.per_sample._losses import Losses, check_gramian_size, read_losses
from backsweep.per_sample._tape import check_chunk_size
from backsweep.per_sample.jacobian._jacobian import Jacobian
from backsweep.per_sample.jacobian._pullback import Pullback


@dynamo_disabled
def jacobian(losses: Losses, params: Params, chunk_size: int | None = None) -> list[Tensor]:
    """Return the gradient of each of m losses, from batched backward passes.

    `.grad` and the graph are left as they are. With a loss for each sample, `bs.record` is faster.

    Example:
        >>> p = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> bs.descent.jacobian([p.sum(), p.prod()], [p])[0].tolist()
        [[1.0, 1.0], [2.0, 1.0]]

    Args:
        losses: a tensor [m], or a list of scalars.
        params: the tensors to differentiate. Frozen and unused ones get zeros.
        chunk_size: the most losses in one batched backward pass. By default it is chosen from the
            size of the activations.

    Returns:
        For each of `params`, a tensor [m, *shape].
    """
    values, tensors = read_losses(losses), read_params(params)
    with differentiating(values.device):
        parameters = trainable(tensors)
        dense = _pulled_back(values, parameters, chunk_size).dense()
        rows = dict(zip(map(id, parameters), dense, strict=True))
        return [
            rows[id(t)] if id(t) in rows else t.new_zeros(len(values), *t.shape) for t in tensors
        ]


@dynamo_disabled
def gramian(losses: Losses, params: Params, chunk_size: int | None = None) -> Tensor:
    """Return `J @ J.T`, [m, m], in at least float32: the inner products of the losses' gradients.

    Example:
        >>> p = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> bs.descent.gramian([p.sum(), p.prod()], [p]).tolist()
        [[2.0, 3.0], [3.0, 5.0]]

    Args:
        losses: a tensor [m], or a list of scalars.
        params: the tensors to differentiate. Their `.grad`, and the graph, are left as they are.
        chunk_size: as for `jacobian`.
    """
    values, parameters = read_losses(losses), trainable(read_params(params))
    check_gramian_size(len(values))
    with differentiating(values.device):
        whole = _pulled_back(values, parameters, chunk_size)
        whole.materialize()
        return whole.gramian().to(whole.dtype)


def _pulled_back(losses: Tensor, parameters: Sequence[Tensor], chunk_size: int | None) -> Jacobian:
    check_chunk_size(chunk_size)
    graph, result = LossGraph(losses, parameters), Jacobian(len(losses), parameters, losses.device)
    if not graph.used:
        raise ValueError(UNUSED)
    result.pullbacks.append(Pullback.from_losses(graph, graph.used, chunk_size))
    return result
