"""`record` and its tape: per-sample gradients, and what is made of them."""

import contextlib
import functools
import numbers
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Literal, overload

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from backsweep import _torch
from backsweep._dynamo import force_eager
from backsweep._tape_context import recording
from backsweep.kernels import backend, requested_backend, without_vendor
from backsweep.per_sample._graph import LossGraph, differentiating, kind_of
from backsweep.per_sample._losses import (
    Losses,
    check_cross_gramian_size,
    check_gramian_size,
    read_losses,
)
from backsweep.per_sample._planner import CotangentOverflow, Planner
from backsweep.per_sample._readback import Readback
from backsweep.per_sample._snapshot import ParameterSnapshot
from backsweep.per_sample.coupling._observer import ForwardObserver
from backsweep.per_sample.jacobian._clipping import MaxNorm, clip, read_bounds, refuse_infinite
from backsweep.per_sample.jacobian._jacobian import Jacobian

_CROSS_USAGE = "For two tapes, call tape.gramian(losses, other_losses, other_tape=other_tape)."


class Tape:
    """Per-sample gradients of a recorded forward pass, and their reductions. `record` makes it.

    Each method takes the B losses, one for each sample. Below, `g[i]` is the gradient of
    `losses[i]` with respect to the parameters that require grad; it is zero for those that the
    losses do not use. No method touches `.grad` or frees the graph, so a tape can be read many
    times. Prefer a reduction to `gradients`: it does not hold all of `g` at once.

    A complex parameter's gradient is what `.grad` would hold. In norms, inner products and squares,
    a complex number counts as its two real parts.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> with bs.record(model) as tape:
        ...     losses = model(torch.tensor([[3.0, 4.0], [0.0, 1.0]]))[:, 0]  # so g is the input
        >>> tape.gradients(losses)["weight"].tolist()
        [[[3.0, 4.0]], [[0.0, 1.0]]]
        >>> tape.norms(losses)
        tensor([5., 1.])
        >>> tape.gramian(losses).tolist()
        [[25.0, 4.0], [4.0, 1.0]]
        >>> tape.second_moment(losses)
        {'weight': tensor([[4.5000, 8.5000]])}

    Args:
        model: as in `record`.
        chunk_size: as in `record`.

    Raises:
        ValueError: from any method, if the losses are not finite, are not a vector, or were not
            computed from the model inside the recording.
    """

    def __init__(self, model: nn.Module, chunk_size: int | None) -> None:
        self._model, self._chunk_size = model, chunk_size
        self._recorded = range(_torch.serial_number(), sys.maxsize)
        self._observer = ForwardObserver(model)
        self._snapshot = ParameterSnapshot(model)
        self._hook_count = _torch.hook_count()  # While it stays so, nothing recorded has a hook.

    def gradients(self, losses: Losses) -> dict[str, Tensor]:
        """Return `g` by parameter name, each [B, *shape] in the parameter's dtype.

        Args:
            losses: [B], or a list of B scalars.
        """
        with self._jacobian(losses) as (names, jacobian):
            return dict(zip(names, jacobian.dense(), strict=True))

    def norms(self, losses: Losses) -> Tensor:
        """Return `‖g[i]‖`, the Euclidean norm over all parameters: [B], in at least float32.

        Args:
            losses: [B], or a list of B scalars.
        """
        with self._jacobian(losses) as (_, jacobian):
            return jacobian.norms().to(jacobian.dtype)

    def gramian(
        self,
        losses: Losses,
        other_losses: Losses | None = None,
        *,
        other_tape: "Tape | None" = None,
    ) -> Tensor:
        """Return the inner products `⟨g[i], g[j]⟩`: [B, B], in at least float32.

        With `other_losses`, whose gradients are `h`, return `⟨g[i], h[j]⟩` instead: [B, N]. The
        two batches may differ in size and in length.

        Example:
            >>> model = nn.Linear(2, 1, bias=False)
            >>> with bs.record(model) as test_tape:
            ...     test_losses = model(torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]))[:, 0]
            >>> with bs.record(model) as tape:
            ...     losses = model(torch.tensor([[3.0, 4.0], [0.0, 1.0]]))[:, 0]
            >>> tape.gramian(losses, test_losses, other_tape=test_tape).tolist()
            [[3.0, 4.0, 7.0], [0.0, 1.0, 1.0]]

        Args:
            losses: [B], or a list of B scalars. Alone, B is at most 32,768.
            other_losses: [N], or a list of N scalars. B times N is at most 2³⁰.
            other_tape: the tape that recorded `other_losses`; by default, this one.

        Raises:
            ValueError: if the two tapes have different parameters, or a parameter has changed
                since either began.
        """
        if other_losses is not None:
            return self._cross_gramian(losses, other_losses, other_tape)
        if other_tape is not None:
            raise TypeError(f"other_tape was given without other_losses. {_CROSS_USAGE}")
        with self._jacobian(losses, check_count=check_gramian_size) as (_, jacobian):
            return jacobian.gramian().to(jacobian.dtype)

    def second_moment(self, losses: Losses) -> dict[str, Tensor]:
        """Return `Σᵢ g[i]² / B` by parameter name, elementwise and in at least float32.

        For negative log-likelihoods, this is the diagonal of the empirical Fisher. A complex
        parameter's is complex, as in Adam: each part is the mean square of that part of `g`.

        Args:
            losses: [B], or a list of B scalars. B is at least 1.
        """
        with self._jacobian(losses, allow_empty=False) as (names, jacobian):
            return dict(zip(names, jacobian.second_moment(), strict=True))

    @overload
    def clipped_sum(
        self, losses: Losses, max_norm: MaxNorm, *, return_norms: Literal[False] = False
    ) -> dict[str, Tensor]: ...

    @overload
    def clipped_sum(
        self, losses: Losses, max_norm: float, *, return_norms: Literal[True]
    ) -> tuple[dict[str, Tensor], Tensor]: ...

    @overload
    def clipped_sum(
        self, losses: Losses, max_norm: MaxNorm, *, return_norms: Literal[True]
    ) -> tuple[dict[str, Tensor], Tensor | dict[str, Tensor]]: ...

    def clipped_sum(
        self, losses: Losses, max_norm: MaxNorm, *, return_norms: bool = False
    ) -> dict[str, Tensor] | tuple[dict[str, Tensor], Tensor | dict[str, Tensor]]:
        """Return `Σᵢ g[i] min(1, max_norm / ‖g[i]‖)` by parameter name: the sum in DP-SGD.

        Noise and the accounting of privacy are left to the caller. An empty batch gives zeros.
        Add the noise of a complex sum to `torch.view_as_real` of it: a complex `randn` has only
        half the variance in each part.

        Example:
            >>> model = nn.Linear(2, 1, bias=False)
            >>> with bs.record(model) as tape:
            ...     losses = model(torch.tensor([[3.0, 4.0], [0.0, 0.5]]))[:, 0]
            >>> tape.clipped_sum(losses, max_norm=1.0, return_norms=True)
            ({'weight': tensor([[0.6000, 1.3000]])}, tensor([5.0000, 0.5000]))

        Args:
            losses: [B], or a list of B scalars.
            max_norm: a bound on a sample's whole gradient, or a bound for each parameter that
                requires grad: a mapping by name, or a sequence in the order of the parameters.
            return_norms: return `(sums, norms)`, with the norms before clipping: [B] for one
                bound, and `{name: [B]}` for a bound for each parameter.

        Raises:
            ValueError: if one sample's data reaches another's loss, or a gradient is not finite.

        References:
            Abadi et al., "Deep Learning with Differential Privacy", ACM CCS 2016.
        """
        bounds = read_bounds(max_norm, self._model, list(self._trainable()))
        with self._jacobian(losses, independent=True) as (names, jacobian):
            totals, norms = clip(jacobian, bounds)
            sums = dict(zip(names, totals, strict=True))
        if not return_norms:
            return sums
        return sums, dict(zip(names, norms, strict=True)) if isinstance(bounds, list) else norms[0]

    def _cross_gramian(
        self, losses: Losses, other_losses: Losses, other_tape: "Tape | None"
    ) -> Tensor:
        other, named = self if other_tape is None else other_tape, self._trainable()
        self._check_comparable(other, named)
        with contextlib.ExitStack() as stack:
            _, rows = stack.enter_context(self._jacobian(losses))
            check_count = functools.partial(check_cross_gramian_size, rows.count)
            reading = other._jacobian(other_losses, check_count=check_count, named=named)
            try:
                _, columns = stack.enter_context(reading)
            except (TypeError, ValueError, RuntimeError) as error:
                if type(error) not in (TypeError, ValueError, RuntimeError):
                    raise
                usage = f" {_CROSS_USAGE}" if other_tape is None else ""
                raise type(error)(f"In other_losses: {error}{usage}") from error
            return rows.cross_gramian(columns).to(rows.dtype)

    def _check_comparable(self, other: "Tape", named: Mapping[str, Tensor]) -> None:
        """Raise unless both tapes have recorded the parameters `named`, as they are now."""
        if not isinstance(other, Tape):
            raise TypeError(
                f"other_tape is a {type(other).__name__}. "
                "Pass what `with bs.record(model) as tape` gives."
            )
        mine, theirs = ({id(p): n for n, p in each.items()} for each in (named, other._trainable()))
        if lone := [
            name for key, name in (mine | theirs).items() if (key in mine) != (key in theirs)
        ]:
            raise ValueError(
                f"other_tape recorded another model: the two do not share the parameter {lone[0]}. "
                "Pass the same model to both calls of bs.record, and not a copy or a part of it."
            )
        for which, tape in ("this tape", self), ("other_tape", other):
            if change := tape._snapshot.first_change():
                raise ValueError(
                    f"The parameter {change} after {which} began, so the two batches' gradients "
                    "cannot be compared. Record both again after each optimiser step, "
                    "load_state_dict or other change to the parameters."
                )

    def _trainable(self) -> dict[str, Tensor]:
        named = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        if not named:
            raise ValueError(
                "The recorded model has no parameter that requires grad. "
                "Pass the module that holds the parameters to bs.record, or unfreeze some."
            )
        return dict(named)

    @contextlib.contextmanager
    def _jacobian(
        self,
        given: Losses,
        *,
        allow_empty: bool = True,
        check_count: Callable[[int], None] | None = None,
        independent: bool = False,
        named: Mapping[str, Tensor] | None = None,
    ) -> Iterator[tuple[Iterable[str], Jacobian]]:
        """Yield the parameters' names and their Jacobian.

        Args:
            independent: raise unless each loss depends on the data of its own sample alone.
            named: the trainable parameters, if they are wanted in another order.
        """
        readback = Readback()
        losses = read_losses(given, allow_empty=allow_empty, readback=readback)
        if check_count:
            check_count(len(losses))
        named = named or self._trainable()
        parameters = list(named.values())
        check_parameters(parameters)
        if not len(losses):
            yield named, Jacobian(0, parameters, parameters[0].device)
            return
        graph = LossGraph(losses, parameters)
        with differentiating(losses.device), keeping_retained_grads(self):
            raises = [CotangentOverflow] if independent else []
            planner = planner_for(self, graph, None, raises, readback)
            try:
                jacobian = planner.jacobian(parameters, independent)
            except CotangentOverflow:
                refuse_infinite("A gradient")
            if planner.unhooked:  # The only hooks since were the planner's own.
                self._hook_count = _torch.hook_count()
            del planner, graph  # and the cotangents that its rules hold
            yield named, jacobian


