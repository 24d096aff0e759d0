"""GEM and A-GEM: take no step that raises the loss of remembered samples."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backsweep._dynamo import dynamo_disabled
from backsweep._process_group import ProcessGroup
from backsweep.continual._arguments import Forward, LossFunction, check_not_empty
from backsweep.continual._evaluation._forward import isolated_eval, predict, unwrapped
from backsweep.continual._methods._memory import EpisodicMemory
from backsweep.continual._methods._projection import project
from backsweep.continual._methods._runner import checked_options
from backsweep.continual._reservoir import Row
from backsweep.per_sample.jacobian._blocks import widened


class _GradientMemory(EpisodicMemory, abc.ABC):
    def __init__(
        self,
        model: nn.Module,
        capacity: int = 1000,
        batch_size: int = 256,
        *,
        likelihood: str | LossFunction = "categorical",
        forward: Forward | None = None,
        batch_dim: int = 0,
        class_dim: int | None = None,
        batch_dims: Sequence[int] = (),
        distributed: bool = True,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        options = checked_options(likelihood, forward, batch_dim, class_dim)
        super().__init__(model, capacity, batch_size, options, batch_dims, distributed, group)

    @dynamo_disabled
    def project(self) -> bool:
        """Remove from `.grad` what opposes the memory's gradients, and return whether any did.

        Those are taken in eval mode, and leave no trace on the model.
        """
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        ranks = ProcessGroup(self._distributed, self._group)
        with ranks:  # An error on one is raised on all.
            if all(parameter.grad is None for parameter in parameters):
                raise RuntimeError("No parameter has a .grad. Call project() after backward().")
            with self._recalling():
                references = self._references(self._draw(ranks), parameters)
        shapes = ranks.gather({index: stack.shape for index, stack in references.items()})
        pairs = []
        for index, shape in sorted({k: v for each in shapes for k, v in each.items()}.items()):
            if (stack := references.get(index)) is None:
                stack = widened(parameters[index].new_zeros(shape))
            pairs.append((parameters[index], ranks.all_reduce(stack)))
        return project(pairs)

    @abc.abstractmethod
    def _draw(self, ranks: ProcessGroup) -> list[list[Row]]:
        """Return this rank's rows for each constraint."""

    def _references(
        self, draws: list[list[Row]], parameters: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        """Return the gradients of the K draws' summed losses, [K, ...], by parameter index."""
        stacks: dict[int, Tensor] = {}
        model = unwrapped(self.model)
        with isolated_eval(model):
            for constraint, drawn in enumerate(draws):
                for rows, batch in self._memory.batches(drawn):
                    result = predict(model, batch, self._forward)
                    output, cotangent = self._loss_gradient(result, self._class_dims[rows[0][0]])
                    if not output.requires_grad:  # All that it uses has been frozen.
                        continue
                    found = torch.autograd.grad(output, parameters, cotangent, allow_unused=True)
                    for index, gradient in enumerate(found):
                        if gradient is not None:
                            dense = widened(gradient.to_dense())
                            if index not in stacks:
                                stacks[index] = dense.new_zeros(len(draws), *dense.shape)
                            stacks[index][constraint] += dense
        return stacks


class GEM(_GradientMemory):
    """Gradient episodic memory: take no step that raises the remembered loss of any earlier task.

    With task k's gradient `r_k`, `project` turns a gradient `g` into the nearest `d` that has
    `d @ r_k >= 0` for every k. It costs a forward and a backward pass for each earlier task.

    Example:
        >>> model = nn.Linear(3, 1, bias=False)
        >>> gem = bs.continual.GEM(model, likelihood=lambda output, target: output[:, 0])
        >>> gem.consolidate([torch.tensor([[1.0, 0, 0]])])  # after each task; its r is [1, 0, 0]
        >>> gem.consolidate([torch.tensor([[0.0, 1, 0]])])
        >>> model(torch.tensor([-1.0, 2, 1])).backward()
        >>> gem.project(), model.weight.grad  # before each step of the optimiser
        (True, tensor([[0., 2., 1.]]))

    Args:
        model: the module to be trained.
        capacity: the most samples to remember. The tasks have equal shares of it.
        batch_size: how many of each task's samples a projection uses.
        likelihood: as for `fisher`; it gives the loss of remembered samples.
        forward: as for `fisher`. Its batches are on the CPU, and never mix tasks.
        batch_dim: the axis of the samples in the output.
        class_dim: as for `fisher`. What a task's loader shows is kept for its samples.
        batch_dims: the axis of the samples in each item of a batch, as for `Replay`.
        distributed: keep one memory of all the ranks' samples, and share out each projection. All
            must then call `consolidate` and `project`.
        group: those ranks; by default all.

    References:
        Lopez-Paz and Ranzato, "Gradient Episodic Memory for Continual Learning", NeurIPS, 2017.
    """

    _METHOD, _IS_BALANCED = "GEM", True

    def consolidate(self, loader: Iterable[object]) -> None:
        if self._memory.tasks >= self._memory.capacity:
            raise ValueError(
                f"GEM needs a sample of each task, and its capacity is {self._memory.capacity}. "
                "Start with a larger one, or use AGEM."
            )
        super().consolidate(loader)

    def _draw(self, ranks: ProcessGroup) -> list[list[Row]]:
        tasks = self._memory.by_task(self._memory.rows).values()
        return [self._memory.sample(t, self.batch_size)[ranks.rank :: ranks.size] for t in tasks]


class AGEM(_GradientMemory):
    """Averaged gradient episodic memory: `GEM` with one constraint, for all the earlier tasks.

    With their gradient `r`, `project` turns a gradient `g` into `g - min(g @ r, 0) / (r @ r) * r`.
    It needs no tuning, and costs one more forward and backward pass.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> agem = bs.continual.AGEM(model, likelihood=lambda output, target: output[:, 0])
        >>> agem.consolidate([torch.tensor([[1.0, 0]])])  # after each task; here r is [1, 0]
        >>> model(torch.tensor([-1.0, 1])).backward()
        >>> agem.project(), model.weight.grad  # before each step of the optimiser
        (True, tensor([[0., 1.]]))

    Args:
        model: the module to be trained.
        capacity: the most samples to remember. Every sample so far is equally likely to be one.
        batch_size: how many of them each projection uses.
        likelihood: as for `fisher`; it gives the loss of remembered samples.
        forward: as for `fisher`. Its batches are on the CPU, and never mix tasks.
        batch_dim: the axis of the samples in the output.
        class_dim: as for `fisher`. What a task's loader shows is kept for its samples.
        batch_dims: the axis of the samples in each item of a batch, as for `Replay`.
        distributed: sum `r` over the ranks, which must all call `project`. Each has its own memory.
        group: those ranks; by default all.

    References:
        Chaudhry et al., "Efficient Lifelong Learning with A-GEM", ICLR, 2019.
    """

    _METHOD = "AGEM"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_options" not in state:  # a pickle from the time of format 1
            state, names = dict(state), ("_likelihood", "_forward", "_batch_dim")
            state["_options"] = checked_options(*map(state.pop, names))
            state["_class_dims"] = [-1] * state["_memory"].tasks
        vars(self).update(state)

    def consolidate(self, loader: Iterable[object]) -> None:
        before = self._memory.seen
        class_dim = self._fill(self._memory, loader)
        check_not_empty(self._memory.seen - before)
        self._class_dims = [*self._class_dims, class_dim]

    def _draw(self, ranks: ProcessGroup) -> list[list[Row]]:
        return [self._memory.sample(self._memory.rows, self.batch_size)]
