"""`record` and its tape: per-sample gradients, and what is made of them."""

import contextlib
import numbers
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from backsweep import _torch_private
from backsweep._eager import uncompiled
from backsweep._recording import recording
from backsweep.kernels import without_vendor
from backsweep.per_sample._graph import Graph, differentiating, kind_of
from backsweep.per_sample._jacobian import HELD_BYTES, Jacobian
from backsweep.per_sample._losses import Losses, check_gramian_size, read_losses
from backsweep.per_sample._plan import Planner


class Tape:
    """Per-sample quantities of a forward pass that ran inside `record`, which makes the tape.

    Each method takes `losses`: a tensor [B] or a list of B scalars, one for each sample. Rows of a
    result are in that order. Parameters that do not require grad are left out, and those that the
    losses do not use get zeros. No method touches `.grad` or frees the graph.
    """

    def __init__(self, model: nn.Module, chunk_size: int | None) -> None:
        self._model, self._chunk_size = model, chunk_size
        self._recorded = range(_torch_private.serial_number(), sys.maxsize)

    def gradients(self, losses: Losses) -> dict[str, Tensor]:
        """Return each parameter's gradients by name, [B, *shape], in the parameter's dtype."""
        with self._jacobian(read_losses(losses)) as (names, jacobian):
            return dict(zip(names, jacobian.dense(), strict=True))

    def norms(self, losses: Losses) -> Tensor:
        """Return the Euclidean norm of each sample's whole gradient, [B], in at least float32."""
        with self._jacobian(read_losses(losses)) as (_, jacobian):
            return jacobian.norms().to(jacobian.dtype)

    def gramian(self, losses: Losses) -> Tensor:
        """Return the inner products of the samples' gradients, [B, B], in at least float32."""
        values = read_losses(losses)
        check_gramian_size(len(values))
        with self._jacobian(values) as (_, jacobian):
            return jacobian.gramian().to(jacobian.dtype)

    def second_moment(self, losses: Losses) -> dict[str, Tensor]:
        """Return the mean over samples of each squared gradient, in at least float32."""
        with self._jacobian(read_losses(losses)) as (names, jacobian):
            return dict(zip(names, jacobian.second_moment(), strict=True))

    def clipped_sum(self, losses: Losses, max_norm: float) -> dict[str, Tensor]:
        """Return the sum of the samples' gradients, each scaled down to a norm of `max_norm`.

        This is the sum in DP-SGD. Noise and the accounting of privacy are left to the caller.
        """
        if isinstance(max_norm, Tensor) and max_norm.numel() == 1:
            max_norm = max_norm.item()
        if not (isinstance(max_norm, numbers.Real) and max_norm > 0):
            raise ValueError(f"max_norm must be a number above zero, but it is {max_norm!r}.")
        with self._jacobian(read_losses(losses)) as (names, jacobian):
            jacobian.hold(HELD_BYTES)
            sums = jacobian.weighted((max_norm / jacobian.norms()).clamp_(max=1))
            return {
                name: torch.zeros_like(p) if total is None else torch.empty_like(p).copy_(total)
                for name, p, total in zip(names, jacobian.parameters, sums, strict=True)
            }

    @contextlib.contextmanager
    def _jacobian(self, losses: Tensor) -> Iterator[tuple[Iterable[str], Jacobian]]:
        named = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        if not named:
            raise ValueError(
                "The recorded model has no parameter that requires grad. "
                "Pass the module that holds the parameters to bs.record, or unfreeze some."
            )
        parameters = list(named.values())
        check_parameters(parameters)
        graph = Graph(losses, parameters)
        with differentiating(losses.device):
            yield named, sample_jacobian(self, graph, parameters)


@contextlib.contextmanager
def record(model: nn.Module, *, chunk_size: int | None = None) -> Iterator[Tape]:
    """Run a forward pass whose per-sample gradients are wanted.

    ```python
    with bs.record(model) as tape:
        losses = F.cross_entropy(model(x), y, reduction="none")
    norms = tape.norms(losses)
    ```

    Inside the block, backsweep's layers use their own sweeps and compiled models run eagerly. The
    model is not changed, and the tape holds no tensor.

    Args:
        chunk_size: the most samples in one batched backward pass, where no one-sweep rule applies.
            By default it is chosen from the size of the activations.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"record takes an nn.Module, but got a {type(model).__name__}.")
    check_chunk_size(chunk_size)
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_vendor())
        stack.enter_context(uncompiled())
        stack.enter_context(recording())
        tape = Tape(model, chunk_size)
        try:
            yield tape
        finally:
            tape._recorded = range(tape._recorded.start, _torch_private.serial_number())


def sample_jacobian(
    tape: Tape,
    graph: Graph,
    parameters: Sequence[Tensor],
    chunk_size: int | None = None,
    stops: Collection[type[Exception]] = (),
) -> Jacobian:
    """Return the Jacobian of the losses of `graph`, one for each sample, that `tape` recorded."""
    jacobian = Jacobian(len(graph.losses), parameters, graph.losses.device)
    planner_for(tape, graph, chunk_size, stops).fill(jacobian)
    return jacobian


def planner_for(
    tape: Tape, graph: Graph, chunk_size: int | None = None, stops: Collection[type[Exception]] = ()
) -> Planner:
    def name_of(index: int) -> str:
        parameter = graph.parameters[index]
        assert parameter is not None
        names = (name for name, p in tape._model.named_parameters() if p is parameter)
        return next(names, f"a parameter of shape {list(parameter.shape)}")

    _check_recorded(tape, graph)
    check_samples_are_local(graph)
    return Planner(graph, name_of, chunk_size or tape._chunk_size, stops)


def check_chunk_size(chunk_size: object) -> None:
    is_count = isinstance(chunk_size, numbers.Integral) and not isinstance(chunk_size, bool)
    if chunk_size is not None and not (is_count and chunk_size > 0):  # type: ignore[operator]
        raise ValueError(f"chunk_size must be an integer above zero or None, not {chunk_size!r}.")


def check_parameters(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        if parameter.is_complex():
            raise ValueError(
                f"A parameter has dtype {parameter.dtype}, but only real ones are supported. "
                "Store it as real numbers, and take torch.view_as_complex in the forward pass."
            )
        if parameter.layout != torch.strided or type(parameter.data) is not Tensor:
            raise ValueError(
                f"A parameter is a {type(parameter.data).__name__} with layout {parameter.layout}, "
                "but only ordinary dense tensors are supported. Use DDP rather than sharding."
            )


def check_samples_are_local(graph: Graph) -> None:
    if any(kind_of(node) == "SyncBatchNorm" for node in graph.edges):
        raise ValueError(
            "The losses pass through a SyncBatchNorm, whose backward pass mixes the samples of all "
            "processes. Use GroupNorm or LayerNorm, or put the batch norm in eval mode."
        )


def _check_recorded(tape: Tape, graph: Graph) -> None:
    if not graph.used:
        raise ValueError(
            "The losses use none of the parameters, so they come from outside the recording. "
            "Compute them from the model that was passed to bs.record, inside its block."
        )
    weights = set(graph.leaves)
    for node, edges in graph.edges.items():
        if any(child in weights for child, _ in edges):
            if _torch_private.serial_number(node) in tape._recorded:
                return
            if kind_of(node) == "ToCopy":  # Autocast keeps its casts from earlier calls.
                weights.add(node)
    raise ValueError(
        "The losses come from outside the recording. "
        "Run the model inside the `with bs.record(model) as tape:` block of this tape."
    )