@contextlib.contextmanager
def record(model: nn.Module, *, chunk_size: int | None = None) -> Iterator[Tape]:
    """Record a forward pass whose per-sample gradients are wanted, and yield its `Tape`.

    No batch axis is declared: the tape measures which sample each row of an activation belongs to.
    It costs about one ordinary step where its rules apply. Elsewhere it is still exact, but warns
    with `SlowPathWarning`. Inside the block, backsweep's layers use their own sweeps and compiled
    models run eagerly. The model is not changed, and the tape holds no activation.

    Example:
        >>> rnn, x = bs.nn.LSTM(3, 8), torch.randn(10, 4, 3)  # 10 steps of 4 samples
        >>> with bs.record(rnn) as tape:
        ...     losses = rnn(x)[0].square().sum((0, 2))
        >>> tape.gradients(losses)["weight_hh_l0"].shape
        torch.Size([4, 32, 8])

    Args:
        model: the module that holds the parameters, and any constants that samples share.
        chunk_size: the most samples in one batched backward pass, where no one-sweep rule applies.
            By default it is chosen from the size of the activations.

    References:
        Goodfellow, "Efficient Per-Example Gradient Computations", arXiv:1510.01799, 2015.
    """
    with record_unobserved(model, chunk_size) as tape, tape._observer:
        yield tape


@contextlib.contextmanager
def record_unobserved(model: nn.Module, chunk_size: int | None = None) -> Iterator[Tape]:
    """`record` for a tape that will not clip, which saves observing each call of torch."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"record takes an nn.Module, but got a {type(model).__name__}.")
    check_chunk_size(chunk_size)
    with _readable_graphs():
        tape = Tape(model, chunk_size)
        try:
            yield tape
        finally:
            tape._recorded = range(tape._recorded.start, _torch.serial_number())


@contextlib.contextmanager
def _readable_graphs() -> Iterator[None]:
    """The state in which a forward pass builds a graph that a tape can read."""
    with without_vendor(), force_eager(), recording(_in_present_state):
        yield


def _in_present_state(function: Callable[..., None]) -> Callable[..., None]:
    name = requested_backend()

    def run(*args: object) -> None:
        with backend(name), _readable_graphs():
            function(*args)

    return run


def independent_gradients(tape: Tape, losses: Losses) -> dict[str, Tensor]:
    """`tape.gradients` for a caller that will clip them: it raises where `clipped_sum` would."""
    with tape._jacobian(losses, independent=True) as (names, jacobian):
        return dict(zip(names, jacobian.dense(), strict=True))


def keeping_retained_grads(tape: Tape | None) -> contextlib.AbstractContextManager[None]:
    """The passes that find owners scale the losses, and must not reach an activation's `.grad`."""
    return tape._observer.keeping_retained_grads() if tape else contextlib.nullcontext()


def planner_for(
    tape: Tape,
    graph: LossGraph,
    chunk_size: int | None = None,
    raises: Collection[type[Exception]] = (),
    readback: Readback | None = None,
) -> Planner:
    """Return what forms the Jacobian of `graph`, whose losses `tape` has recorded."""
    _check_recorded(tape, graph)
    check_samples_are_local(graph)
    is_unhooked = tape._hook_count is not None and tape._hook_count == _torch.hook_count()
    unhooked = tape._recorded if is_unhooked else range(0)
    chunk_size, readback = chunk_size or tape._chunk_size, readback or Readback()
    return Planner(graph, tape._observer, chunk_size, raises, unhooked, readback)


def check_chunk_size(chunk_size: object) -> None:
    is_count = isinstance(chunk_size, numbers.Integral) and not isinstance(chunk_size, bool)
    if chunk_size is not None and not (is_count and chunk_size > 0):  # type: ignore[operator]
        raise ValueError(f"chunk_size must be an integer above zero or None, not {chunk_size!r}.")


def check_parameters(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        if parameter.layout != torch.strided or type(parameter.data) is not Tensor:
            raise ValueError(
                f"A parameter is a {type(parameter.data).__name__} with layout {parameter.layout}, "
                "but only ordinary dense tensors are supported. Use DDP rather than sharding."
            )


def check_samples_are_local(graph: LossGraph) -> None:
    if any(_torch.is_sync_batch_norm(n) for n in graph.edges if isinstance(n, BackwardCFunction)):
        raise ValueError(
            "The losses pass through a SyncBatchNorm, whose backward pass mixes the samples of all "
            "processes. Use GroupNorm or LayerNorm, or put the batch norm in eval mode."
        )


def _check_recorded(tape: Tape, graph: LossGraph) -> None:
    if not graph.used:
        raise ValueError(
            "The losses use none of the parameters, so they come from outside the recording. "
            "Compute them from the model that was passed to bs.record, inside its block."
        )
    weights = set(graph.leaves)
    for node, edges in graph.edges.items():
        if any(child in weights for child, _ in edges):
            if _torch.serial_number(node) in tape._recorded:
                return
            if kind_of(node) == "ToCopy":  # Autocast keeps its casts from earlier calls.
                weights.add(node)
    raise ValueError(
        "The losses come from outside the recording. "
        "Run the model inside the `with bs.record(model) as tape:` block of this tape."
    )
